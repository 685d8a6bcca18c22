"""Classes that travel by value, without the copy overwriting the original.

cloudpickle recognises a class that it has seen before, and then replaces its methods with the pickled
ones, whose globals are frozen. Here a known class is left alone, unless it is itself a copy and new work
brings a newer one.
"""

import enum
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cloudpickle import cloudpickle as internals

_empty: weakref.WeakSet[type] = weakref.WeakSet()
_copies: weakref.WeakSet[type] = weakref.WeakSet()
latest: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""By name, the class of that name that was last loaded."""
refresh: ContextVar[bool] = ContextVar("nbcluster_refresh", default=False)


def guard(cls: type, reduced: Any) -> Any:
    if reduced is NotImplemented or reduced[-1] is not internals._class_setstate:
        return reduced
    make, (*arguments,), state, *_ = reduced
    sets_its_own = issubclass(cls, tuple) and "__orig_bases__" in vars(cls)  # As `typing.NamedTuple` does.
    if make is internals._make_skeleton_class and "__slots__" in vars(cls) and not sets_its_own:
        arguments[3] = {**arguments[3], "__slots__": vars(cls)["__slots__"]}  # Too late once it is made.
    return _make, (make, *arguments), state, None, None, _fill


def _make(make: Callable[..., type], *arguments: Any) -> type:
    known: type | None = by_token(arguments[-2])
    if known is None:
        known = make(*arguments)
        _empty.add(known)
    return known


def _fill(cls: type, state: Any) -> None:
    latest[cls.__name__] = cls
    if cls in _empty or (refresh.get() and cls in _copies):
        if cls not in _empty:
            _forget(cls, vars(cls).keys() - state[0].keys())
        internals._class_setstate(cls, state)
        _empty.discard(cls)
        _copies.add(cls)


def _forget(cls: type, names: set[str]) -> None:
    """Attributes that the original no longer has. The pickle leaves out those that Python itself makes."""
    for name in () if issubclass(cls, enum.Enum) else names:
        if not name.startswith(("__", "_abc_")) and type(vars(cls)[name]) is not types.MemberDescriptorType:
            delattr(cls, name)


@contextmanager
def refreshing(wanted: bool) -> Iterator[None]:
    token = refresh.set(wanted)
    try:
        yield
    finally:
        refresh.reset(token)


def mark_as_copy(cls: type) -> None:
    """The class was defined here, but another process's is the original from now on."""
    _copies.add(cls)


def set_token(cls: type, token: str) -> None:
    """Processes that run the same `class` statement can so agree that they made the same class."""
    if cls not in internals._DYNAMIC_CLASS_TRACKER_BY_CLASS:
        internals._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls] = token
        internals._DYNAMIC_CLASS_TRACKER_BY_ID[token] = cls


def by_token(token: str) -> type | None:
    found: type | None = internals._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)
    return found


def is_importable(obj: Any) -> bool:
    return bool(internals._should_pickle_by_reference(obj))
