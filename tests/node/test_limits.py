"""Work that asked for one CPU uses one. Limits on memory and time are enforced."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import nbcluster as nbc
from nbcluster.system import allowed_cores, anonymous_memory
from tests.support.needs import need
from tests.support.waiting import cluster_processes, until

pytestmark = pytest.mark.slow

two_cores = pytest.mark.skipif(len(allowed_cores()) < 2, reason="needs two cores")
MB = 10**6


@nbc.remote
def call(function, *args):
    return function(*args)


def cores_used():
    """CPU time over wall time, of four processes that each try to fill a core."""
    began, before = time.monotonic(), sum(os.times()[:4])
    spin = "import time\nend = time.monotonic() + 0.5\nwhile time.monotonic() < end: pass"
    for child in [subprocess.Popen([sys.executable, "-S", "-c", spin]) for _ in range(4)]:
        child.wait()
    return (sum(os.times()[:4]) - before) / (time.monotonic() - began)


def masks(process):
    return {frozenset(os.sched_getaffinity(thread.id)) for thread in process.threads()}


@two_cores
@pytest.mark.parametrize("how", ["cpus", "cpu_ids"])
def test_init_confines_every_thread_of_every_process(cluster, gate, how):
    before = allowed_cores()
    cluster(**{"cpus": {"cpus": 1}, "cpu_ids": {"cpu_ids": before[-1], "pin_kernel": True}}[how])
    (core,) = nbc.nodes()[0].cpu_ids
    assert 0 < call.remote(cores_used).result() < 1.1
    call.remote(lambda: os.system("sleep 600 &") or gate.pause())
    gate.reached()
    assert len(processes := cluster_processes()) >= 4
    assert set().union(*map(masks, processes)) == {frozenset([core])}
    assert allowed_cores() == ([before[-1]] if how == "cpu_ids" else before)
    nbc.shutdown()
    assert allowed_cores() == before


def pool_sizes():
    import numpy  # noqa: F401
    import threadpoolctl

    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} | {
        int(os.environ["OMP_NUM_THREADS"])
    }


@two_cores
def test_a_request_is_pinned_and_its_pools_match(cluster, gate):
    cluster(cpus=2)
    cores = set(nbc.nodes()[0].cpu_ids)
    assert 0 < call.options(cpus=1).remote(cores_used).result() < 1.1
    for cpus, pinned, threads in [(None, 2, 1), (2, 2, 2), (1, 1, 1), (0.5, 1, 1)]:
        look = call.options(cpus=cpus).remote(lambda: (len(os.sched_getaffinity(0)), pool_sizes()))
        assert look.result() == (pinned, {threads})
    halves = [call.options(cpus=0.5).remote(lambda: gate.pause(*os.sched_getaffinity(0))) for _ in range(2)]
    (shared,) = set(map(int, gate.reached(2)))
    assert call.options(cpus=1).remote(os.sched_getaffinity, 0).result() == cores - {shared}
    gate.open()
    nbc.get(halves)


@two_cores
def test_floating_work_leaves_a_pinned_core_with_all_its_threads(cluster, gate):
    @nbc.remote
    class Floater:
        def start(self):
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
            return os.getpid(), subprocess.Popen(["sleep", "600"]).pid

    cluster(cpus=2)
    cores, floater = frozenset(nbc.nodes()[0].cpu_ids), Floater.remote()
    processes = [psutil.Process(pid) for pid in floater.start.remote().result()]
    call.options(cpus=1).remote(lambda: gate.pause(*os.sched_getaffinity(0)))
    pinned = int(gate.reached()[0])
    assert [masks(process) for process in processes] == [{cores - {pinned}}] * 2
    gate.open()
    until(lambda: [masks(process) for process in processes] == [{cores}] * 2)


def test_memory_is_enforced_over_the_process_tree_and_never_retried(cluster, gate):
    def in_a_subprocess():
        gate.arrive()
        subprocess.run([sys.executable, "-c", "import time; held = b'x' * 300_000_000; time.sleep(600)"])

    cluster(cpus=1)
    with pytest.raises(nbc.MemoryLimitError, match="over its limit of 200 MB") as caught:
        call.options(memory="200MB").remote(in_a_subprocess).result(timeout=60)
    assert 200 <= float(re.search(r"used ([\d.]+) MB", str(caught.value))[1]) < 400
    assert len(gate.arrivals()) == 1


def test_a_limit_counts_neither_stored_inputs_nor_what_earlier_work_left(cluster):
    import numpy as np

    def leave_litter():
        sys.litter = b"x" * (250 * MB)

    def read(data):
        total = int(data.sum())
        time.sleep(0.4)  # Several of the node's looks at memory.
        return total

    cluster(cpus=1)
    call.remote(leave_litter).result()
    assert (
        call.options(memory="200MB").remote(read, nbc.put(np.ones(250 * MB, np.uint8))).result() == 250 * MB
    )


def fork_children(gate, writes):
    """Hold 100 MB, which six children inherit. Each overwrites that many MB."""
    import numpy as np

    held = np.ones(100 * MB, np.uint8)
    for _ in range(6):
        if not os.fork():
            held[: writes * MB] += 1
            signal.pause()
    gate.pause(os.getpid())


def wait_until_children_are_counted(gate):
    pid = int(gate.reached()[0])
    size = anonymous_memory(pid) + 20 * MB
    until(lambda: any(worker.pid == pid and worker.memory > size for worker in nbc.workers()))


def test_pages_that_forked_children_inherit_count_once(cluster, gate):
    cluster(cpus=1, memory="400MB")
    ref = call.options(memory="300MB").remote(fork_children, gate, 5)
    wait_until_children_are_counted(gate)
    gate.open()
    ref.result()


def test_pages_that_forked_children_overwrite_count_for_each(cluster, gate):
    cluster(cpus=1)
    with pytest.raises(nbc.MemoryLimitError, match="over its limit of 400 MB"):
        call.options(memory="400MB").remote(fork_children, gate, 100).result(timeout=60)


def test_a_data_loaders_workers_fit_where_their_parent_does(cluster, gate):
    need(modules=["torch"])
    import numpy as np

    def train(stored):
        import torch

        data = torch.utils.data.TensorDataset(torch.ones(150, MB // 4))
        loader = torch.utils.data.DataLoader(data, num_workers=8, multiprocessing_context="fork")
        total = int(stored.sum())
        for epoch in range(3):
            for step, (batch,) in enumerate(loader):
                total += int(batch.sum())
                if (epoch, step) == (1, 20):
                    gate.pause(os.getpid())
        return total

    cluster(cpus=1, memory="1GB", store_memory="1GB")
    ref = call.options(memory="900MB").remote(train, nbc.put(np.ones(700 * MB, np.uint8)))
    wait_until_children_are_counted(gate)
    gate.open()
    assert ref.result() == 700 * MB + 3 * 150 * MB // 4


def test_a_node_that_runs_short_stops_its_largest_work_and_says_so(cluster, new_gate):
    cluster(cpus=2, memory="400MB")
    gates = new_gate(), new_gate()
    fill = nbc.remote(lambda gate, size: (b"x" * size, gate.pause("kept"))[1])
    small = fill.remote(gates[0], 80 * MB)
    gates[0].reached()
    with pytest.raises(
        nbc.MemoryLimitError, match=r"node local ran short of memory .* the largest work there"
    ):
        fill.remote(gates[1], 350 * MB).result(timeout=60)
    gates[0].open()
    assert small.result() == "kept"


def test_a_control_group_sets_the_defaults_and_is_kept_from_filling(run_script, with_small_tmpfs):
    """The program sees control group files of its own making, in both versions' places."""
    source = """
        import pathlib, time

        def write(v1, v2, text):
            for path in (pathlib.Path("/sys/fs/cgroup", name) for name in (v1, v2)):
                path.parent.mkdir(exist_ok=True)
                path.with_name("next").write_text(text)
                path.with_name("next").replace(path)

        @nbc.remote
        def fill():
            held = b"x" * 150_000_000
            write("memory/memory.usage_in_bytes", "memory.current", "990000000")
            time.sleep(600)

        write("memory/memory.limit_in_bytes", "memory.max", "1000000000")
        write("cpu/cpu.max", "cpu.max", "100000 100000")
        print(nbc.nodes()[0].cpus, nbc.nodes()[0].memory)
        try:
            fill.remote().result(timeout=60)
        except nbc.MemoryLimitError as error:
            print(error)
    """
    out = run_script(source, prefix=with_small_tmpfs("/sys/fs/cgroup", "1m"))
    assert out.startswith("1.0 1000000000\n") and "ran short of memory (10 MB of 1 GB was left)" in out


def test_a_time_limit_counts_running_time_only_and_stops_code_that_holds_the_gil(cluster, gate):
    @nbc.remote(time_limit="1s")
    class Limited:
        def call(self, function, *args):
            return function(*args)

    cluster(cpus=1)
    limited, actor = call.options(time_limit="1s"), Limited.remote()
    assert actor.call.remote(abs, -1).result() == 1
    stopped = limited.remote(lambda: (gate.arrive(), sum(range(10**12))))
    queued = limited.remote(abs, -1)
    with pytest.raises(nbc.TimeLimitError, match=r"ran for [\d.]+ s, past its time limit of 1 s"):
        stopped.result(timeout=60)
    assert queued.result() == 1 and len(gate.arrivals()) == 1
    assert actor.call.remote(abs, -1).result() == 1
    with pytest.raises(nbc.TimeLimitError):
        actor.call.remote(time.sleep, 600).result(timeout=60)


def test_a_limit_that_the_interpreter_itself_passes_fails_the_task(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")  # So it never takes the task.
    cluster(cpus=1)
    with pytest.raises(nbc.MemoryLimitError):
        nbc.remote(os.getpid, memory="1MB", env={"PYTHONPATH": str(tmp_path)}).remote().result(60)
