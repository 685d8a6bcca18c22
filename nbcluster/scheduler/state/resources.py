"""The arithmetic of resources: what is free, and which cores and GPUs a request would get."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request

Shares = tuple[tuple[int, int], ...]


class Occupant(IntEnum):
    """The idle worker that has values on a GPU. The lower it is, the sooner work gets that GPU."""

    WANTED = 0
    """It has the work's own inputs."""
    NONE = 1
    WARM = 2
    """Its values would have to be loaded again."""
    KEPT = 3
    """Its values would be lost."""


@dataclass(slots=True)
class Grant:
    amounts: dict[str, int]
    slots: Shares = ()
    """Shares of CPU slots. Work that has none floats over the cores that no one has pinned."""
    gpus: Shares = ()

    @property
    def cpus(self) -> int:
        return self.amounts.get("cpus", 0)


@dataclass(slots=True, eq=False)
class ResourceSet:
    """Amounts, CPU slots and GPUs, and how much of each is free."""

    total: dict[str, int]
    slot_total: dict[int, int]
    gpu_total: dict[int, int]
    gpus: Mapping[int, m.Gpu]
    gpu_usage: Mapping[int, m.GpuUsage]
    """The readings that show other programs' use of the GPUs. Whoever gave the mapping keeps it current."""
    free: dict[str, int] = field(init=False)
    slot_free: dict[int, int] = field(init=False)
    gpu_free: dict[int, int] = field(init=False)

    def __post_init__(self) -> None:
        self.free = dict(self.total)
        self.slot_free = dict(self.slot_total)
        self.gpu_free = dict(self.gpu_total)

    def occupant(self, gpu: int, request: Request) -> Occupant:
        return Occupant.NONE

    def adjust(self, grant: Grant, sign: int) -> None:
        """Take a grant (-1) or give it back (+1)."""
        for name, amount in grant.amounts.items():
            self.free[name] += sign * amount
        for slot, share in grant.slots:
            self.slot_free[slot] += sign * share
        for index, share in grant.gpus:
            self.gpu_free[index] += sign * share

    def fit(self, request: Request, default_cpus: int, heed_others: bool = True) -> Grant | str:
        """What this request would be granted now, or the name of the resource that is short.

        Other programs' use of a GPU is a reason to wait but never makes a request impossible, so
        feasibility is judged on an emptied capacity, without `heed_others`.
        """
        cpus = request.cpus
        if cpus is None:
            cpus = min(default_cpus, self.total.get("cpus", 0))
        amounts = {"cpus": cpus} if cpus else {}
        if request.memory:
            amounts["memory"] = request.memory
        if request.resources:
            amounts.update(request.resources)
        gpus: Shares = ()
        if request.gpus or request.gpu_ids or request.gpu_memory:
            gpus = self._pick_gpus(request, self.gpu_usage if heed_others else {})
            if not gpus:
                return "gpus"
        for name, amount in amounts.items():
            if self.free.get(name, 0) < amount:
                return name
        slots: Shares = ()
        if request.cpus and not request.unpinned:
            slots = self._pick_slots(cpus)
            if not slots:
                return "cpus"
        return Grant(amounts, slots, gpus)

    def _pick_slots(self, cpus: int) -> Shares:
        whole, part = divmod(cpus, UNIT)
        picked = [(slot, UNIT) for slot, free in self.slot_free.items() if free >= UNIT][:whole]
        if len(picked) < whole:
            return ()
        if part:
            # The fullest slot with room, so that fractions leave whole slots whole.
            taken = dict(picked)
            roomy = [
                (free, slot) for slot, free in self.slot_free.items() if free >= part and slot not in taken
            ]
            if not roomy:
                return ()
            picked.append((min(roomy)[1], part))
        return tuple(picked)

    def _pick_gpus(self, request: Request, usage: Mapping[int, m.GpuUsage]) -> Shares:
        usable = []
        for index in request.gpu_ids or self.gpu_free:
            if index not in self.gpu_free:
                return ()
            memory = self.gpus[index].memory or 0
            free = self.gpu_free[index]
            seen = usage.get(index)
            others = seen.others if seen else 0
            share = min(request.gpus, UNIT) or UNIT
            if request.gpu_memory:
                if request.gpu_memory > memory - others:
                    continue
                # In shares, rounded alike, so that a bundle of 8 GB holds a task of 8 GB.
                needed = max(1, request.gpu_memory * UNIT // memory)
                if needed > free - others * UNIT // memory:
                    continue
                share = max(share, needed) if request.gpus else needed
            elif seen and (others - seen.notebook) * 2 > memory > 0 and not request.gpu_ids:
                continue  # Not for the notebook's part: it would wait for the work, and the work for it.
            if free >= share:
                # Coarse steps, so that noise does not send a re-run away from its warm worker.
                filled = others * 20 // memory if memory else 0
                busy = (seen.utilization or 0) // 25 if seen and others else 0
                occupant = self.occupant(index, request)
                last_resort = (occupant is Occupant.KEPT, others * 2 > memory)
                usable.append(((last_resort, occupant, -free, filled, busy, index), share))
        if len(usable) < request.gpu_count:
            return ()
        if not request.gpu_ids:
            usable = sorted(sorted(usable)[: request.gpu_count], key=lambda pick: pick[0][-1])
        return tuple((rank[-1], share) for rank, share in usable)
