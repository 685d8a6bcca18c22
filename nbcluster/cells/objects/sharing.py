"""Finding which variables share a mutable object. Pickled apart, an optimizer would lose its model."""

from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, TypeVar

from nbcluster.cells import memory
from nbcluster.cells.objects.graph import ObjectGraph
from nbcluster.cells.objects.kinds import MUTABLE, Kind, kind_of

T = TypeVar("T")
_LIGHT = 1_000_000
_NAMED = (Kind.FUNCTION, Kind.WRAPPER)


@dataclass
class Footprint:
    """The objects of some variables, by id."""

    objects: dict[int, Any]
    inside: dict[int, Any]
    """What is hidden in opaque objects. It counts as shared only with another's `objects`."""
    roots: Collection[int]
    """The variables' own values."""
    size: int
    data: Collection[Any]
    """Its arrays and tensors, perhaps among other things."""

    @cached_property
    def layouts(self) -> list[memory.Layout]:
        return [layout for layout in map(memory.layout_of, self.data) if layout]

    def shares_memory_with(self, other: "Footprint") -> bool:
        return bool(self.data and other.data) and memory.overlap(self.layouts, other.layouts)

    def shares_with(self, other: "Footprint", ignored: Container[int] = ()) -> bool:
        return self.shares_objects_with(other, ignored) or self.shares_memory_with(other)

    def shares_objects_with(self, other: "Footprint", ignored: Container[int]) -> bool:
        return any(
            self._ties(other, mine[key])
            for mine, theirs in (
                (self.objects, other.objects),
                (self.objects, other.inside),
                (self.inside, other.objects),
            )
            if not mine.keys().isdisjoint(theirs.keys())
            for key in mine.keys() & theirs.keys()
            if key not in ignored
        )

    def _ties(self, other: "Footprint", obj: Any) -> bool:
        kind = kind_of(obj)
        if kind is Kind.CLASS:
            return id(obj) in self.roots and id(obj) in other.roots
        # A function or a tuple that has a name keeps its identity, unless that would tie it to a large value.
        if kind in _NAMED and max(self.size, other.size) < _LIGHT:
            return id(obj) in self.roots or id(obj) in other.roots
        return kind in MUTABLE


def footprint(graph: ObjectGraph, values: Iterable[Any]) -> Footprint:
    return Footprint(graph.objects, graph.inside, set(map(id, values)), graph.weight, graph.data)


def groups(
    items: Sequence[T],
    footprint: Callable[[T], Footprint],
    ignored: Container[int] = (),
    labels: Callable[[T], Iterable[Hashable]] = lambda item: (),
) -> list[list[T]]:
    """The items in groups, no two of which share a label, memory, or a mutable object not `ignored`."""
    if len(items) < 2:
        return [[item] for item in items]
    prints, partition = list(map(footprint, items)), _Partition(list(map(labels, items)))
    for one, other in _overlapping(prints):
        if not partition.are_joined(one, other) and prints[one].shares_objects_with(prints[other], ignored):
            partition.join(one, other)
    if sum(bool(each.data) for each in prints) > 1:
        owners = [number for number, each in enumerate(prints) for _ in each.layouts]
        for first, *others in memory.sharing([layout for each in prints for layout in each.layouts]):
            for other in others:
                partition.join(owners[first], owners[other])
    return partition.groups(items)


def by_label(items: Sequence[T], labels: Callable[[T], Iterable[Hashable]]) -> list[list[T]]:
    """The items in groups, such that no two share a label."""
    return _Partition(list(map(labels, items))).groups(items)


class _Partition:
    """Union-find over the items' numbers. Items with a label in common start out joined."""

    def __init__(self, labels: list[Iterable[Hashable]]) -> None:
        self._leaders = list(range(len(labels)))
        first: dict[Hashable, int] = {}
        for number, own in enumerate(labels):
            for label in own:
                self.join(number, first.setdefault(label, number))

    def _leader(self, number: int) -> int:
        leaders = self._leaders
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    def are_joined(self, one: int, other: int) -> bool:
        return self._leader(one) == self._leader(other)

    def join(self, one: int, other: int) -> None:
        self._leaders[self._leader(one)] = self._leader(other)

    def groups(self, items: Sequence[T]) -> list[list[T]]:
        found: dict[int, list[T]] = {}
        for number, item in enumerate(items):
            found.setdefault(self._leader(number), []).append(item)
        return list(found.values())


def _overlapping(prints: list[Footprint]) -> Iterator[tuple[int, int]]:
    """The pairs that may share. Most variables share with none, and are ruled out without any pairing.

    The largest is paired with every other, as that is cheaper than listing its objects.
    """
    counts = {number: len(each.objects) + len(each.inside) for number, each in enumerate(prints)}
    numbers = sorted(filter(counts.__getitem__, counts), key=counts.__getitem__)
    if not numbers:
        return
    largest = numbers.pop()
    yield from ((largest, number) for number in numbers)
    keys = {number: prints[number].objects.keys() | prints[number].inside.keys() for number in numbers}
    seen: set[int] = set()
    repeated: set[int] = set()
    for own in keys.values():
        repeated |= seen & own
        seen |= own
    yield from combinations((number for number in numbers if not repeated.isdisjoint(keys[number])), 2)
