"""One process's half of some variables that two processes both have.

Both halves list the same objects in the same order. So either side can name an object to the other by its
number, and a change travels as a patch to that object, which keeps its identity for all who hold it.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, compress, count
from typing import Any, NamedTuple

from nbcluster.cells import memory, views
from nbcluster.cells.objects import opaque, parts, patches
from nbcluster.cells.objects.graph import Listing, ObjectGraph
from nbcluster.cells.objects.hashing import Hasher, hash_array
from nbcluster.cells.objects.kinds import PATCHABLE, Kind, kind_of, kind_of_type
from nbcluster.cells.objects.patches import Elements, Patch
from nbcluster.cells.objects.rows import Rows
from nbcluster.cells.pickler import Namespace


@dataclass
class Diff:
    """The objects that may have changed, by id. Some reads change a pickle too, so a few may not have."""

    patched: dict[int, Any] = field(default_factory=dict)
    replaced: dict[int, Any] = field(default_factory=dict)
    """They cannot be written into, so they travel as new objects, and their holders are patched."""
    rows: dict[Rows, list[int]] = field(default_factory=dict)
    """The numbers of the rows that differ."""
    moved: set[int] = field(default_factory=set)
    """The tensors that have other memory, or another form, than they had."""

    def __bool__(self) -> bool:
        return bool(self.patched or self.replaced)

    def keep_within(self, keys: Container[int]) -> None:
        self.patched = {key: obj for key, obj in self.patched.items() if key in keys}
        self.replaced = {key: obj for key, obj in self.replaced.items() if key in keys}


class _Hashed(NamedTuple):
    """Objects that have one hash, and so change together."""

    objects: list[Any]
    digest: bytes | None
    held: Collection[int] = ()
    form: Any = None
    """Of an array or a tensor, what its hash may not show."""


class _ArrayForm(NamedTuple):
    size: int
    is_writable: bool
    shape: tuple[int, ...]
    dtype: Any


class Replica:
    def __init__(self, graph: ObjectGraph, namespace: Namespace, objects: list[Any]) -> None:
        """`objects` are those that both sides know by number."""
        self.graph, self._namespace = graph, namespace
        self.objects = objects
        self._hashed = list(self._hash())

    def _hash(self) -> Iterator[_Hashed]:
        graph = self.graph
        for obj in graph.by_content[Kind.ARRAY]:
            yield _Hashed(
                [obj], hash_array(obj), form=_ArrayForm(obj.nbytes, obj.flags.writeable, obj.shape, obj.dtype)
            )
        alone = (Kind.TENSOR, Kind.TABLE, Kind.INSTANCE, Kind.CONTAINER)
        groups = [[obj] for kind in alone for obj in graph.by_content[kind]]
        # There is no telling what opaque objects share inside, so they are hashed, and sent, as one.
        groups += filter(None, (graph.by_content[Kind.OPAQUE], list(graph.values.values())))
        if groups:
            hasher = Hasher(self._namespace, graph.objects)
            for objects in groups:
                digest = hasher.hash(objects, set(map(id, objects)))
                yield _Hashed(objects, digest, hasher.held, memory.layout_of(objects[0]))

    def _rehashed(self) -> Iterator[tuple[_Hashed, _Hashed]]:
        """Each group whose hash differs, as it was and as it is."""
        for old, new in zip(self._hashed, self._hash(), strict=True):
            if new.digest is None or (new.digest, new.form) != (old.digest, old.form):
                yield old, new

    def is_unchanged(self) -> bool:
        changeable = (rows for rows in self.graph.rows if rows.reader.can_change)
        return all(rows.are_unchanged() for rows in changeable) and not any(self._rehashed())

    def diff(self, numbered: Container[int], everything: bool = False, anew: Iterable[Any] = ()) -> Diff:
        """Only the `numbered` objects can be patched. With `everything`, all that could have changed has.

        The objects in `anew` are replaced, although they have not changed.
        """
        diff = Diff(rows={rows: rows.changed() for rows in self.graph.rows if rows.reader.can_change})
        changed = [rows.objects[number] for rows, numbers in diff.rows.items() for number in numbers]
        changed += (renewed := [obj for obj in anew if id(obj) in self.graph.objects])
        reformed, were_writable = set(map(id, renewed)), set()
        for old, new in self._rehashed():
            changed += old.objects
            key = id(old.objects[0])
            if type(old.form) is _ArrayForm:
                if old.form.size != new.form.size:
                    reformed.add(key)
                if old.form.is_writable:
                    were_writable.add(key)
            elif _has_moved(old.form, new.form):
                diff.moved.add(key)
        if everything:
            changed += (obj for obj in self.objects if kind_of(obj) is not Kind.WRAPPER)
            reformed.update(id(obj) for obj in self.objects if kind_of(obj) is Kind.CLASS)
        reformed |= _read_only(changed, were_writable, reformed | diff.moved)
        while changed:
            replaced = {}
            for obj in changed:
                key = id(obj)
                if key in numbered and key not in reformed and _is_patchable(obj):
                    diff.patched[key] = obj
                elif key not in diff.replaced:
                    replaced[key] = obj
            diff.replaced |= replaced
            changed = self._holders_of(replaced) if replaced else []
        return diff

    def has_only_grown(self, diff: Diff) -> bool:
        """Whether all its objects are surely still part of the variables, if their names are."""
        return not (diff.replaced or self.graph.has_lost_parts(diff.rows))

    def _holders_of(self, keys: dict[int, Any]) -> list[Any]:
        holders = [obj for rows in self.graph.rows for obj in rows.holders_of(keys)]
        return holders + [obj for each in self._hashed if keys.keys() & each.held for obj in each.objects]

    def patches(self, diff: Diff) -> list[Patch]:
        """What is held goes before its holder, as in a pickle, since a `__setstate__` may look inside."""
        keys = list(diff.patched)
        if len(keys) > 1:
            keys = list(filter(set(keys).__contains__, reversed(self.graph.objects)))
            keys.sort(key=lambda key: kind_of(diff.patched[key]) is Kind.CURSOR)  # Its list may grow first.
        retyped = {
            id(rows.objects[n]) for rows in diff.rows if rows.reader is parts.TYPE for n in diff.rows[rows]
        }
        covered = views.covered([obj for key, obj in diff.patched.items() if key not in diff.moved])
        elements = dict.fromkeys(covered, Elements.COVERED) | dict.fromkeys(diff.moved, Elements.MOVED)
        return [
            self._patch(diff.patched[key], diff.replaced, key in retyped, elements.get(key, Elements.OWN))
            for key in keys
        ]

    def _patch(self, obj: Any, replaced: Container[int], has_new_class: bool, elements: Elements) -> Patch:
        if kind_of(obj) is Kind.CLASS:
            return patches.of_class(obj, self.graph.earlier_attributes(obj), replaced)
        return patches.make(obj, has_new_class, elements)


def _has_moved(old: memory.Layout | None, new: memory.Layout | None) -> bool:
    """A move between devices does not count, as the original stays on its own."""
    return bool(old and new and old.device == new.device and old != new)


def _read_only(changed: list[Any], were_writable: set[int], not_written: set[int]) -> set[int]:
    """The ids of the arrays that changed through a base which is not among the `changed`."""
    arrays = {id(obj): obj for obj in changed if kind_of_type(type(obj)) in (Kind.ARRAY, Kind.TENSOR)}
    found = {key for key, obj in arrays.items() if memory.is_array(obj) and not obj.flags.writeable}
    found -= were_writable
    return found and found - views.covered([obj for key, obj in arrays.items() if key not in not_written])


def _is_patchable(obj: Any) -> bool:
    kind = kind_of(obj)
    return opaque.is_patchable(obj) if kind in (Kind.TABLE, Kind.OPAQUE) else kind in PATCHABLE


class Lenders:
    """The objects of several replicas, numbered as one list. A pickle can borrow them by their numbers."""

    def __init__(self, objects_by_key: Mapping[str, Sequence[Any]]) -> None:
        self._lists = objects_by_key
        self.unreliable: set[int] = set()
        """The ids of those whose memory the other side will not have as it is here."""

    @cached_property
    def objects(self) -> list[Any]:
        return list(chain.from_iterable(self._lists.values()))

    @cached_property
    def numbers(self) -> dict[int, int]:
        """By id. It is made on first use, as most cells need none."""
        return dict(zip(map(id, self.objects), count()))

    def __contains__(self, key: object) -> bool:
        return key in self.numbers

    @cached_property
    def _anchors(self) -> views.Anchors:
        data = {cls for cls in set(map(type, self.objects)) if kind_of_type(cls) in (Kind.ARRAY, Kind.TENSOR)}
        return views.Anchors(
            compress(self.objects, map(data.__contains__, map(type, self.objects))) if data else ()
        )

    def view_of(self, obj: Any) -> views.View | None:
        """Where an array or a tensor lies in one of theirs."""
        if not self._anchors:
            return None
        return self._anchors.holding(
            obj, lambda anchor: id(anchor) in self and id(anchor) not in self.unreliable
        )

    def withdraw(self, keys: Iterable[int]) -> None:
        """These objects are to travel as new ones."""
        for key in keys:
            self.numbers.pop(key, None)

    def select(self, graph: ObjectGraph, new: Sequence[Any]) -> "Selection":
        """The places of the graph's objects among the lenders' and then the `new` ones."""
        listed, is_complete = graph.listing()
        later = dict(zip(map(id, new), count(len(self.objects))))
        numbers = self.numbers | later if later else self.numbers
        known = array("L", map(numbers.__getitem__, filter(numbers.__contains__, graph.objects)))
        return Selection(known, is_complete and len(known) == len(listed))

    def select_more(self, graph: ObjectGraph, new: Sequence[Any], key: str) -> "Selection":
        """For a graph that has all the objects of the replica with this key."""
        numbers = (number for number, obj in enumerate(new, len(self.objects)) if id(obj) in graph.objects)
        return Selection(array("L", numbers), extends=key)

    def keys_of(self, numbers: Iterable[int], ignore: Callable[[Any], bool]) -> list[str]:
        """The replicas that these objects belong to."""
        keys, ends = list(self._lists), list(accumulate(map(len, self._lists.values())))
        places: set[int] = set()
        for number in numbers:
            place = bisect_right(ends, number)
            if place not in places and not ignore(self.objects[number]):
                places.add(place)
        return [keys[place] for place in sorted(places)]


class Selection(NamedTuple):
    """A listing, as places in a longer list that both sides have."""

    numbers: Sequence[int] = ()
    is_complete: bool = False
    extends: str = ""
    """The key of a replica whose objects all come first."""

    def pick(self, objects: Sequence[Any], extended: Replica | None = None) -> Listing:
        picked = list(map(objects.__getitem__, self.numbers))
        return Listing(extended.objects + picked if extended else picked, self.is_complete)
