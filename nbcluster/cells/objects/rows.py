"""What many objects held at one moment, kept so that a change is found by comparing identities."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, count, repeat
from operator import is_, is_not, ne
from typing import Any

from nbcluster.cells.objects.parts import Reader, Role


class Rows:
    """The parts of some objects, all in one list. A row's number is its object's place in `objects`."""

    def __init__(self, reader: Reader, objects: list[Any], previous: "Rows | None") -> None:
        """`previous` has the rows of the reader before this one."""
        self.reader, self.objects = reader, objects
        # A dict has as many values as keys, so only the keys are counted.
        self._keys = previous if reader.role in (Role.VALUES, Role.ATTRIBUTES) else None
        self.lengths: list[int] = self._keys.lengths if self._keys else self._lengths_now()
        self.parts = list(self._parts_now(self.lengths))

    def _lengths_now(self) -> list[int]:
        return self._keys._lengths_now() if self._keys else list(map(len, self.reader.rows(self.objects)))

    def _parts_now(self, lengths: list[int]) -> Iterator[Any]:
        """A row whose length is given as 0 is not read."""
        return chain.from_iterable(self.reader.rows(compress(self.objects, lengths)))

    def are_unchanged(self) -> bool:
        """For a dict's values, this is right only if its keys are unchanged."""
        if not self._keys and self._lengths_now() != self.lengths:
            return False
        return all(map(is_, self._parts_now(self.lengths), self.parts))

    def changed(self) -> list[int]:
        """The numbers of the rows that differ now."""
        lengths, parts, now = self.lengths, self.parts, self._lengths_now()
        resized = list(compress(count(), map(ne, now, lengths))) if now != lengths else []
        if resized:
            lengths, parts = self._without(resized)
        places = list(compress(count(), map(is_not, self._parts_now(lengths), parts)))
        ends = list(accumulate(lengths)) if places else []
        return [*resized, *dict.fromkeys(map(bisect_right, repeat(ends), places))]

    def _without(self, numbers: list[int]) -> tuple[list[int], list[Any]]:
        """The lengths and the parts, as if these rows had been empty."""
        starts, lengths, parts, done = self._starts(numbers), self.lengths.copy(), [], 0
        for number in numbers:
            parts += self.parts[done : starts[number]]
            lengths[number], done = 0, starts[number + 1]
        return lengths, parts + self.parts[done:]

    def _starts(self, numbers: Sequence[int]) -> list[int]:
        return list(accumulate(self.lengths[: max(numbers, default=-1) + 1], initial=0))

    def holders_of(self, keys: Collection[int]) -> Iterable[Any]:
        owners = chain.from_iterable(map(repeat, self.objects, self.lengths))
        return compress(owners, map(keys.__contains__, map(id, self.parts)))

    def rows_at(self, numbers: Sequence[int]) -> Iterator[tuple[Any, list[Any]]]:
        starts = self._starts(numbers)
        for number in numbers:
            yield self.objects[number], self.parts[starts[number] : starts[number + 1]]

    def rows_of(self, keys: Collection[int]) -> Iterator[tuple[Any, list[Any]]]:
        return self.rows_at(list(compress(count(), map(keys.__contains__, map(id, self.objects)))))
