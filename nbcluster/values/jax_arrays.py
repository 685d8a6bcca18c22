"""JAX's arrays. Its own pickle narrows them to 32 bits, and puts them on the receiver's GPU if it has one."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any

from nbcluster.values import devices

_WIDE = frozenset({"float64", "int64", "uint64", "complex128"})


def is_on_gpu(array: Any) -> bool:
    """Its type offers CUDA's array interface wherever the array is."""
    return not array.is_deleted() and any(device.platform != "cpu" for device in array.devices())


def reduce(array: Any) -> Any:
    if is_on_gpu(array):
        return _rebuild_from_gpu, (array.__array__(), array.weak_type)
    return (_rebuild, array.__reduce__()) if array.dtype.name in _WIDE else NotImplemented


def _rebuild(rebuild: Callable[..., Any], arguments: tuple[Any, ...], is_wide: bool = True) -> Any:
    jax = sys.modules["jax"]
    module = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    with module.enable_x64(True) if is_wide else contextlib.nullcontext():
        return rebuild(*arguments)


def _rebuild_from_gpu(host: Any, is_weak: bool) -> Any:
    import jax

    if not devices.granted and _would_take_a_gpu():
        return host
    with jax.default_device(None if devices.granted else jax.devices("cpu")[0]):
        return _rebuild(_on_default_device, (host, is_weak), host.dtype.name in _WIDE)


def _on_default_device(host: Any, is_weak: bool) -> Any:
    array = sys.modules["jax"].device_put(host)
    array.aval = array.aval.update(weak_type=is_weak)  # As JAX's own pickle does.
    return array


def _would_take_a_gpu() -> bool:
    """JAX starts all its backends at once, so even an array on the CPU would."""
    from importlib import metadata

    has_started = sys.modules["jax._src.xla_bridge"].backends_are_initialized()
    return not has_started and bool(metadata.entry_points(group="jax_plugins"))
