"""Measuring what workers really use, and stopping those that use too much memory."""

import contextlib
import logging
import threading
from collections.abc import Callable

from nbcluster.node import cgroups
from nbcluster.node.child import Child
from nbcluster.node.crew import Crew
from nbcluster.node.gpus import Devices
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_size
from nbcluster.store.shelf import Shelf

log = logging.getLogger("nbcluster")
_HEADROOM = 0.05
"""The share of the machine's or cgroup's memory that is kept free, so that the system never has to choose."""


def _sample(child: Child, now: float | None = None) -> list[int]:
    """Memory is RSS less shared pages, over the whole tree, so values mapped from the store are free."""
    import psutil

    pids = child.tree()
    memory, seconds = 0, 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            info = process.memory_info()
            memory += info.rss - getattr(info, "shared", 0)
            seconds += sum(process.cpu_times()[:4]) if now else 0
    child.memory = memory
    if now:
        then, before = child.cpu_clock
        child.cpu = max(0.0, (seconds - before) / (now - then)) if then else 0.0
        child.cpu_clock = (now, seconds)
    return pids


class Monitor:
    def __init__(
        self, spec: m.NodeSpec, crew: Crew, devices: Devices, shelf: Shelf, send: Callable[[m.Message], None]
    ) -> None:
        self._spec, self._crew, self._devices, self._shelf, self._send = spec, crew, devices, shelf, send
        self._cgroups = cgroups.memory_limits()
        self._spiller: threading.Thread | None = None
        self._spilled_at = -60.0

    def usage(self, now: float, kernel: int) -> m.Usage:
        children = self._crew.children.values()
        pids = {kernel, *(pid for child in children for pid in _sample(child, now))}
        ours = {index for child in children if child.key for index in child.key.gpus}
        shelf = self._shelf
        return m.Usage(
            round(sum(child.cpu for child in children), 2),
            sum(child.memory for child in children),
            shelf.stored,
            shelf.spilled,
            shelf.budget,
            self._devices.usage(pids, ours),
            self._crew.processes()[:200],
        )

    def enforce(self, now: float) -> None:
        crew = self._crew
        for post in crew.posts.values():
            limit, child = post.order.request.memory, post.child
            if limit and child and not child.fate and _sample(child) and child.memory > limit:
                child.kill(
                    "MemoryLimitError",
                    f"used {show_size(child.memory)} of memory, over its limit of {show_size(limit)}, "
                    "and was stopped. Ask for more, or work on less at a time.",
                )
        if crew.posts and (shortage := self._shortage()):
            self._relieve(now, *shortage)

    def _shortage(self) -> tuple[str, bool] | None:
        """What is short, and whether it is too pressing to wait for the store to spill."""
        import psutil

        machine = psutil.virtual_memory()
        rooms = [(machine.available, machine.total)]
        rooms += [(limit - cgroups.memory_in_use(folder), limit) for folder, limit in self._cgroups.items()]
        for room, total in rooms:
            reserve = min(total * _HEADROOM, 2e9)
            if room < reserve:
                return f"{show_size(max(0, room))} of {show_size(total)} was left", room < reserve / 2
        children = self._crew.children.values()
        if self._spec.memory < machine.total * 0.9 and len(children) < 64:
            for child in children:
                _sample(child)
        used = sum(child.memory for child in children)
        if used > self._spec.memory:
            return f"its work used {show_size(used)} of the {show_size(self._spec.memory)} it offers", True
        return None

    def _relieve(self, now: float, shortage: str, pressing: bool) -> None:
        children = list(self._crew.children.values())
        if any(child.fate for child in children):
            return  # Memory is on its way back already.
        if not pressing and self._shelf.stored and now > self._spilled_at + 30:
            self._spilled_at = now
            self._spiller = threading.Thread(target=self._spill, name="nbcluster-spill", daemon=True)
            self._spiller.start()
        if not pressing and self._spiller and self._spiller.is_alive():
            return
        for child in children:
            _sample(child)
        largest = max(children, key=lambda child: child.memory, default=None)
        # When other programs fill the machine, ending small work would help no one.
        if largest is None or largest.memory < min(100e6, self._spec.memory / 10):
            return
        reason = (
            f"was stopped because node {self._spec.name} ran short of memory ({shortage}), and it was the "
            f"largest work there, at {show_size(largest.memory)}. Give work a memory= so that less of it "
            "runs at once, or work on less at a time."
        )
        log.warning("%s %s", largest.reason, reason)
        largest.kill("MemoryLimitError", reason)

    def _spill(self) -> None:
        with contextlib.suppress(OSError):
            self._shelf.shrink(0)
