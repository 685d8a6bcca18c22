"""Finding what a cell changed in an input, by comparing hashes that are both made in the worker.

A round trip changes a value's pickle, so the notebook's hash is of no use here. Some reads change it too,
so "changed" means "possibly changed".
"""

import io
import types
from collections.abc import Collection, Mapping
from typing import Any

import xxhash

from nbcluster.cells import patches
from nbcluster.cells.orders import Changes
from nbcluster.cells.pickler import CellPickler, Namespace
from nbcluster.cells.tracking import Kind, kind_of
from nbcluster.values.pickling import ATOMS

_JUDGED_ALONE = (Kind.ARRAY, Kind.TENSOR, Kind.TABLE, Kind.CLASS)


class _HashingFile(io.BytesIO):
    def __init__(self) -> None:
        self.summary = xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        self.summary.update(data)
        return 0


class _Hasher(CellPickler):
    apart: Mapping[int, int]

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.apart:
            return int, (self.apart[id(obj)],)
        if type(obj) is types.CodeType:
            return str, (f"{obj.co_name} {obj.co_firstlineno} {obj.co_code.hex()}",)
        if isinstance(obj, type) and obj.__module__ == "__main__":
            return str, (obj.__qualname__,)
        return super().reducer_override(obj)


def fingerprint(value: Any, namespace: Namespace, apart: Mapping[int, int] | None = None) -> bytes | None:
    """None if it cannot be pickled. The objects in `apart` count by their number alone."""
    file = _HashingFile()
    hasher = _Hasher(namespace, file)
    hasher.apart = apart or {}
    try:
        hasher.add(value)
    except Exception:
        return None
    for buffer in hasher.buffers:
        file.write(buffer)
    return file.summary.digest()


class Watched:
    """An input as it was before the cell ran."""

    def __init__(self, values: dict[str, Any], tracked: list[Any], namespace: Namespace) -> None:
        self.values, self.tracked, self._namespace = values, tracked, namespace
        self._apart = {id(obj): n for n, obj in enumerate(tracked) if kind_of(obj) in _JUDGED_ALONE}
        self._marks = {n: self._mark(tracked[n]) for n in self._apart.values()}
        self._structure = self._hash_structure()
        self.replaced: set[int] = set()
        """After `compare`: the tracked objects that go back as new ones."""
        self.digest = b""

    def _hash_structure(self) -> bytes | None:
        if all(type(value) in ATOMS or id(value) in self._apart for value in self.values.values()):
            if len(self._apart) == len(self.tracked):
                return b""
        return fingerprint((self.values, self.tracked), self._namespace, self._apart)

    def _mark(self, obj: Any) -> Any:
        kind = kind_of(obj)
        if kind is Kind.CLASS:
            return dict(vars(obj))
        if kind is Kind.ARRAY:
            data = obj.ravel("K").view("u1") if obj.itemsize else b""
            return (obj.shape, obj.dtype), xxhash.xxh3_128_digest(data)
        return None, fingerprint(obj, self._namespace)

    def compare(self, still_bound: Collection[str]) -> Changes | None:
        found: dict[int, Any] = {}
        summary = xxhash.xxh3_128()
        for number, before in self._marks.items():
            obj = self.tracked[number]
            if isinstance(obj, type):
                if any(patch := patches.class_changes(obj, before)):
                    found[number] = patch
            elif (mark := self._mark(obj)) != before:
                summary.update(mark[1] or b"")
                if kind_of(obj) in patches.REPLACED or mark[0] != before[0]:
                    self.replaced.add(number)
                else:
                    found[number] = patches.make(obj)
        structure = self._hash_structure()
        if structure is None or structure != self._structure or self.replaced:
            summary.update(structure or b"")
            for number, obj in enumerate(self.tracked):
                if number in self._marks:
                    continue
                if kind_of(obj) in patches.REPLACED:
                    self.replaced.add(number)
                else:
                    found[number] = patches.make(obj)
        elif not found:
            return None
        self.digest = summary.digest()
        # What is held goes before its holder, as in a pickle: a `__setstate__` may look inside.
        ordered = [(self.tracked[number], found[number]) for number in sorted(found, reverse=True)]
        return Changes(ordered, {name: self.values[name] for name in self.values if name in still_bound})
