"""Whose turn it is, without looking at every scheduling class that waits.

A class that finds no room in a place joins a waitlist there. When something is given back, each waitlist
sends its classes to try, best first, and stops as soon as not even its `floor` fits. So a release costs the
same whether ten different requests wait or a million.
"""

import heapq
from collections.abc import Iterable

from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request
from nbcluster.scheduler.policies import placement
from nbcluster.scheduler.state.records import Capacity, Owner, Rank, SchedulingClass, Task, Waitlist
from nbcluster.scheduler.state.scheduler_state import SchedulerState


def _round_down(amount: int) -> int:
    """To a power of two, in whole units or in halves, quarters and so on."""
    if amount >= UNIT:
        return UNIT << (amount // UNIT).bit_length() - 1
    return UNIT >> (-(-UNIT // amount) - 1).bit_length() if amount else 0


def _floor(sched_class: SchedulingClass) -> Request:
    """A request that fits wherever this class's does. A group needs room for one of its bundles."""
    request = sched_class.request
    parts = request.bundles or (request,)

    def least(amounts: Iterable[int]) -> int:
        return _round_down(min(amounts))

    is_default = request.cpus is None and sched_class.default_cpus
    cpus = None if is_default else least(part.cpus or 0 for part in parts)
    gpu_memory, gpus = least(part.gpu_memory for part in parts), least(part.gpus for part in parts)
    if request.bundles and any(part.gpu_ids or part.gpu_memory for part in parts):
        gpus = gpu_memory = 0  # These may take a GPU that other programs use, which `gpus` alone may not.
    return Request(
        cpus=cpus,
        gpus=request.gpus if request.gpu_ids else gpus,
        gpu_ids=request.gpu_ids,
        gpu_memory=gpu_memory or min(1, request.gpu_memory),
        memory=least(part.memory for part in parts),
        resources=tuple((name, _round_down(amount)) for name, amount in request.resources),
        reserve_nothing=request.reserve_nothing or bool(request.bundles),
        unpinned=True,
    )


def _has_room(waitlist: Waitlist) -> bool:
    capacity, floor = waitlist.capacity, waitlist.floor
    return placement.has_worker_room(capacity.node, floor) and not isinstance(capacity.fit(floor, UNIT), str)


def _rank(sched_class: SchedulingClass, task: Task | None) -> Rank:
    """Highest priority first, then the deepest, then the oldest."""
    order = task.order if task else 0
    return -sched_class.request.priority, -sched_class.depth, order, sched_class.number, sched_class


def leave(capacity: Capacity, sched_class: SchedulingClass) -> None:
    if waitlist := capacity.watchers.pop(sched_class, None):
        waitlist.count -= 1
        if not waitlist.count:
            del capacity.waitlists[waitlist.owner, waitlist.floor]
            waitlist.heap.clear()
        elif len(waitlist.heap) > 2 * waitlist.count + 16:
            waitlist.heap = sorted(rank for rank in waitlist.heap if rank[-1] in capacity.watchers)


class Round:
    """One pass over all that was woken or freed. At equal priority, owners take turns."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self.woken, state.woken = state.woken, {}
        self._lines: dict[Owner, list[Rank]] = {}
        self._sent_by: dict[SchedulingClass, list[Waitlist]] = {}
        """The classes in `_lines`, each with the waitlists that wait to hear how it fares."""
        self._refusals: list[tuple[SchedulingClass, Capacity, int]] = []
        for sched_class in self.woken:
            self._enter(sched_class)
        freed, state.freed = state.freed, {}
        for capacity in freed:
            for waitlist in list(capacity.waitlists.values()):
                self._call_next(waitlist)

    def _enter(self, sched_class: SchedulingClass) -> bool:
        """False if it has nothing to place."""
        if sched_class not in self._sent_by and (task := self._state.first_queued(sched_class)):
            self._sent_by[sched_class] = []
            heapq.heappush(self._lines.setdefault(sched_class.owner, []), _rank(sched_class, task))
        return sched_class in self._sent_by

    def _call_next(self, waitlist: Waitlist) -> None:
        capacity = waitlist.capacity
        while waitlist.heap:
            rank = heapq.heappop(waitlist.heap)
            sched_class = rank[-1]
            if sched_class not in capacity.watchers:
                continue
            if (now := _rank(sched_class, self._state.first_queued(sched_class)))[:3] > rank[:3]:
                heapq.heappush(waitlist.heap, now)  # Its oldest tasks have gone elsewhere.
                continue
            leave(capacity, sched_class)
            if not sched_class.retired:
                sched_class.candidates[capacity] = self.woken[sched_class] = None
                if self._enter(sched_class):
                    self._sent_by[sched_class].append(waitlist)
                    return

    def next(self) -> tuple[SchedulingClass, Task] | None:
        """The task to place now. Say how it went with `tried`."""
        lines = self._lines
        while lines:
            owner = min(lines, key=lambda each: (lines[each][0][0], each.turn))
            sched_class = heapq.heappop(lines[owner])[-1]
            if not lines[owner]:
                del lines[owner]
            if task := self._state.first_queued(sched_class):
                return sched_class, task
            self.tried(sched_class, is_placed=False)
        return None

    def tried(self, sched_class: SchedulingClass, is_placed: bool) -> None:
        for waitlist in self._sent_by.pop(sched_class):
            if waitlist.heap and (is_placed or _has_room(waitlist)):
                self._call_next(waitlist)
        if is_placed:
            self._enter(sched_class)

    def refused(self, sched_class: SchedulingClass, capacity: Capacity) -> None:
        self._refusals.append((sched_class, capacity, self._state.counter))

    def close(self) -> None:
        """Only now do those that found no room join waitlists, which would else have called them again."""
        for sched_class, capacity, counter in self._refusals:
            waitlist = capacity.watchers.get(sched_class)
            if waitlist is None:
                sched_class.floor = sched_class.floor or _floor(sched_class)
                key = sched_class.owner, sched_class.floor
                waitlist = capacity.waitlists.get(key) or Waitlist(capacity, *key)
                capacity.watchers[sched_class] = capacity.waitlists[key] = waitlist
                waitlist.count += 1
                heapq.heappush(waitlist.heap, _rank(sched_class, self._state.first_queued(sched_class)))
            waitlist.refused_at = counter
