"""Collecting the node's dead child processes, and killing those that a dead worker left behind.

The node adopts orphans, so every process that user code started stays below it. These functions act on all
of the calling process's descendants, and are therefore only for a node's own process.
"""

import os
import time
from collections.abc import Iterator

from nbcluster import system
from nbcluster.node.trackers import TRACKER_GRACE, is_tracker, kill
from nbcluster.node.worker_pool import WorkerPool

_SHUTDOWN_TIMEOUT = TRACKER_GRACE + 1.0


def reap(worker_pool: WorkerPool) -> None:
    """Call it after SIGCHLD."""
    worker_died = False
    for pid, status in _dead_children():
        if pid in worker_pool.workers:
            worker_pool.worker_ended(pid, status)
            worker_died = True
    if worker_died:
        _kill_orphans(worker_pool)
        worker_pool.serve_waiting_leases()


def kill_all(worker_pool: WorkerPool) -> None:
    """End every process below the node, and wait until they have gone."""
    began = time.monotonic()
    while (pids := system.descendants(os.getpid())) and time.monotonic() < began + _SHUTDOWN_TIMEOUT:
        spares_trackers = time.monotonic() < began + TRACKER_GRACE
        for pid in pids:
            if not (spares_trackers and is_tracker(pid)):
                kill(pid)
        time.sleep(0.005)
        for pid, status in _dead_children():
            if pid in worker_pool.workers:
                worker_pool.remove_worker(pid, status)


def _dead_children() -> Iterator[tuple[int, int]]:
    """The id and wait status of each child that has ended."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if not pid:
            return
        yield pid, status


def _kill_orphans(worker_pool: WorkerPool) -> None:
    workers = worker_pool.workers.values()
    owned = {pid for worker in workers for pid in worker.process_tree()}
    for pid in set(system.descendants(os.getpid())) - owned:
        # A live worker may have started this process since its tree was read, so look again.
        if any(pid in worker.process_tree() for worker in workers):
            continue
        if is_tracker(pid):
            worker_pool.trackers.wait_for([pid])
        else:
            kill(pid)
