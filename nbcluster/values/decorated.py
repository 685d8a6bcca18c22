"""What decorators make of a notebook's functions. None of it can be pickled as it is."""

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from nbcluster.values.introspection import attributes, full_name, pickles_by_default, set_attributes

_CACHED = type(functools.cache(len))
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def is_dispatcher(function: types.FunctionType) -> bool:
    return function.__code__ is _DISPATCHER and function.__module__ == "__main__"


def reduce_function(function: Any) -> Any:
    if is_dispatcher(function):
        return (
            functools.singledispatch,
            (function.__wrapped__,),
            dict(function.registry),
            None,
            None,
            register,
        )
    found = _under_its_name(function)
    if type(found) is classmethod and found.__func__ is function:  # A generic NamedTuple borrows `Generic`'s.
        return _of_classmethod, (function.__module__, function.__qualname__)
    return NotImplemented


def needs_its_own_class(function: types.FunctionType) -> bool:
    """Whether it uses `super`, in a class that cannot be imported, such as a module's actor class.

    It can still be found by its name, but as a method of another class than the one that is sent.
    """
    inner = vars(function).get("__wrapped__", function)
    code = inner.__code__ if type(inner) is types.FunctionType else function.__code__
    if "__class__" not in code.co_freevars:
        return False
    owner = _follow(sys.modules.get(function.__module__), function.__qualname__.rpartition(".")[0])
    return not isinstance(owner, type)


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    if kind is _CACHED:
        return _reduce_cache
    if issubclass(kind, functools.cached_property):
        return _reduce_cached_property
    if issubclass(kind, property) and kind is not property and pickles_by_default(kind):
        return _reduce_property
    return _reduce_custom_vjp if full_name(kind) == "jax._src.custom_derivatives.custom_vjp" else None


def _reduce_custom_vjp(function: Any) -> Any:
    """Its `__new__` wants arguments that pickle does not give it."""
    return _empty, (type(function),), vars(function)


def _empty(kind: type) -> Any:
    return object.__new__(kind)


def _under_its_name(function: Any) -> Any:
    """What another process would find by importing it."""
    module = getattr(function, "__module__", None)
    if type(module) is not str or module == "__main__":
        return None
    return _follow(sys.modules.get(module), getattr(function, "__qualname__", ""))


def _follow(holder: Any, path: str) -> Any:
    for name in path.split("."):
        holder = getattr(holder, "__dict__", {}).get(name)
    return holder


def _of_classmethod(module: str, path: str) -> Any:
    return _follow(importlib.import_module(module), path).__func__


def _reduce_cache(cached: Any) -> Any:
    """What it has cached is out of reach, and stays behind."""
    found = _under_its_name(cached)
    if found is cached or (type(found) is staticmethod and found.__func__ is cached):
        return NotImplemented
    return _cache, (cached.__wrapped__, cached.cache_parameters())


def _cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached_property(descriptor: Any) -> Any:
    state = {name: value for name, value in vars(descriptor).items() if name != "lock"}
    return _descriptor, (functools.cached_property, type(descriptor), descriptor.func), state


def _reduce_property(descriptor: Any) -> Any:
    arguments = (property, type(descriptor), descriptor.fget, descriptor.fset, descriptor.fdel)
    return _descriptor, arguments, attributes(descriptor), None, None, set_attributes


def _descriptor(base: Any, kind: type, *functions: Any) -> Any:
    descriptor = base.__new__(kind)
    base.__init__(descriptor, *functions)
    return descriptor


def register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
