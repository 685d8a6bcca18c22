"""How many CPUs and how much memory this process may really use, and which cores to take."""

import contextlib
import itertools
import math
import os
import socket
from collections import Counter
from collections.abc import Sequence

from nbcluster import system
from nbcluster.node import cgroups
from nbcluster.protocol.amounts import UNIT, show_ids

EXIT_BAD_SETTINGS = os.EX_CONFIG
"""An embedded node's exit code when its settings name hardware that this machine does not have."""


def _slurm(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def cpu_limits() -> dict[str, int]:
    """Each limit on the number of CPUs that applies here."""
    quota = cgroups.cpu_quota()
    limits = {
        "affinity mask": len(system.allowed_cores()),
        "cgroup quota": max(1, int(quota)) if quota else 0,
        "Slurm allocation": _slurm("SLURM_CPUS_PER_TASK") or _slurm("SLURM_CPUS_ON_NODE"),
    }
    return {source: count for source, count in limits.items() if count}


def memory_limits() -> dict[str, int]:
    per_cpu = _slurm("SLURM_MEM_PER_CPU") * _slurm("SLURM_CPUS_ON_NODE")
    limits = {
        "installed": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "cgroup limit": min(cgroups.memory_limits().values(), default=0),
        "Slurm allocation": (_slurm("SLURM_MEM_PER_NODE") or per_cpu) * 2**20,
    }
    return {source: size for source, size in limits.items() if size}


class CoreClaims:
    """Tells the other nodes of this machine which cores are taken. A node that has just started is not busy
    yet, so the load alone would send the next one to the same cores."""

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []

    def take(self, count: int, candidates: Sequence[int]) -> list[int]:
        """Claim the cores that have the fewest claims, and among those the first."""
        known, left = system.core_claims(), list(candidates)
        claims = Counter(core for core, _ in known)
        taken: list[int] = []
        while left and len(taken) < count:
            core = min(left, key=claims.__getitem__)
            number = next(number for number in itertools.count() if (core, number) not in known)
            with contextlib.suppress(FileExistsError):
                if claim := system.claim_core(core, number):
                    self._sockets.append(claim)
                left.remove(core)
                taken.append(core)
            known.add((core, number))
            claims[core] += 1
        return taken

    @property
    def descriptors(self) -> list[int]:
        """A process that inherits these keeps the claims alive."""
        return [claim.fileno() for claim in self._sockets]

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()


def _candidate_cores(count: int) -> list[int]:
    """The cores that this process may use, the least busy first if there is a choice."""
    allowed = system.allowed_cores()
    if count >= len(allowed):
        return allowed
    import psutil

    load = dict(enumerate(psutil.cpu_percent(interval=0.1, percpu=True)))
    return sorted(allowed, key=lambda core: load.get(core, 0.0))


def divide_cpus(
    cpus: int, cpu_ids: tuple[int, ...], nodes: int, claims: CoreClaims | None = None
) -> list[tuple[int, tuple[int, ...]]]:
    """The CPU amount and the cores of each node on this machine. Nodes share cores only if they must."""
    allowed = system.allowed_cores()
    if missing := set(cpu_ids) - set(allowed):
        raise ValueError(
            f"cpu_ids names core {show_ids(missing)}, but this process may use only {show_ids(allowed)}."
        )
    available = len(cpu_ids) or min(cpu_limits().values())
    amounts = [cpus or UNIT * max(1, available // nodes + (n < available % nodes)) for n in range(nodes)]
    counts = [math.ceil(amount / UNIT) for amount in amounts]
    needed = sum(counts)
    cores = list(cpu_ids[:needed]) or _candidate_cores(needed)
    taken = claims.take(needed, cores) if claims else cores[:needed]
    cores = cores if cpu_ids else sorted(taken)
    shares = []
    for number, (amount, count) in enumerate(zip(amounts, counts, strict=True)):
        first = sum(counts[:number])
        shares.append((amount, tuple(sorted({cores[(first + n) % len(cores)] for n in range(count)}))))
    return shares
