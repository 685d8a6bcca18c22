"""Making the empty class that a pickled class's attributes are then put into."""

import abc
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cloudpickle import cloudpickle as internals

from nbcluster.values.introspection import is_mutable

_NEEDED_AT_ONCE = ("__module__", "__slots__", "__orig_bases__")
_silencing = threading.RLock()


def is_importable(obj: Any) -> bool:
    return bool(internals._should_pickle_by_reference(obj))


def reduce(cls: type) -> tuple[Any, tuple[Any, ...]]:
    own = vars(cls)
    body = {name: own[name] for name in _NEEDED_AT_ONCE if name in own}
    body["__qualname__"] = cls.__qualname__
    if isinstance(own.get("__dict__"), property):
        body["__dict__"] = own["__dict__"]
    return _make, (type(cls), cls.__name__, cls.__bases__, body)


def _make(metaclass: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """Its metaclass and `__init_subclass__` run if they can, as they may register it with a library.

    Many cannot, for want of the class's body or keywords. What they did to the original is in its attributes.
    """
    try:
        return types.new_class(name, bases, {"metaclass": metaclass}, lambda names: names.update(body))
    except Exception:
        maker = abc.ABCMeta if issubclass(metaclass, abc.ABCMeta) else type
        with _without_init_subclass(bases):
            return maker.__new__(metaclass, name, bases, body)


@contextmanager
def _without_init_subclass(bases: tuple[type, ...]) -> Iterator[None]:
    """Python has no way to make a class without calling it, so the first base hides it meanwhile."""
    first = next(filter(is_mutable, bases), None)
    if first is None:
        yield
        return
    with _silencing:
        own = vars(first).get("__init_subclass__")
        type.__setattr__(first, "__init_subclass__", classmethod(lambda cls, **keywords: None))
        try:
            yield
        finally:
            if own is None:
                type.__delattr__(first, "__init_subclass__")
            else:
                type.__setattr__(first, "__init_subclass__", own)


def library_metaclass(metaclass: type) -> Any:
    """The metaclass, or the nearest of its bases that is not the notebook's."""
    return next(each for each in metaclass.__mro__ if issubclass(each, type) and is_importable(each))


def set_attribute(cls: type, name: str, value: Any) -> None:
    """Past the `__setattr__` of a notebook's metaclass, which has had its say in the original."""
    metaclass = type(cls)
    (type if metaclass is type else library_metaclass(metaclass)).__setattr__(cls, name, value)
