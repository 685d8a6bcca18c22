"""Killing a worker's processes, while its resource trackers get a moment to clean up.

`multiprocessing` and joblib each start a tracker, which removes their semaphores, shared memory and folders
once every process that uses them has died, and then exits. Killed along with the rest, it would leave those
in /dev/shm until the machine restarts.
"""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nbcluster import system

TRACKER_GRACE = 2.0
"""Seconds that a tracker has to finish."""
_LONGEST_SWEEP = 0.1
"""Seconds for which the node chases processes that keep forking. The rest end with the trackers."""
_TRACKERS_CODE = re.compile(r"from [\w.]+\.resource_tracker import main\b")


def kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def is_tracker(pid: int) -> bool:
    return any(map(_TRACKERS_CODE.match, system.command_line(pid)))


def kill_group_but_trackers(group: int) -> set[int]:
    """Returns the trackers."""
    members = system.process_group(group)
    trackers = set(filter(is_tracker, members))
    if not trackers:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        return trackers
    seen = set(trackers)
    deadline = time.monotonic() + _LONGEST_SWEEP
    # Unlike `killpg` this is not one step, so look again for what was forked meanwhile.
    while fresh := members - seen:
        for pid in fresh:
            kill(pid)
        seen |= fresh
        members = system.process_group(group) if time.monotonic() < deadline else set()
    return trackers


class _Wait(NamedTuple):
    births: dict[int, str]
    deadline: float
    then: Callable[[], None]


class Trackers:
    """Those that have outlived their workers."""

    def __init__(self) -> None:
        self._waits: list[_Wait] = []

    def wait_for(self, pids: Iterable[int], then: Callable[[], None] = lambda: None) -> None:
        """Call `then` once they have ended, or have been killed for taking too long."""
        births = {pid: birth for pid in pids if (birth := system.birth(pid))}
        if births:
            self._waits.append(_Wait(births, time.monotonic() + TRACKER_GRACE, then))
        else:
            then()

    def tick(self, now: float) -> None:
        for wait in list(self._waits):
            running = [pid for pid, birth in wait.births.items() if system.birth(pid) == birth]
            if running and now < wait.deadline:
                continue
            for pid in running:
                kill(pid)
            self._waits.remove(wait)
            wait.then()
