"""Finding what a cell changed in an input, by comparing hashes that are both made in the worker.

A round trip changes a value's pickle, so the notebook's hash is of no use here. Some reads change it too,
so "changed" means "possibly changed". Each tracked object is judged alone, so that the rest are left as
the notebook has them.
"""

import io
import pickle
import types
from collections.abc import Collection, Mapping
from typing import Any

import xxhash

from nbcluster.cells import patches
from nbcluster.cells.orders import Changes
from nbcluster.cells.pickler import CellPickler, Namespace
from nbcluster.cells.tracking import Kind, kind_of
from nbcluster.values.pickling import is_flat

_JUDGED_WHOLE = (Kind.ARRAY, Kind.TENSOR, Kind.TABLE)


class _HashingFile(io.BytesIO):
    def __init__(self) -> None:
        self.summary = xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        self.summary.update(data)
        return 0


class _Hasher(CellPickler):
    def __init__(self, namespace: Namespace) -> None:
        self._sink = _HashingFile()
        super().__init__(namespace, self._sink)

    def reducer_override(self, obj: Any) -> Any:
        if obj is str:
            return NotImplemented
        if type(obj) is types.CodeType:
            return str, (f"{obj.co_name} {obj.co_firstlineno} {obj.co_code.hex()}",)
        if isinstance(obj, type):
            return str, (f"{obj.__module__}.{obj.__qualname__}",)
        return super().reducer_override(obj)

    def hash(self, value: Any) -> bytes | None:
        try:
            self.dump(value)
            for buffer in self.buffers:
                self._sink.write(buffer)
            return self._sink.summary.digest()
        except Exception:
            return None
        finally:
            self.memo: Any = {}
            self.buffers.clear()
            self._sink.summary.reset()


class _ShallowHasher(_Hasher):
    """The objects in `numbers` count by their number alone."""

    def __init__(self, namespace: Namespace, numbers: Mapping[int, int]) -> None:
        super().__init__(namespace)
        self._number_of = numbers.get

    def persistent_id(self, obj: Any) -> int | None:
        return self._number_of(id(obj))


def fingerprint(value: Any, namespace: Namespace) -> bytes | None:
    """None if it cannot be pickled."""
    return _Hasher(namespace).hash(value)


def mark(obj: Any, namespace: Namespace) -> tuple[Any, bytes | None]:
    """For an array, tensor or table: the form that it must keep to be written into, and a hash."""
    if kind_of(obj) is Kind.ARRAY:
        data = obj.ravel("K").view("u1") if obj.itemsize else b""
        return (obj.shape, obj.dtype), xxhash.xxh3_128_digest(data)
    return None, fingerprint(obj, namespace)


class Watched:
    """An input as it was before the cell ran."""

    def __init__(self, values: dict[str, Any], tracked: list[Any], namespace: Namespace) -> None:
        self.values, self.tracked, self._namespace = values, tracked, namespace
        self.replaced: set[int] = set()
        """After `compare`: the tracked objects that go back as new ones."""
        self.digest = b""
        self._classes: dict[int, dict[str, Any]] = {}
        self._marks: dict[int, tuple[Any, bytes | None]] = {}
        self._opaque: list[int] = []
        self._holders: list[int] = []
        for number, obj in enumerate(tracked):
            kind = kind_of(obj)
            if kind is Kind.CLASS:
                self._classes[number] = dict(vars(obj))
            elif kind in _JUDGED_WHOLE:
                self._marks[number] = mark(obj, namespace)
            else:
                (self._opaque if kind is Kind.OPAQUE else self._holders).append(number)
        self._opaque_hash = self._hash_opaque()
        *self._holder_hashes, self._values_hash = self._hash_holders()

    def _hasher(self, without: Collection[int] = ()) -> _ShallowHasher:
        """A replaced object has another number, so that whatever holds it counts as changed."""
        tracked = ((n, obj) for n, obj in enumerate(self.tracked) if n not in without)
        return _ShallowHasher(
            self._namespace, {id(obj): ~n if n in self.replaced else n for n, obj in tracked}
        )

    def _hash_opaque(self) -> bytes | None:
        """All as one, since there is no telling what they share inside."""
        opaque = [self.tracked[number] for number in self._opaque]
        return self._hasher(set(self._opaque)).hash(opaque) if opaque else b""

    def _hash_holders(self) -> list[bytes | None]:
        """The last is for the variables themselves."""
        shallow = self._hasher().hash
        holders = (self.tracked[number] for number in self._holders)
        return [
            *(_hash_flat(obj) if is_flat(obj) else shallow(patches.make(obj)) for obj in holders),
            shallow([value for value in self.values.values() if not is_flat(value)]),
        ]

    def compare(self, still_bound: Collection[str]) -> Changes | None:
        found: dict[int, Any] = {}
        hashes: list[tuple[int | None, bytes | None]] = []
        for number, attributes in self._classes.items():
            if any(patch := patches.class_changes(self.tracked[number], attributes)):
                found[number] = patch
        for number, before in self._marks.items():
            obj = self.tracked[number]
            if (now := mark(obj, self._namespace)) != before:
                hashes.append((number, now[1]))
                if kind_of(obj) in patches.REPLACED or now[0] != before[0]:
                    self.replaced.add(number)
                else:
                    found[number] = patches.make(obj)
        if (digest := self._hash_opaque()) != self._opaque_hash or digest is None:
            hashes.append((None, digest))
            self.replaced.update(self._opaque)
        *holder_hashes, values_hash = self._hash_holders()
        for number, old, digest in zip(self._holders, self._holder_hashes, holder_hashes, strict=True):
            if digest != old or digest is None:
                hashes.append((number, digest))
                found[number] = patches.make(self.tracked[number])
        rebound = values_hash != self._values_hash
        if not (found or self.replaced or rebound):
            return None
        self.digest = xxhash.xxh3_128_digest(repr((hashes, values_hash)).encode())
        # What is held goes before its holder, as in a pickle: a `__setstate__` may look inside.
        ordered = [(self.tracked[number], found[number]) for number in sorted(found, reverse=True)]
        return Changes(ordered, {name: self.values[name] for name in self.values if name in still_bound})


def _hash_flat(container: Any) -> bytes:
    return xxhash.xxh3_128_digest(pickle.dumps(container, 5))
