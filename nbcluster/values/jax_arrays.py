"""JAX's 64-bit arrays, which its own pickle narrows to 32 bits unless the receiver is in 64-bit mode."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from nbcluster.values.introspection import class_name, module_name

_WIDE = frozenset({"float64", "int64", "uint64", "complex128"})


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    return _reduce if class_name(kind) == "ArrayImpl" and module_name(kind).startswith("jax") else None


def _reduce(array: Any) -> Any:
    return (_rebuild, array.__reduce__()) if array.dtype.name in _WIDE else NotImplemented


def _rebuild(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    jax = sys.modules["jax"]
    module = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    with module.enable_x64(True):
        return rebuild(*arguments)
