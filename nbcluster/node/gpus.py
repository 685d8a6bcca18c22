"""Finding GPUs through NVML, and watching who uses them. No driver and missing metrics are normal."""

import itertools
import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from nbcluster.node.gpu_ledger import GpuLedger, Presence
from nbcluster.node.nvml import Nvml
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_ids

SIMULATED_MEMORY = 16 * 2**30
_OVERHEAD = 128 * 2**20
"""Less use than this is taken for the driver's bookkeeping, which it lists under no process."""
_MOST_RESERVED = 0.05
"""The share of a card that may be the driver's reserve, where that is not reported apart."""


def visible(setting: str | None, gpus: Sequence[m.Gpu]) -> list[m.Gpu]:
    """Apply a `CUDA_VISIBLE_DEVICES` as CUDA does, since NVML ignores it. A bad entry ends the list."""
    if setting is None:
        return list(gpus)
    entries = [entry.strip() for entry in setting.split(",")]
    by_uuid = entries[0].startswith(("GPU-", "MIG-"))
    chosen: list[m.Gpu] = []
    for entry in entries:
        if by_uuid:
            found = [gpu for gpu in gpus if entry.startswith(("GPU-", "MIG-")) and gpu.uuid.startswith(entry)]
        else:
            number = re.match(r"\+?(\d+)", entry)
            found = [gpu for gpu in gpus if number and gpu.index == int(number[1])]
        if len(found) != 1:
            break
        if found[0] in chosen:
            return []
        chosen += found
    return sorted(chosen, key=lambda gpu: gpu.index)


def _is_local(pid: int) -> bool:
    import psutil

    return psutil.pid_exists(pid)


class Devices:
    """The GPUs that one node offers."""

    def __init__(
        self, wanted: tuple[int, ...] | None, simulate: int, share: tuple[int, int] = (0, 1)
    ) -> None:
        self.problem = ""
        """Why no GPU was found, for `nbcluster doctor`."""
        self._nvml: Nvml
        self._handles: dict[int, Any] = {}
        self._ledgers: dict[int, GpuLedger] = {}
        self._has_real_gpus = self._has_mig = False
        gpus = self._discover()
        simulated = [m.Gpu(n, f"SIM-{n}", "simulated GPU", SIMULATED_MEMORY, True) for n in range(simulate)]
        if not gpus and simulate:
            gpus, share = simulated, (0, 1)
        if wanted is not None:
            if missing := set(wanted) - {gpu.index for gpu in gpus}:
                have = f"GPU {show_ids(gpu.index for gpu in gpus)}" if gpus else f"none ({self.problem})"
                raise ValueError(f"gpu_ids names GPU {show_ids(missing)}, but this process may use {have}.")
            gpus = [gpu for gpu in gpus if gpu.index in wanted]
        self.gpus = tuple(gpus[share[0] :: share[1]] or simulated)

    def _discover(self) -> list[m.Gpu]:
        try:
            self._nvml = nvml = Nvml()
        except Exception as error:
            self.problem = f"no usable NVIDIA driver: {error}"
            return []
        self._has_real_gpus = nvml.count > 0
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        if setting and setting.strip().startswith("MIG-"):
            return self._listed_instances(setting)
        handles = {index: nvml.get("HandleByIndex", index) for index in range(nvml.count)}
        cards = [self._add(index, handle) for index, handle in handles.items() if handle is not None]
        allowed = visible(setting, cards)
        further_numbers = itertools.count(nvml.count)
        gpus = []
        for card in cards:
            parts = self._parts(card, further_numbers)
            if card in allowed:
                gpus += parts
        if not cards:
            self.problem = "the driver lists no GPU"
        elif not allowed:
            self.problem = f"CUDA_VISIBLE_DEVICES is {setting!r}"
        elif not gpus:
            self.problem = "MIG is enabled, but has no instance that this process may use"
        return sorted(gpus, key=lambda gpu: gpu.index)

    def _parts(self, card: m.Gpu, further_numbers: Iterator[int]) -> list[m.Gpu]:
        """A card, or its MIG instances. nvidia-smi gives those no number, so the first takes the card's."""
        instances = self._nvml.mig_instances(self._handles[card.index])
        if instances is None:
            return [card]
        self._has_mig = True
        numbers = itertools.chain([card.index], further_numbers)
        return [self._add(next(numbers), instance) for instance in instances]

    def _listed_instances(self, setting: str) -> list[m.Gpu]:
        """The MIG instances that a setting names, numbered in its order."""
        self._has_mig = True
        entries = dict.fromkeys(entry.strip() for entry in setting.split(","))
        uuids = itertools.takewhile(lambda entry: entry.startswith("MIG-"), entries)
        return [
            self._add(n, self._nvml.get("HandleByUUID", uuid.encode()), uuid) for n, uuid in enumerate(uuids)
        ]

    def _add(self, index: int, handle: Any, uuid: str = "") -> m.Gpu:
        nvml = self._nvml
        self._handles[index], self._ledgers[index] = handle, GpuLedger(_is_local)
        memory = nvml.memory(handle)
        name = nvml.get("Name", handle) or "NVIDIA GPU"
        return m.Gpu(index, uuid or nvml.get("UUID", handle) or "", name, memory.total if memory else None)

    def environment(self, indices: Sequence[int]) -> dict[str, str]:
        """The variables that show CUDA only these GPUs, counted in the same order as by nvidia-smi.

        GPUs are named by number where possible, because UUIDs break some libraries. With MIG, our numbers are
        not CUDA's. A simulated GPU's number would expose the real card that has it, so CUDA gets a name that
        it rejects instead.
        """
        uuids = {
            gpu.index: gpu.uuid
            for gpu in self.gpus
            if self._has_mig or (gpu.simulated and self._has_real_gpus)
        }
        names = ",".join(uuids.get(index, str(index)) for index in indices)
        return {"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def judged_by_timing(self, indices: Collection[int]) -> list[int]:
        """Those of these GPUs on which NVML has yet to tell our memory from other programs'."""
        real = (gpu.index for gpu in self.gpus if gpu.index in indices and not gpu.simulated)
        return [index for index in real if not self._ledgers[index].exact]

    def usage(self) -> tuple[m.GpuUsage, ...]:
        """One reading of every real GPU, for a caller that keeps no workers."""
        real = (gpu.index for gpu in self.gpus if not gpu.simulated)
        now = time.monotonic()
        return tuple(self.read(index, now, (), Presence()) for index in real)

    def read(
        self, index: int, now: float, our_pids: Collection[int], presence: Presence, notebook: int = 0
    ) -> m.GpuUsage:
        """`notebook` is the pid of the process that started the cluster, if it is on this machine."""
        nvml, handle = self._nvml, self._handles[index]
        rates = nvml.get("UtilizationRates", handle)
        utilization = rates.gpu if rates else None
        first, listed, second = nvml.memory(handle), nvml.processes(handle), nvml.memory(handle)
        if not first or not second:
            return m.GpuUsage(index, utilization=utilization)
        # The lesser, or what a worker takes or frees between the calls would seem to be another program's.
        used = min(first.used, second.used)
        others = self._ledgers[index].others(now, used, listed, our_pids, presence)
        if others < max(_OVERHEAD, int(first.total * _MOST_RESERVED) if first.includes_reserve else 0):
            others = 0
        of_notebook = min(others, listed.get(notebook) or 0) if notebook else 0
        return m.GpuUsage(index, used, others, utilization, of_notebook)
