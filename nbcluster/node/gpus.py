"""Finding GPUs through NVML, and watching who uses them. No driver and missing metrics are normal."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_ids

SIMULATED_MEMORY = 16 * 2**30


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


def _attempt(call: Callable[..., Any], *arguments: object) -> Any:
    """Make an NVML call, or return None if it fails. Not every such failure is an NVMLError."""
    try:
        return call(*arguments)
    except Exception:
        return None


class Devices:
    """The GPUs that one node offers."""

    def __init__(
        self, wanted: tuple[int, ...] | None, simulate: int, share: tuple[int, int] = (0, 1)
    ) -> None:
        self.problem = ""
        """Why no GPU was found, for `nbcluster doctor`."""
        self._nvml: Any = None
        self._handles: dict[int, Any] = {}
        self._others: dict[int, int] = {}
        self._has_real_gpus = False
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
        import ctypes

        try:
            ctypes.CDLL("libnvidia-ml.so.1")  # This finds a missing driver far sooner than the import.
            import pynvml

            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except Exception as error:
            self.problem = f"no usable NVIDIA driver: {error}"
            return []
        self._nvml = nvml = pynvml
        self._has_real_gpus = count > 0
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        if setting and setting.strip().startswith("MIG-"):
            return self._mig_instances(setting)
        gpus = []
        for index in range(count):
            if (handle := _attempt(nvml.nvmlDeviceGetHandleByIndex, index)) is not None:
                self._handles[index] = handle
                gpus.append(self._describe(index, _attempt(nvml.nvmlDeviceGetUUID, handle) or ""))
        allowed = visible(setting, gpus)
        if not allowed:
            self.problem = f"CUDA_VISIBLE_DEVICES is {setting!r}" if gpus else "the driver lists no GPU"
        return allowed

    def _mig_instances(self, setting: str) -> list[m.Gpu]:
        """nvidia-smi gives MIG instances no number, so they are numbered as the setting lists them."""
        gpus = []
        for index, uuid in enumerate(dict.fromkeys(entry.strip() for entry in setting.split(","))):
            if not uuid.startswith("MIG-"):
                break
            self._handles[index] = _attempt(self._nvml.nvmlDeviceGetHandleByUUID, uuid)
            gpus.append(self._describe(index, uuid))
        return gpus

    def _query(self, call: str, index: int) -> Any:
        handle = self._handles.get(index)
        return None if handle is None else _attempt(getattr(self._nvml, f"nvmlDeviceGet{call}"), handle)

    def _describe(self, index: int, uuid: str) -> m.Gpu:
        memory = self._query("MemoryInfo", index)
        return m.Gpu(
            index, uuid, self._query("Name", index) or "NVIDIA GPU", memory.total if memory else None
        )

    def environment(self, indices: Sequence[int]) -> dict[str, str]:
        """The variables that show CUDA only these GPUs, counted in the same order as by nvidia-smi.

        GPUs are named by number where possible, because UUIDs break some libraries. A simulated GPU's number
        would expose the real card that has it, so CUDA gets a name that it rejects instead.
        """
        uuids = {
            gpu.index: gpu.uuid
            for gpu in self.gpus
            if gpu.uuid.startswith("MIG-") or (gpu.simulated and self._has_real_gpus)
        }
        names = ",".join(uuids.get(index, str(index)) for index in indices)
        return {"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def usage(self, our_pids: Collection[int], our_gpus: Collection[int]) -> tuple[m.GpuUsage, ...]:
        return tuple(self._usage(gpu.index, our_pids, our_gpus) for gpu in self.gpus if not gpu.simulated)

    def _usage(self, index: int, our_pids: Collection[int], our_gpus: Collection[int]) -> m.GpuUsage:
        memory, rates = self._query("MemoryInfo", index), self._query("UtilizationRates", index)
        users = self._query("ComputeRunningProcesses", index) or []
        ours = sum(user.usedGpuMemory or 0 for user in users if user.pid in our_pids)
        others = max(0, memory.used - ours) if memory else 0
        if index in our_gpus and not ours:
            # In a container NVML may give the host's process ids, so ours cannot be recognised. Any growth
            # while one of our workers has the GPU is then counted as ours.
            others = min(others, self._others.get(index, others))
        self._others[index] = others
        return m.GpuUsage(index, memory.used if memory else None, others, rates.gpu if rates else None)
