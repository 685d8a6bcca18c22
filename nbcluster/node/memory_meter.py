"""How much memory a worker and its subprocesses hold, with pages that they share counted once.

A process's resident size costs nothing to read, but a forked child's includes all that it inherited. Finding
the shared part walks every page, so a thread does that now and then, and each look subtracts its last answer.
Between two walks the result can be too low, which delays a kill, but does not cause one.
"""

import contextlib
import threading
import time

from nbcluster import system

_SHARE_OF_A_CORE = 0.05
_LEAST_PAUSE = 0.1


def _measure(root: int, children: list[int]) -> dict[int, int]:
    shared = {pid: system.memory_charged_to_others(pid) for pid in children}
    shared[root] = system.memory_charged_to_others(root) if any(shared.values()) else 0
    return shared


class MemoryMeter:
    def __init__(self) -> None:
        self._trees: dict[int, dict[int, int]] = {}
        """For each worker that has subprocesses, what to subtract from each of its processes."""
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._walking = False

    def read(self, pids: list[int]) -> int:
        """The bytes that a process tree holds. Its root comes first."""
        root, sizes = pids[0], {pid: system.anonymous_memory(pid) for pid in pids}
        with self._lock:
            known = self._trees.pop(root, {root: 0})
            if len(sizes) == 1:
                return sizes[root]
            # Until a new process has been walked, only its growth is known to be its own.
            shared = self._trees[root] = {pid: known.get(pid, size) for pid, size in sizes.items()}
            if not self._walking:
                with contextlib.suppress(RuntimeError):  # User code may have used up the limit on threads.
                    threading.Thread(target=self._walk, name="nbcluster-memory", daemon=True).start()
                    self._walking = True
            return max(*sizes.values(), sum(max(0, size - shared[pid]) for pid, size in sizes.items()))

    def close(self) -> None:
        self._closed.set()

    def _walk(self) -> None:
        while True:
            began = time.thread_time()
            with self._lock:
                self._trees = {root: tree for root, tree in self._trees.items() if system.birth(root)}
                if not self._trees:
                    self._walking = False
                    return
                children = {root: [pid for pid in tree if pid != root] for root, tree in self._trees.items()}
            for root, pids in children.items():
                shared = _measure(root, pids)
                with self._lock:
                    self._trees.get(root, {}).update(shared)
            if self._closed.wait(max(_LEAST_PAUSE, (time.thread_time() - began) / _SHARE_OF_A_CORE)):
                return
