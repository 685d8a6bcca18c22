"""This process's accelerators, as torch sees them. Nothing here imports torch, or starts a device unasked."""

import sys
from typing import Any

granted: tuple[int, ...] = ()
"""In a worker, torch's numbers for the GPUs of its work. A rank also sees those of the other ranks."""


def _function(name: str) -> Any:
    """Older versions have it only for CUDA."""
    torch = sys.modules["torch"]
    return getattr(getattr(torch, "accelerator", None), name, None) or getattr(torch.cuda, name)


def _kind() -> str:
    torch = sys.modules["torch"]
    if not hasattr(torch, "accelerator"):
        return "cuda"
    return str(getattr(torch.accelerator.current_accelerator(), "type", ""))


def position_of(device: Any) -> int | None:
    """Which of the work's own GPUs it is. None for the host."""
    if device.type in ("cpu", "meta"):
        return None
    index = int(device.index or 0)
    return granted.index(index) if index in granted else index


def at(position: int | None) -> Any:
    """Where a tensor belongs that was on its process's GPU at this position. Without a grant, on the host."""
    import torch

    if position is None or not granted or not _function("is_available")():
        return torch.device("cpu")
    index = granted[position if position < len(granted) else 0]
    return torch.device(_kind(), index if index < _function("device_count")() else 0)


def torch_has_started() -> bool:
    """Whether torch has used one of the work's GPUs."""
    torch = sys.modules.get("torch")
    if not (granted and hasattr(torch, "cuda") and (kind := _kind())):
        return False
    return bool(getattr(getattr(torch, kind, None), "is_initialized", bool)())


def synchronize(device: Any) -> None:
    """A copy to the host waits only for the current stream."""
    _function("synchronize")(device)


def failure() -> Exception | None:
    """Wait for the work's GPUs. An error here, such as a device-side assert, lasts for good."""
    try:
        for position in range(len(granted)) if torch_has_started() else ():
            synchronize(at(position))
        if granted and (cupy := sys.modules.get("cupy")) and cupy.cuda.driver.ctxGetCurrent():
            cupy.cuda.runtime.deviceSynchronize()
        if (bridge := sys.modules.get("jax._src.xla_bridge")) and bridge.backends_are_initialized():
            sys.modules["jax"].device_put(0).block_until_ready()
    except Exception as error:
        return error.with_traceback(None)
    return None


def reset_peak_memory() -> None:
    for position in range(len(granted)) if torch_has_started() else ():
        _function("reset_peak_memory_stats")(at(position))


def peak_memory() -> int:
    """The most bytes that torch's tensors have taken on each of the work's GPUs, summed."""
    own = {at(position) for position in range(len(granted))} if torch_has_started() else set()
    return sum(int(_function("max_memory_allocated")(device)) for device in own)


def give_back_memory() -> None:
    """torch's allocator keeps what has been freed."""
    if torch_has_started():
        _function("empty_cache")()
