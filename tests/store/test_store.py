"""Large values: shared, copied on write, kept while held, and spilled."""

import contextlib
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import nbcluster as nbc
from nbcluster import system
from nbcluster.store.object_store import ObjectStore
from tests.support.waiting import until

pytestmark = pytest.mark.slow

MB = 2**20
SMALLEST = 2
"""MiB. The store also holds the source of the local modules, which is smaller than that."""


@nbc.remote
def call(function, *args):
    return function(*args)


@pytest.fixture
def spill(_module_cluster, tmp_path_factory):
    """A cluster whose store has 100 MiB, and the folder that it spills to."""
    folder = tmp_path_factory.getbasetemp() / "spill"
    nbc.init(cpus=2, store_memory=100 * MB, spill_dir=folder)
    yield folder
    until(lambda: not in_memory() and not on_disk(folder))


def in_memory():
    """The sizes, in MiB, of the memory files that the node has open."""
    sizes = {}
    for link in Path(f"/proc/{nbc.nodes()[0].pid}/fd").iterdir():
        try:
            if "memfd:nbcluster" in os.readlink(link):
                sizes[link.stat().st_ino] = link.stat().st_size // MB
        except FileNotFoundError:
            pass
    return sorted(size for size in sizes.values() if size >= SMALLEST)


def on_disk(folder):
    count = 0
    for file in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            count += file.stat().st_size >= SMALLEST * MB
    return count


def array(megabytes, value=1):
    return np.full(megabytes * MB, value, np.uint8)


def test_readers_share_one_copy_and_their_writes_are_private(spill):
    def private_memory():
        info = psutil.Process().memory_info()
        return info.rss - info.shared

    def read(box):
        before = private_memory()
        data = box[0].result()
        total = int(data.sum())
        grown = private_memory() - before
        data[:1000] = 9
        return total, grown < 30 * MB

    original = array(90)
    ref = nbc.put(original)
    original[:] = 5
    assert call.map([read] * 3, [[ref]] * 3) == [(90 * MB, True)] * 3
    assert in_memory() == [90]
    mine = ref.result()
    mine[0] = 7
    assert ref.result()[0] == 1


@pytest.mark.parametrize("rows", [10, 2_000, 200_000])
def test_values_of_every_size_come_back_equal_and_writable(spill, rows):
    frame = pd.DataFrame({"x": np.arange(rows, dtype=float), "name": ["a"] * rows})
    value = {
        "frame": frame,
        "strided": np.arange(2 * rows)[::2],
        "bytes": b"z" * rows,
        "f": np.ones((2, rows), order="F"),
    }
    back = call.remote(lambda it: it, value).result()
    assert back["frame"].equals(frame) and back["bytes"] == value["bytes"]
    assert np.array_equal(back["strided"], value["strided"]) and back["f"].flags.f_contiguous
    back["frame"].loc[0, "x"] = back["f"][0, 0] = back["strided"][0] = -1


def test_a_value_that_was_read_stays_usable_after_its_ref_has_gone(spill):
    data = call.remote(array, 4, 3).result()
    until(lambda: not in_memory())
    assert data.min() == data.max() == 3


@pytest.mark.parametrize(
    "holder", ["a pending task", "another value", "an actor", "an actor that may restart"]
)
def test_a_value_lives_exactly_as_long_as_its_last_holder(spill, gate, holder):
    @nbc.remote
    class Keeper:
        def __init__(self, box, keep):
            self.box = box if keep else None

        def crash(self):
            os._exit(1)

        def size(self):
            return self.box and self.box[0].result().size

    box, witness = [nbc.put(array(3))], nbc.put(array(2))
    if holder == "a pending task":
        kept = call.remote(lambda box, _: box[0].result().size, box, call.remote(gate.pause))
    elif holder == "another value":
        kept = nbc.put(nbc.put(box))
    else:
        kept = Keeper.options(restarts=int(holder != "an actor")).remote(box, holder == "an actor")
        kept.size.remote().result()
    del box, witness
    until(lambda: in_memory() == [3])
    gate.open()
    if holder == "a pending task":
        assert kept.result() == 3 * MB
    elif holder == "another value":
        assert kept.result().result()[0].result().size == 3 * MB
    elif holder == "an actor":
        assert kept.size.remote().result() == 3 * MB
    else:
        nbc.wait([kept.crash.remote()])
        assert kept.size.remote().result() is None and in_memory() == [3]
    del kept
    until(lambda: not in_memory())


def test_a_value_outlives_the_worker_that_made_it(spill):
    pid, (ref,) = call.remote(lambda: (os.getpid(), [nbc.put(array(2, 8))])).result()
    psutil.Process(pid).kill()
    until(lambda: pid not in [worker.pid for worker in nbc.workers()])
    assert call.remote(np.max, ref).result() == 8


def test_a_crashed_workers_holds_are_dropped(spill):
    def crash():
        _held = nbc.put(array(2))
        os._exit(1)

    with pytest.raises(nbc.WorkerLostError):
        call.options(retries=0).remote(crash).result()
    until(lambda: not in_memory())


def test_a_ref_that_was_only_pickled_says_that_its_value_is_gone(spill):
    saved = pickle.dumps(nbc.put(array(2)))
    until(lambda: not in_memory())
    for ref in (pickle.loads(saved), call.remote(len, pickle.loads(saved))):
        with pytest.raises(nbc.ObjectLostError, match="saved with pickle"):
            ref.result()


def test_values_past_the_budget_spill_and_are_read_back(spill):
    refs = [call.remote(array, 40, n) for n in range(4)] + [nbc.put(array(110, 4))]
    assert call.map([np.max] * 5, refs) == [0, 1, 2, 3, 4]
    assert (in_memory(), on_disk(spill)) == ([40, 40], 3)
    spilled = refs[-1].result()
    spilled[0] = 0
    assert refs[-1].result()[0] == 4


def test_reading_many_values_holds_no_descriptors(spill):
    refs = [nbc.put(np.full(300_000, n, np.uint8)) for n in range(200)]
    before = psutil.Process().num_fds()
    values = nbc.get(refs)
    assert psutil.Process().num_fds() < before + 10 and [value[0] for value in values] == list(range(200))


def segment(data):
    fd = system.memory_file()
    os.write(fd, data)
    return fd


def test_an_object_store_spills_on_descriptors_as_well_as_bytes(tmp_path):
    object_store = ObjectStore(str(tmp_path), budget=MB, most_open=2)
    for name in "abcd":
        object_store.admit(name, segment(name.encode()))
    assert (object_store.stored, object_store.spilled) == (2, 2)
    assert [object_store.read(name, 0) for name in "abcd"] == [b"a", b"b", b"c", b"d"]
    object_store.close()
    assert not list(tmp_path.iterdir())


def test_values_that_arrive_together_spill_no_more_than_they_must(tmp_path):
    object_store = ObjectStore(str(tmp_path), budget=4, most_open=9)
    with ThreadPoolExecutor(6) as threads, object_store._spilling:  # As if the disk were slow.
        for name in "abcdef":
            threads.submit(object_store.admit, name, segment(b"x"))
        until(lambda: object_store.stored == 6)
    assert (object_store.stored, object_store.spilled) == (4, 2)
    object_store.close()


def test_values_larger_than_dev_shm_work(run_script, with_small_tmpfs):
    source = """
        import os, shutil
        nbc.init(cpus=1, store_memory="1GB")
        ref = nbc.remote(lambda data: data * 2).remote(nbc.put(bytes(80_000_000)))
        print(shutil.disk_usage("/dev/shm").total // 2**20, len(ref.result()), os.listdir("/dev/shm"))
    """
    assert run_script(source, prefix=with_small_tmpfs("/dev/shm", "64m")) == "64 160000000 []\n"


def test_a_full_disk_refuses_the_new_value_and_keeps_the_old(run_script, with_small_tmpfs, tmp_path):
    (tmp_path / "disk").mkdir()
    source = """
        nbc.init(cpus=1, store_memory="5MB", spill_dir="disk")
        old = nbc.put(b"o" * 4_000_000)
        for attempt in (lambda: nbc.put(bytes(4_000_000)), nbc.remote(bytes).remote(4_000_000).result):
            try:
                attempt()
            except nbc.ClusterError as error:
                print("No space left" in str(error), "store_memory" in str(error))
        print(old.result() == b"o" * 4_000_000)
    """
    assert (
        run_script(source, prefix=with_small_tmpfs(tmp_path / "disk", "1m")) == "True True\nTrue True\nTrue\n"
    )
