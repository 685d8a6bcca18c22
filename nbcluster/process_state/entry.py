"""One library's, or one concern's, part of a process's state."""

import builtins
import ctypes
import gc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

REMOVED: Any = object()
"""What `Entry.set` gets for a key that is to go."""
_NESTED = (dict, list, set)
_MOST_WATCHED = 2_000
_TUPLE_HEADER, _ADDRESS = tuple.__basicsize__, tuple.__itemsize__


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    module: str
    """Nothing of the entry runs until this has been imported."""
    get: Callable[[], Mapping[str, Any]]
    """Its values by key. Loading one should import no library but its own."""
    set: Callable[[str, Any], object]
    stamp: Callable[[], Any] | None = None
    """A result that is equal to the last one says that nothing has changed. It is asked before each task."""
    is_users_data: bool = False
    """Its values depend on each other, so all travel or none does, and its stamp may miss changes."""
    shared_stamp: Callable[[], Any] | None = None
    """One for many entries, which changes whenever any of their stamps does, and is quicker than all."""


class Contents:
    """A stamp for some objects' attributes and items, and those of the dicts, lists and sets in them.

    It compares identities, so it runs no code of theirs.
    """

    def __init__(self, find: Callable[[], Iterable[Any]]) -> None:
        """`find` is called again after each change."""
        self._find = find
        self._watched: list[Any] = []
        self._hidden: list[Any] = []
        self._parts: tuple[Any, ...] = ()
        """Holding them keeps their addresses from being used again."""
        self._addresses: bytes | None = None
        self._changes = 0

    def __call__(self) -> int:
        parts = self._read() if self._hidden else tuple(gc.get_referents(*self._watched))
        if _addresses(parts) != self._addresses:
            self._watched = self._list()
            self._hidden = list(filter(_hides_values, self._watched))
            self._parts = self._read()
            self._addresses = _addresses(self._parts)
            self._changes += 1
        return self._changes

    def _list(self) -> list[Any]:
        return _with_nested(self._find())

    def _read(self) -> tuple[Any, ...]:
        return tuple(gc.get_referents(*self._watched, *map(dict.copy, self._hidden)))


class AllContents(Contents):
    """One stamp for all the `Contents` in a dict, which may gain more."""

    def __init__(self, members: dict[str, Contents]) -> None:
        super().__init__(lambda: [members])
        self._members = members

    def _list(self) -> list[Any]:
        members = list(self._members.values())
        for each in members:
            each()
        return [self._members, *(obj for each in members for obj in each._watched)]


def _addresses(items: tuple[Any, ...]) -> bytes:
    """Comparing these is several times as fast as asking `is` of each item."""
    return ctypes.string_at(id(items) + _TUPLE_HEADER, len(items) * _ADDRESS)


def memory_of(obj: Any) -> bytes:
    """A stamp for an object of a C type that has all its state in itself."""
    header = object.__basicsize__
    return ctypes.string_at(id(obj) + header, type(obj).__basicsize__ - header)


def _hides_values(obj: Any) -> bool:
    """Some releases of Python 3.13 do not show the collector the values in an instance's `__dict__`."""
    return type(obj) is dict and len(gc.get_referents(obj)) < len(obj)


def _with_nested(roots: Iterable[Any]) -> list[Any]:
    found = list(roots)
    seen, room = {*map(id, found), id(vars(builtins))}, _MOST_WATCHED
    for each in found:
        for part in gc.get_referents(each.copy() if _hides_values(each) else each):
            if type(part) in _NESTED and id(part) not in seen and len(part) < room:
                seen.add(id(part))
                found.append(part)
                room -= len(part) + 1
    return found
