"""The client under many threads, a full queue and a broken standard output."""

import io
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

import nbcluster as nbc
from nbcluster.api import session
from tests.support.waiting import until

THREADS = 8


@pytest.fixture
def together():
    """`together(work)` calls `work(number)` on many threads at once, which switch as often as they can."""
    before = sys.getswitchinterval()
    barrier = threading.Barrier(THREADS)

    def run(work):
        def begin(number):
            barrier.wait()
            return work(number)

        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(begin, range(THREADS)))

    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(before)


def test_threads_that_race_to_the_first_use_share_one_cluster(cluster, together):
    assert len(set(together(lambda _: nbc.nodes()[0].pid))) == 1


def test_threads_submit_put_wait_and_drop_at_once(cluster, together):
    cluster(cpus=2)
    add = nbc.remote(lambda a, b: a + b)
    box = nbc.remote(lambda value: [nbc.put(value)]).remote(100)

    def work(number):
        for step in range(30):
            (inner,) = box.result()  # Each thread takes and drops a hold on the same value.
            refs = [add.remote(nbc.put(number), inner), add.remote(add.remote(number, step), 1)]
            assert len(nbc.wait(refs, num_returns=2)[0]) == len(list(nbc.as_completed(refs))) == 2
            assert nbc.get([*refs, inner]) == [number + 100, number + step + 1, 100]
        return nbc.get(nbc.put(bytes([number]) * 1_000_000))[-1]

    assert together(work) == list(range(THREADS))
    until(
        lambda: len(session.client().holds._slots) <= 5
    )  # `box`, two task specs and the runtime environment.


def test_an_actor_gets_each_threads_calls_in_order(cluster, together):
    cluster(cpus=2)

    @nbc.remote
    class Log(list):
        def read(self):
            return list(self)

    log = Log.remote()
    together(lambda thread: [log.append.remote((thread, step)) for step in range(100)])
    entries = log.read.remote().result()
    for thread in range(THREADS):
        assert [step for who, step in entries if who == thread] == list(range(100))


def test_every_thread_that_waits_for_a_ref_hears_that_it_was_cancelled(cluster, together):
    cluster(cpus=1)
    ref = nbc.remote(time.sleep).remote(600)

    def work(number):
        if number % 2:
            ref.cancel()
        with pytest.raises(CancelledError):
            ref.result()
        return ref.done()

    assert all(together(work))


def test_submitting_waits_past_max_queued_and_says_why(cluster, tmp_path, monkeypatch, capsys):
    (tmp_path / "config.py").write_text("c.NBCluster.max_queued = 5")
    monkeypatch.setenv("NBCLUSTER_CONFIG", str(tmp_path / "config.py"))
    cluster(cpus=1)
    every_cpu = nbc.placement_group([{"cpus": 1}])
    every_cpu.wait()
    negate, refs = nbc.remote(lambda number: -number), []
    submitter = threading.Thread(target=lambda: refs.extend(negate.remote(n) for n in range(50)))
    submitter.start()
    until(lambda: "5 tasks (max_queued) are unfinished" in capsys.readouterr().err)
    assert len(refs) == 5
    every_cpu.remove()
    submitter.join()
    assert nbc.get(refs) == [-number for number in range(50)]


def test_a_closed_standard_output_does_not_end_the_connection(cluster, monkeypatch):
    cluster(cpus=1)
    closed = io.StringIO()
    closed.close()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert nbc.remote(lambda: print("unheard") or 1).remote().result() == 1
