"""Whose the memory on one GPU is: our workers', or other programs'.

NVML may list processes by the host's ids, list them without their sizes, or list none. What its list leaves
unexplained is judged by when it appeared: growth is ours while our work runs on the GPU, and others' while
our workers there are idle. So a reading is needed whenever work starts or ends there.
"""

from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

RELEASE_TIME = 5.0
"""Seconds for which the driver may still count the memory of a process that has ended."""


class Presence(NamedTuple):
    """What a node has on one GPU."""

    workers: frozenset[int] = frozenset()
    """The pids of the workers that were given it, idle or not."""
    leased: bool = False


class _Period(Enum):
    """What our workers may have done to the unexplained memory since the last reading."""

    ABSENT = auto()
    """They hold none of it."""
    IDLE = auto()
    RUNNING = auto()
    RELEASING = auto()
    """One has ended, and may have left the list before its memory was freed."""


class GpuLedger:
    def __init__(self, is_local: Callable[[int], bool]) -> None:
        """`is_local` tells whether a listed pid is that of a process which this node can see."""
        self._is_local = is_local
        self.exact = False
        """NVML has given the size of a process of ours, so it will give those of the rest."""
        self._presence = Presence()
        self._releasing_until = 0.0
        self._living: set[int] = set()
        self._ours: set[int] = set()
        """The listed pids of our living processes, and of those that are being released."""
        self._doubtful: set[int] = set()
        """Listed pids that appeared while our work ran, and may be the host's ids for its processes."""
        self._strangers: set[int] = set()
        self._had_unsized_strangers = False
        self._unexplained = 0
        self._unexplained_of_others = 0

    def others(
        self,
        now: float,
        used: int,
        listed: Mapping[int, int | None],
        our_pids: Collection[int],
        presence: Presence,
    ) -> int:
        """Take a reading, and return the bytes that other programs hold. `listed` has sizes by pid."""
        living = {pid for pid in listed if pid in our_pids}
        self.exact = self.exact or any(listed[pid] for pid in living)
        period = self._period(now, presence, process_ended=bool(self._living - living))
        ours = living | (listed.keys() & self._ours) if period is _Period.RELEASING else living
        self._living, self._ours, self._presence = living, ours, presence
        self._sort_out(listed.keys() - ours, period)
        of_strangers = sum(listed[pid] or 0 for pid in self._strangers)
        unexplained = max(0, used - sum(filter(None, listed.values())))
        self._divide(unexplained, period, any(listed[pid] is None for pid in self._strangers))
        return min(used, of_strangers + self._unexplained_of_others)

    def _period(self, now: float, presence: Presence, process_ended: bool) -> _Period:
        before = self._presence
        came_and_went = before.leased and not presence.workers
        if before.workers - presence.workers or came_and_went or process_ended:
            self._releasing_until = now + RELEASE_TIME
        if now < self._releasing_until:
            return _Period.RELEASING
        if self.exact or not (before.workers or before.leased):
            return _Period.ABSENT
        return _Period.RUNNING if before.leased else _Period.IDLE

    def _sort_out(self, pids: set[int], period: _Period) -> None:
        if period is _Period.ABSENT:
            self._doubtful = set()
        elif period is _Period.IDLE:
            self._doubtful &= pids
        else:
            self._doubtful = {pid for pid in pids - self._strangers if not self._is_local(pid)}
        self._strangers = pids - self._doubtful

    def _divide(self, unexplained: int, period: _Period, has_unsized_strangers: bool) -> None:
        theirs, change = self._unexplained_of_others, unexplained - self._unexplained
        if period is _Period.ABSENT:
            theirs = unexplained
        elif period is _Period.IDLE:
            theirs += change
        elif self._had_unsized_strangers and not has_unsized_strangers:
            theirs = 0
        elif period is _Period.RUNNING and not has_unsized_strangers:
            theirs += min(0, change)  # Whoever freed it, our worker must not be left looking like a stranger.
        self._had_unsized_strangers = has_unsized_strangers
        self._unexplained, self._unexplained_of_others = unexplained, max(0, min(theirs, unexplained))
