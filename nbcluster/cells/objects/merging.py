"""Writing a cell's change into an object that other code may have changed, or be changing, meanwhile.

Only the keys, items and elements that the cell changed are written. So two background cells that each add a
result to one dict do not undo each other, and neither undoes a local cell that is writing to it right now.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from operator import is_
from typing import Any

from nbcluster.cells.objects import parts, patches
from nbcluster.cells.objects.graph import ObjectGraph
from nbcluster.cells.objects.hashing import Hasher
from nbcluster.cells.objects.kinds import Kind
from nbcluster.cells.objects.parts import Role
from nbcluster.cells.objects.patches import Patch
from nbcluster.values.introspection import attributes, class_attribute
from nbcluster.values.pickling import ATOMS

_LARGEST_ARRAY = 1_000_000
"""A larger one is not copied, so changes to it can be noticed but not joined."""
_ABSENT = object()


class MergeBase:
    """The objects of a cell's input as they were sent."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._graph = graph
        data = (*graph.data, *graph.by_content[Kind.TABLE], *graph.by_content[Kind.OPAQUE])
        self._copies = {id(obj): obj.copy() for obj in graph.by_content[Kind.ARRAY] if _is_small(obj)}
        self._hashes = {id(obj): self._hash(obj) for obj in data if id(obj) not in self._copies}
        self._changed_meanwhile: set[int] = set()
        self._parts: dict[int, dict[Role, list[Any]]] = {}

    def _hash(self, obj: Any) -> bytes | None:
        return Hasher({}, self._graph.objects).hash(obj, {id(obj)})

    def prepare(self, coming: Iterable[Patch]) -> None:
        """Look at all their targets before any is written, and in one pass over the graph."""
        targets = {id(patch.target): patch.target for patch in coming}
        self._parts = self._graph.earlier_parts(targets)
        hashed = targets.keys() & self._hashes.keys()
        self._changed_meanwhile = {key for key in hashed if self._hashes[key] != self._hash(targets[key])}

    def apply(self, patch: Patch) -> bool:
        """True if it overwrote a change that was made meanwhile."""
        obj, kind, state, _ = patch
        patches.set_class(patch)
        base = self._parts[id(obj)]
        if kind is Kind.CONTAINER and base:
            return _merge_contents(obj, base, state)
        if kind is Kind.INSTANCE and base:
            clashes = [_merge_contents(obj, base, state[0]), _merge_attributes(obj, base, state[1])]
            return any(clashes)
        if id(obj) in self._copies and _has_same_form(obj, self._copies[id(obj)], state):
            return _merge_array(obj, self._copies[id(obj)], state.data)
        patches.apply(patch)
        return id(obj) in self._changed_meanwhile


def _has_same_form(array: Any, base: Any, theirs: patches.ArrayState) -> bool:
    forms = {(each.shape, each.dtype) for each in (array, base, theirs)}
    return len(forms) == 1 and theirs.data is not None and theirs.is_writable and array.flags.writeable


def _is_small(array: Any) -> bool:
    return bool(array.ndim) and array.nbytes <= _LARGEST_ARRAY


def _hash(obj: Any) -> bytes | None:
    return Hasher({}).hash(obj)


def _differs(one: Any, other: Any) -> Any:
    return (one != other) & ((one == one) | (other == other))  # Not a number is not a change.


def _same(one: Any, other: Any) -> bool:
    """What came back as a copy, such as a date, is the same if it pickles alike."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) in ATOMS:
        return not _differs(one, other)
    return _hash(one) == _hash(other)


def _merge_array(array: Any, base: Any, theirs: Any) -> bool:
    changed = _differs(base, theirs)
    clash = bool((_differs(base, array) & changed).any())
    array[changed] = theirs[changed]
    return clash


def _edits(
    base: Mapping[Any, Any], ours: Mapping[Any, Any], theirs: Mapping[Any, Any]
) -> tuple[dict[Any, Any], bool]:
    """The new value, or `_ABSENT`, of each key that they changed, and whether we changed one of those too."""
    edits, clash = {}, False
    for key in {**base, **theirs}:
        old, mine, new = (each.get(key, _ABSENT) for each in (base, ours, theirs))
        if not _same(old, new):
            edits[key] = new
            # Equal numbers may be two increments, of which one is lost.
            clash |= not _same(old, mine) and (type(new) in (int, float) or not _same(mine, new))
    return edits, clash


def _edit(mapping: Any, edits: dict[Any, Any]) -> None:
    """Past any methods of a subclass: they have had their say in the copy."""
    plain: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    for key, value in edits.items():
        if value is _ABSENT:
            plain.pop(mapping, key, None)
        else:
            plain.__setitem__(mapping, key, value)


def _merge_contents(obj: Any, base: dict[Role, list[Any]], theirs: Any) -> bool:
    if theirs is None:
        return False
    if isinstance(obj, dict):
        return _merge_dict(obj, dict(zip(base[Role.KEYS], base[Role.VALUES], strict=True)), dict(theirs))
    old = base[Role.ITEMS]
    if isinstance(obj, set):
        obj.difference_update(set(old) - set(theirs))
        obj.update(set(theirs) - set(old))
        return False
    return _merge_sequence(obj, old, theirs)


def _merge_dict(obj: Any, base: dict[Any, Any], theirs: dict[Any, Any]) -> bool:
    edits, clash = _edits(base, dict(patches.contents(obj)), theirs)
    _edit(obj, edits)
    kept = [key for key in base if key in theirs]
    if list(theirs)[: len(kept)] != kept:  # The cell has put the keys in another order.
        now = dict(patches.contents(obj))
        for key in filter(now.__contains__, theirs):
            _edit(obj, {key: _ABSENT})
            _edit(obj, {key: now[key]})
    return clash


def _merge_sequence(obj: Any, base: list[Any], theirs: list[Any]) -> bool:
    ours = parts.items(obj)
    plain = list if isinstance(obj, list) else type(obj)
    if len(theirs) >= len(base) and all(map(_same, base, theirs)):
        plain.extend(obj, theirs[len(base) :])
        return False
    if len(ours) >= len(base) == len(theirs):
        edits, clash = _edits(*(dict(enumerate(each)) for each in (base, ours, theirs)))
        for index, value in edits.items():
            plain.__setitem__(obj, index, value)
        return clash
    patches.fill(obj, theirs)
    return len(ours) != len(base) or not all(map(is_, base, ours))


def _merge_attributes(obj: Any, rows: dict[Role, list[Any]], theirs: Any) -> bool:
    base, ours = dict(zip(rows[Role.NAMES], rows[Role.ATTRIBUTES], strict=True)), attributes(obj)
    state = patches.instance_state(obj)
    if not all(type(each) in (dict, type(None)) for each in (state, theirs)):
        patches.set_instance_state(obj, theirs)
        return bool(_edits(base, base, ours)[0])
    left_out = ours.keys() - (state or ())
    edits, clash = _edits({name: base[name] for name in base if name not in left_out}, ours, theirs or {})
    if class_attribute(type(obj), "__setstate__"):
        merged = dict(state or {})
        _edit(merged, edits)
        patches.set_instance_state(obj, merged)
    elif edits:
        _edit(vars(obj), edits)
    return clash
