"""Hashing a value's pickle without keeping it. A hash means something only in the process that made it."""

import io
import pickle
import types
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import xxhash

from nbcluster import system
from nbcluster.cells.pickler import CellPickler, Namespace
from nbcluster.cells.stand_ins import RemoteVariable
from nbcluster.values import arrays
from nbcluster.values.introspection import full_name
from nbcluster.values.pickling import all_atoms

_CHUNK = 16_000_000
_MOST_THREADS = 8


class _HashingFile(io.BytesIO):
    def __init__(self) -> None:
        self.summary = xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        self.summary.update(data)
        return 0


class Hasher(CellPickler):
    """The objects whose ids are in `known` count by their identity alone."""

    def __init__(self, namespace: Namespace, known: Container[int] = ()) -> None:
        self._sink = _HashingFile()
        super().__init__(namespace, self._sink)
        self._known = known
        self._own: Container[int] = ()
        self.held: set[int] = set()
        """The known objects that the last value held."""

    def persistent_id(self, obj: Any) -> int | None:
        key = id(obj)
        if key not in self._known or key in self._own:
            return None
        self.held.add(key)
        return key

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is str:
            return NotImplemented
        if kind is types.CodeType:
            return str, (hash(obj),)
        if issubclass(kind, type) or kind is RemoteVariable:
            return str, (id(obj),)
        if full_name(kind) == "numpy.ndarray" and obj.dtype.kind == "O":
            items = obj.ravel().tolist()
            if all_atoms(items):
                return str, (obj.shape, _hash_atoms(items))
        return super().reducer_override(obj)

    def reduce_contents(self, obj: Any) -> Any:
        fingerprint = arrays.fingerprint(obj)
        return super().reduce_contents(obj) if fingerprint is None else (str, (), fingerprint)

    def hash(self, value: Any, own: Container[int] = ()) -> bytes | None:
        """None if it cannot be pickled. The objects in `own` count by their contents, although known."""
        self._own, self.held = own, set()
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


def _hash_atoms(items: list[Any]) -> bytes:
    """With no memo, which takes most of the time of pickling a column of strings."""
    sink = _HashingFile()
    pickler = pickle.Pickler(sink, 5)
    pickler.fast = True
    pickler.dump(items)
    return sink.summary.digest()


def hash_array(array: Any) -> bytes:
    data = array.ravel("K").view("u1") if array.itemsize else b""
    if len(data) <= _CHUNK:
        return xxhash.xxh3_128_digest(data)
    chunks = [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
    with ThreadPoolExecutor(min(len(system.allowed_cores()), _MOST_THREADS)) as pool:
        return b"".join(pool.map(_hash_chunk, chunks))


def _hash_chunk(chunk: Any) -> bytes:
    summary = xxhash.xxh3_128()
    summary.update(chunk)  # This releases the GIL.
    return summary.digest()
