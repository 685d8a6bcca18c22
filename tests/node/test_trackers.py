"""However a worker ends, its resource trackers remove what it had in shared memory, and then end too."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import nbcluster as nbc
from tests.support.waiting import is_running, until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")]
IN_A_NEW_SESSION = """
import time
from multiprocessing.shared_memory import SharedMemory
print(SharedMemory(create=True, size=10).name, flush=True)
time.sleep(600)
"""


def use_shared_memory():
    """Returns the paths of what it made, and the processes that it started."""
    import multiprocessing
    from multiprocessing.shared_memory import SharedMemory

    import joblib
    import numpy as np

    parallel = joblib.Parallel(2, backend="loky", max_nbytes=1000).__enter__()
    mapped = parallel(joblib.delayed(getattr)(np.ones(10_000), "filename") for _ in range(2))
    block, lock = SharedMemory(create=True, size=10), multiprocessing.get_context("spawn").Lock()
    apart = subprocess.Popen(
        [sys.executable, "-c", IN_A_NEW_SESSION], stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    sys.kept_by_the_test = parallel, block, lock, apart
    semaphores = [name for name in os.listdir("/dev/shm") if name.startswith(f"sem.loky-{os.getpid()}-")]
    names = [*semaphores, block.name, f"sem.{lock._semlock.name[1:]}", apart.stdout.readline().strip()]
    paths = [os.path.dirname(mapped[0]), *(f"/dev/shm/{name}" for name in names)]
    assert semaphores and all(map(os.path.exists, paths))
    return paths, [child.pid for child in psutil.Process().children(recursive=True)]


def freeze_a_tracker():
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()
    pid = resource_tracker._resource_tracker._pid
    until(lambda: "-c" in (words := psutil.Process(pid).cmdline()) and "resource_tracker" in words[-1])
    os.kill(pid, signal.SIGSTOP)
    return pid


@nbc.remote
def call(function, *args):
    return function(*args)


@nbc.remote
class Host:
    def call(self, function, *args):
        return function(*args)


@pytest.mark.parametrize("how", ["shutdown", "kill", "crash", "idle"])
def test_nothing_is_left_in_shared_memory(cluster, gate, how):
    cluster(cpus=2, idle_timeout="0.2s")
    host = Host.remote()
    paths, pids = (call if how == "idle" else host.call).remote(use_shared_memory).result()
    if how == "shutdown":
        nbc.shutdown()
    elif how == "kill":
        stuck = host.call.remote(lambda: (gate.arrive(), threading.Event().wait()))
        gate.reached()
        nbc.kill(host)
        nbc.wait([stuck])
    elif how == "crash":
        with pytest.raises(nbc.ClusterError):
            host.call.remote(os._exit, 1).result()
    until(lambda: not any(map(is_running, pids)))
    assert not list(filter(os.path.exists, paths))


@pytest.mark.parametrize("how", ["shutdown", "kill"])
def test_a_tracker_that_does_not_finish_is_killed(cluster, how):
    cluster(cpus=1)
    host = Host.remote()
    tracker = host.call.remote(freeze_a_tracker).result()
    nbc.shutdown() if how == "shutdown" else nbc.kill(host)
    until(lambda: not is_running(tracker))
