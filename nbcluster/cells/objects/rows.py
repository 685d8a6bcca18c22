"""What many objects held at one moment, kept so that a change is found by comparing identities."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, chain, compress, count, repeat
from operator import eq, is_, is_not, not_
from typing import Any

from nbcluster.cells.objects.parts import Reader, Role


class Rows:
    """The parts of some objects, all in one list."""

    def __init__(self, reader: Reader, objects: list[Any], previous: "Rows | None") -> None:
        """`previous` has the rows of the reader before this one."""
        self.reader, self.objects = reader, objects
        # A dict has as many values as keys, so only the keys are counted.
        self._keys = previous if reader.role in (Role.VALUES, Role.ATTRIBUTES) else None
        self.lengths: list[int] = self._keys.lengths if self._keys else self._lengths_now()
        self.parts = list(self._parts_now(objects))

    def _lengths_now(self) -> list[int]:
        return self._keys._lengths_now() if self._keys else list(map(len, self.reader.rows(self.objects)))

    def _parts_now(self, objects: list[Any]) -> Iterator[Any]:
        return chain.from_iterable(self.reader.rows(objects))

    def are_unchanged(self) -> bool:
        """For a dict's values, this is right only if its keys are unchanged."""
        if not self._keys and self._lengths_now() != self.lengths:
            return False
        return all(map(is_, self._parts_now(self.objects), self.parts))

    def changed(self) -> list[Any]:
        objects, lengths, now = self.objects, self.lengths, self._lengths_now()
        parts: Iterable[Any] = self.parts
        resized = []
        if now != lengths:
            same = list(map(eq, now, lengths))
            resized = list(compress(objects, map(not_, same)))
            parts = compress(parts, chain.from_iterable(map(repeat, same, lengths)))
            objects, lengths = list(compress(objects, same)), list(compress(lengths, same))
        places = list(compress(count(), map(is_not, self._parts_now(objects), parts)))
        ends = list(accumulate(lengths)) if places else []
        numbers = dict.fromkeys(map(bisect_right, repeat(ends), places))
        return [*resized, *map(objects.__getitem__, numbers)]

    def holders_of(self, keys: Collection[int]) -> Iterable[Any]:
        owners = chain.from_iterable(map(repeat, self.objects, self.lengths))
        return compress(owners, map(keys.__contains__, map(id, self.parts)))

    def rows_of(self, keys: Collection[int]) -> Iterator[tuple[Any, list[Any]]]:
        numbers = list(compress(count(), map(keys.__contains__, map(id, self.objects))))
        starts = list(accumulate(self.lengths[: numbers[-1] + 1], initial=0)) if numbers else []
        for number in numbers:
            yield self.objects[number], self.parts[starts[number] : starts[number + 1]]
