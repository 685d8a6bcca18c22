"""Joining a cell's change to an object with what became of that object while the cell ran.

Two background cells that each add a result to one dict must not undo each other.
"""

from collections.abc import Iterable
from typing import Any

from nbcluster.cells import changes, patches
from nbcluster.cells.tracking import Kind, kind_of
from nbcluster.values.pickling import ATOMS

_LARGEST_ARRAY = 1_000_000
"""A larger one is not copied, so changes to it can be noticed but not joined."""
_ABSENT = object()


class Base:
    """The objects of a cell's inputs as they were sent. The caller keeps them alive."""

    def __init__(self, tracked: Iterable[Any]) -> None:
        self._states = {id(obj): _state(obj) for obj in tracked if kind_of(obj) in _KNOWN}

    def merge(self, obj: Any, patch: Any) -> tuple[Any, bool]:
        """The patch to apply instead, and whether it overwrites a change that was made meanwhile."""
        if id(obj) not in self._states:
            return patch, False
        base, now, kind = self._states[id(obj)], _state(obj), kind_of(obj)
        if kind is Kind.CONTAINER:
            return _merge_contents(obj, base, now, patch)
        if kind is Kind.INSTANCE:
            contents, clash = _merge_contents(obj, base[0], now[0], patch[0])
            states = base[1], now[1], patch[1]
            if not all(isinstance(each, dict | None) for each in states):
                return (contents, patch[1]), clash or not _same(base[1], now[1])
            state, other_clash = _merge_dicts(*(each or {} for each in states))
            return (contents, state or patch[1]), clash or other_clash
        if type(base) is tuple or type(now) is tuple or base.shape != now.shape:
            return patch, type(base) is not type(now) or not _same(base, now)
        ours, theirs = _differs(base, now), _differs(base, patch)
        now[theirs] = patch[theirs]
        return now, bool((ours & theirs).any())


_KNOWN = (Kind.CONTAINER, Kind.INSTANCE, Kind.ARRAY, Kind.TENSOR)


def _state(obj: Any) -> Any:
    kind = kind_of(obj)
    if kind is Kind.CONTAINER:
        return patches.make(obj)
    if kind is Kind.INSTANCE:
        contents, state = patches.make(obj)
        return contents, dict(state) if isinstance(state, dict) else state
    small = kind is Kind.ARRAY and obj.ndim and obj.nbytes <= _LARGEST_ARRAY
    return obj.copy() if small else changes.mark(obj, {})


def _differs(one: Any, other: Any) -> Any:
    return (one != other) & ((one == one) | (other == other))  # Not a number is not a change.


def _same(one: Any, other: Any) -> bool:
    """What came back as a copy, such as a tuple, is the same if it pickles alike."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) in ATOMS:
        return not _differs(one, other)
    return changes.fingerprint(one, {}) == changes.fingerprint(other, {})


def _merge_dicts(base: dict[Any, Any], now: dict[Any, Any], theirs: dict[Any, Any]) -> tuple[Any, bool]:
    if list(now) == list(base) and all(_same(now[key], base[key]) for key in base):
        return theirs, False
    merged, clash = dict(now), False
    for key in base | theirs:
        old, ours, new = (each.get(key, _ABSENT) for each in (base, now, theirs))
        if not _same(old, new):
            # Equal numbers may be two increments, of which one is lost.
            clash |= not _same(old, ours) and (type(new) in (int, float) or not _same(ours, new))
            merged.pop(key, None) if new is _ABSENT else merged.update({key: new})
    return merged, clash


def _merge_contents(obj: Any, base: Any, now: Any, theirs: Any) -> tuple[Any, bool]:
    if theirs is None or (len(now) == len(base) and not isinstance(obj, dict) and all(map(_same, base, now))):
        return theirs, False
    if isinstance(obj, dict):
        merged, clash = _merge_dicts(dict(base), dict(now), dict(theirs))
        return list(merged.items()), clash
    if isinstance(obj, set):
        return set(now) - (set(base) - set(theirs)) | (set(theirs) - set(base)), False
    if len(theirs) >= len(base) and all(map(_same, base, theirs)):
        return now + theirs[len(base) :], False
    if len(now) >= len(base) == len(theirs):
        merged, clash = _merge_dicts(*(dict(enumerate(each)) for each in (base, now, theirs)))
        return list(merged.values()), clash
    return theirs, True
