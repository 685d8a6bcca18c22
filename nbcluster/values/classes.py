"""Classes that travel by value, without the copy overwriting the original.

cloudpickle recognises a class that it has seen before, and then replaces its methods with the pickled
ones, whose globals are frozen. Here a known class is left alone, unless it is itself a copy and new work
brings a newer one.
"""

import abc
import enum
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cloudpickle import cloudpickle as internals

from nbcluster.values import enums, skeletons
from nbcluster.values.introspection import is_mutable
from nbcluster.values.skeletons import is_importable as is_importable

_FOR_LOADING_INSTANCES = ("__new__", "__dataclass_fields__", "__setstate__", "__hash__", "__eq__")
_MADE_BY_PYTHON = (types.MemberDescriptorType, types.GetSetDescriptorType)

_empty: weakref.WeakSet[type] = weakref.WeakSet()
_copies: weakref.WeakSet[type] = weakref.WeakSet()
latest: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""By name, the class of that name that was last loaded."""
annotated: dict[str, Any] = {}
"""What the quoted annotations of loaded classes name, as it was where they came from."""
_awaited: dict[str, list[Callable[[type], object]]] = {}
refresh: ContextVar[bool] = ContextVar("nbcluster_refresh", default=False)


class _Call:
    """Loading this calls the function."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def travels_by_value(cls: type) -> bool:
    """Built-in types such as `NoneType` cannot be imported either, but cloudpickle has names for them."""
    return not is_importable(cls) and is_mutable(cls)


def reduce(cls: type, named: dict[str, Any]) -> Any:
    """First an empty class, as its attributes may lead back to it. `named` is for `annotated`."""
    own = _attributes(cls)
    skeleton, members = skeletons.reduce(cls), None
    if issubclass(cls, enum.Enum):
        skeleton, members = enums.reduce(cls), enums.state_of(cls)
        own = enums.without_members(cls, own)
    # Its attributes, and its methods' globals, may hold instances, which are loaded before it is complete.
    early = [_Call(_fill_early, cls, name, own[name]) for name in _FOR_LOADING_INSTANCES if name in own]
    state = (early, own, members, _virtual_subclasses(cls), named)
    return _make_once, (internals._get_or_create_tracker_id(cls), *skeleton), state, None, None, _complete


def _attributes(cls: type) -> dict[str, Any]:
    """In their order, and without those that Python makes for each class."""
    return {
        name: value
        for name, value in vars(cls).copy().items()
        if name not in ("__dict__", "_abc_impl", "__slotnames__")
        if not (type(value) in _MADE_BY_PYTHON and value.__objclass__ is cls)
    }


def _virtual_subclasses(cls: type) -> list[type]:
    if not isinstance(cls, abc.ABCMeta):
        return []
    return [each for ref in abc._get_dump(cls)[0] if (each := ref()) is not None]  # type: ignore[attr-defined]


def _make_once(token: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    known = by_token(token)
    if known is None:
        made = make(*arguments)
        _empty.add(made)
        known = internals._lookup_class_or_track(token, made)  # Another thread may have been quicker.
    return known


def _fill_early(cls: type, name: str, value: Any) -> None:
    if cls in _empty:
        skeletons.set_attribute(cls, name, value)


def _complete(cls: type, state: tuple[Any, ...]) -> None:
    _, own, members, virtual_subclasses, named = state
    annotated.update(named)
    if _start_filling(cls, own):
        for name, value in own.items():
            skeletons.set_attribute(cls, name, value)
        if "__firstlineno__" in own:  # Setting `__module__` removes it.
            skeletons.set_attribute(cls, "__firstlineno__", own["__firstlineno__"])
        if members:
            enums.set_state(cls, members)
        for each in virtual_subclasses:
            abc.ABCMeta.register(cls, each)  # type: ignore[arg-type]
        _empty.discard(cls)
        for act in _awaited.pop(token_of(cls), ()):
            act(cls)


def _start_filling(cls: type, own: dict[str, Any]) -> bool:
    """False if the class is to be left as it is."""
    latest[cls.__name__] = cls
    if cls not in _empty:
        if not (refresh.get() and cls in _copies):
            return False
        _forget(cls, vars(cls).keys() - own.keys())
    _copies.add(cls)
    return True


def _make(make: Callable[..., type], *arguments: Any) -> type:
    """Pickles of release 0.1 name this and `_fill`."""
    known: type | None = by_token(arguments[-2])
    if known is None:
        known = make(*arguments)
        _empty.add(known)
    return known


def _fill(cls: type, state: Any) -> None:
    if _start_filling(cls, state[0]):
        internals._class_setstate(cls, state)
        _empty.discard(cls)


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


def token_of(cls: type) -> str:
    return str(internals._get_or_create_tracker_id(cls))


def forget_token(cls: type) -> None:
    """The next copy of it that is loaded becomes a class of its own."""
    del internals._DYNAMIC_CLASS_TRACKER_BY_ID[internals._DYNAMIC_CLASS_TRACKER_BY_CLASS.pop(cls)]


def when_loaded(token: str, act: Callable[[type], object]) -> None:
    """At once, if this process has the class."""
    if (cls := by_token(token)) is not None and cls not in _empty:
        act(cls)
    else:
        _awaited.setdefault(token, []).append(act)


def by_token(token: str) -> type | None:
    found: type | None = internals._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)
    return found
