"""NVIDIA's management library, through bindings of any age. A call that fails gives None."""

import sys
from typing import Any, NamedTuple

_OWN_NAME = "_nbcluster_pynvml"
_MEMORY_V2 = 0x02000028


class Memory(NamedTuple):
    total: int
    used: int
    includes_reserve: bool
    """Older drivers and bindings cannot tell what the driver keeps for itself from what programs use."""


def _bindings() -> Any:
    """nvidia-ml-py's own file where there is one, as the old `pynvml` package hides it from `import`."""
    from importlib import metadata, util

    if _OWN_NAME in sys.modules:
        return sys.modules[_OWN_NAME]
    try:
        path = str(metadata.distribution("nvidia-ml-py").locate_file("pynvml.py"))
        spec = util.spec_from_file_location(_OWN_NAME, path)
        assert spec and spec.loader
        module = sys.modules[_OWN_NAME] = util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (ImportError, OSError):
        import pynvml

        sys.modules[_OWN_NAME] = pynvml
    return sys.modules[_OWN_NAME]


class Nvml:
    def __init__(self) -> None:
        """Raises an error of any kind if there is no usable driver."""
        import ctypes

        ctypes.CDLL("libnvidia-ml.so.1")  # This finds a missing driver far sooner than the import.
        self._bindings = _bindings()
        self._bindings.nvmlInit()
        self.count: int = self._bindings.nvmlDeviceGetCount()

    def get(self, what: str, device: Any, *arguments: object) -> Any:
        """Call `nvmlDeviceGet<what>`. Not every failure is an NVMLError."""
        if device is None:
            return None
        try:
            answer = getattr(self._bindings, f"nvmlDeviceGet{what}")(device, *arguments)
        except Exception:
            return None
        return answer.decode(errors="replace") if isinstance(answer, bytes) else answer

    def memory(self, handle: Any) -> Memory | None:
        if info := self.get("MemoryInfo", handle, _MEMORY_V2):
            return Memory(info.total, info.used, includes_reserve=False)
        if info := self.get("MemoryInfo", handle):
            return Memory(info.total, info.used, includes_reserve=True)
        return None

    def processes(self, handle: Any) -> dict[int, int | None]:
        """The bytes that each listed process holds, where the driver tells."""
        sizes: dict[int, int | None] = {}
        for kind in ("Graphics", "Compute"):  # A process that is in both lists has its whole size in each.
            for process in self.get(f"{kind}RunningProcesses", handle) or ():
                sizes[process.pid] = process.usedGpuMemory
        return sizes

    def mig_instances(self, handle: Any) -> list[Any] | None:
        """The handles of a card's MIG instances, or None if it is not divided."""
        enabled, _pending = self.get("MigMode", handle) or (False, False)
        most = self.get("MaxMigDeviceCount", handle) if enabled else None
        if most is None:
            return None
        slots = (self.get("MigDeviceHandleByIndex", handle, slot) for slot in range(most))
        return [instance for instance in slots if instance is not None]
