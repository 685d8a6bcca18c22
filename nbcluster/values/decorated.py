"""What `functools` makes of a notebook's functions. None of it can be pickled as it is."""

import functools
import types
from typing import Any

_CACHED = type(functools.cache(len))
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def is_dispatcher(function: types.FunctionType) -> bool:
    return function.__code__ is _DISPATCHER and function.__module__ == "__main__"


def reduce(obj: Any) -> Any:
    kind = type(obj)
    if kind is types.FunctionType:
        if is_dispatcher(obj):
            return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, register
    elif kind is _CACHED:
        if obj.__module__ == "__main__":  # What it has cached is out of reach, and stays behind.
            return _cache, (obj.__wrapped__, obj.cache_parameters())
    elif kind is functools.cached_property:
        return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
    return NotImplemented


def _cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
