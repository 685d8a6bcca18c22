"""How many CPUs and how much memory this process may really use, and which cores to take."""

import math
import os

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


def least_busy_cores(count: int) -> list[int]:
    allowed = system.allowed_cores()
    if count >= len(allowed):
        return allowed
    import psutil

    load = dict(enumerate(psutil.cpu_percent(interval=0.1, percpu=True)))
    return sorted(sorted(allowed, key=lambda core: load.get(core, 0.0))[:count])


def divide_cpus(cpus: int, cpu_ids: tuple[int, ...], nodes: int) -> list[tuple[int, tuple[int, ...]]]:
    """The CPU amount and the cores of each node on this machine. Nodes share cores only if they must."""
    allowed = system.allowed_cores()
    if missing := set(cpu_ids) - set(allowed):
        raise ValueError(
            f"cpu_ids names core {show_ids(missing)}, but this process may use only {show_ids(allowed)}."
        )
    available = len(cpu_ids) or min(cpu_limits().values())
    amounts = [cpus or UNIT * max(1, available // nodes + (n < available % nodes)) for n in range(nodes)]
    counts = [math.ceil(amount / UNIT) for amount in amounts]
    cores = list(cpu_ids) or least_busy_cores(sum(counts))
    shares = []
    for number, (amount, count) in enumerate(zip(amounts, counts, strict=True)):
        first = sum(counts[:number])
        shares.append((amount, tuple(sorted({cores[(first + n) % len(cores)] for n in range(count)}))))
    return shares
