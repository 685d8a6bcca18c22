"""Pickling an exception with all that it holds.

Python's own pickle has only `args` and `__dict__`, and calls the class, whose constructor often does not take
`args`. Here no constructor runs, and the slots and the fields of built-in classes travel too.
"""

import builtins
import contextlib
import copyreg
import functools
import types
from collections.abc import Callable
from typing import Any

from nbcluster.values.introspection import attributes, class_attribute, native_base, set_attributes

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # From Python 3.11.
_LINKS = ("__cause__", "__context__")
LONGEST_CHAIN = 20
_NOT_STATE = ("obj", "message", "exceptions")
"""An `AttributeError`'s object can be anything, of any size. A group's fields are set when it is made."""


def members_of(error: BaseException) -> tuple[BaseException, ...]:
    """Empty unless it is an exception group."""
    return tuple(_GROUP.exceptions.__get__(error)) if isinstance(error, _GROUP) else ()


def reduce(error: Any, can_take: Callable[[Any], bool]) -> Any:
    """Its cause and context go along if `can_take` them."""
    kind = type(error)
    base = native_base(kind)
    has_own_way = (
        kind in copyreg.dispatch_table or _defines(kind, "__reduce__") or _defines(kind, "__reduce_ex__")
    )
    if has_own_way or getattr(builtins, base.__name__, None) is not base:
        return NotImplemented
    links = {name: link for name in _LINKS if (link := getattr(error, name)) is not None}
    if links and _has_short_chain(error):
        links = {name: link for name, link in links.items() if can_take(link)}
    else:
        links = {}
    own = error.__getstate__() if _defines(kind, "__getstate__") else attributes(error)
    return _make, (kind, *_group_arguments(error)), (links | _fields(error), own), None, None, _set_state


def salvage(error: BaseException, safe: Callable[[Any], Any]) -> tuple[Any, ...]:
    """As `reduce`, with each part passed through `safe`, and whatever the class has to say."""
    fields = {name: safe(value) for name, value in _fields(error).items()}
    fields["args"] = tuple(map(safe, error.args))
    own = {name: safe(value) for name, value in attributes(error).items()}
    return _make, (type(error), *_group_arguments(error)), (fields, own), None, None, _set_salvaged


def _defines(kind: type, name: str) -> bool:
    """Whether it has this method other than from a built-in class."""
    method = class_attribute(kind, name)
    return method is not None and getattr(method, "__objclass__", kind).__module__ != "builtins"


def _has_short_chain(error: BaseException) -> bool:
    """Pickle recurses, and a loop that retries can make a chain of any length."""
    chain = [error]
    for each in chain:
        for link in (each.__cause__, each.__context__):
            if link is not None and not any(link is seen for seen in chain):
                chain.append(link)
        if len(chain) > LONGEST_CHAIN:
            return False
    return True


def _group_arguments(error: BaseException) -> tuple[Any, ...]:
    return (_GROUP.message.__get__(error), members_of(error)) if isinstance(error, _GROUP) else ()


@functools.cache
def _descriptors(base: type) -> dict[str, Any]:
    """Those of a built-in exception class, by name."""
    return {
        name: value
        for each in base.__mro__[:-1]
        for name, value in vars(each).items()
        if type(value) in (types.MemberDescriptorType, types.GetSetDescriptorType)
        if name not in ("__dict__", "__weakref__", "__traceback__", *_NOT_STATE)
    }


def _fields(error: BaseException) -> dict[str, Any]:
    """Without those that are None, as `OSError` shows a file name of None but not one that was never set."""
    found = {}
    for name, descriptor in _descriptors(native_base(type(error))).items():
        with contextlib.suppress(AttributeError):
            if name not in _LINKS and (value := descriptor.__get__(error)) is not None:
                found[name] = value
    return found


def _make(kind: type, *arguments: Any) -> Any:
    return native_base(kind).__new__(kind, *arguments)


def _set_fields(error: BaseException, fields: dict[str, Any]) -> None:
    descriptors = _descriptors(native_base(type(error)))
    for name, value in fields.items():
        descriptors[name].__set__(error, value)


def _set_state(error: Any, state: tuple[dict[str, Any], Any]) -> None:
    fields, own = state
    _set_fields(error, fields)
    if own and _defines(type(error), "__setstate__"):
        error.__setstate__(own)
    else:
        for part in own if isinstance(own, tuple) else [own]:
            set_attributes(error, part or {})


def _set_salvaged(error: BaseException, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    _set_fields(error, state[0])
    set_attributes(error, state[1])
