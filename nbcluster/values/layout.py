"""A pickle and its buffers as one run of bytes: a table of sizes, then each part at an aligned offset."""

import os
import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbcluster import system
from nbcluster.values.pickling import Pickled

_HEADER = struct.Struct("<cQ")
_MARK = b"N"
_ALIGN, _PAGE = 64, 4096
_LARGE = 1024 * 1024


def pieces(pickled: Pickled) -> list[Any]:
    parts = [pickled.data, *pickled.buffers]
    table = _HEADER.pack(_MARK, len(parts)) + struct.pack(f"<{len(parts)}Q", *map(len, parts))
    found, offset = [table], len(table)
    for part in parts:
        gap = _gap_before(len(part), offset)
        found += (piece for piece in (bytes(gap), part) if len(piece))
        offset += gap + len(part)
    return found


def _gap_before(size: int, offset: int) -> int:
    """A large part starts a page, as copying to just past the source's place in a page can be slow."""
    return -offset % (_PAGE if size >= _LARGE else _ALIGN)


def inline(pickled: Pickled) -> bytes:
    return b"".join(pieces(pickled)) if pickled.buffers else bytes(pickled.data)


def chunks(parts: list[Any], size: int) -> Iterator[bytes]:
    chunk = bytearray()
    for part in parts:
        view = memoryview(part)
        while len(view):
            room = size - len(chunk)
            chunk += view[:room]
            view = view[room:]
            if len(chunk) == size:
                yield bytes(chunk)
                chunk.clear()
    if chunk:
        yield bytes(chunk)


@contextmanager
def filled_file(parts: list[Any]) -> Iterator[int]:
    """A new memory file. `write` fails cleanly where a mapping would raise SIGBUS."""
    with open(system.memory_file(), "wb") as file:
        system.use_huge_pages(file.fileno(), sum(map(len, parts)))
        file.writelines(parts)
        file.flush()
        yield file.fileno()


def write_segment(parts: list[Any]) -> int:
    """Fill a new memory file once, and seal it."""
    with filled_file(parts) as fd:
        system.seal(fd)
        return os.dup(fd)


def is_plain_pickle(data: bytes) -> bool:
    return data[:1] == pickle.PROTO


def from_inline(data: bytes) -> Pickled:
    return _split(memoryview(bytearray(data))) if data[:1] == _MARK else Pickled(data)


def from_segment(fd: int) -> Pickled:
    """Takes over the descriptor. The buffers are writable, and a write is seen by no one else."""
    try:
        return _split(system.map_private(fd))
    finally:
        os.close(fd)


def _split(view: memoryview) -> Pickled:
    _, count = _HEADER.unpack_from(view)
    offset = _HEADER.size + 8 * count
    parts = []
    for size in struct.unpack_from(f"<{count}Q", view, _HEADER.size):
        offset += _gap_before(size, offset)
        parts.append(view[offset : offset + size])
        offset += size
    return Pickled(parts[0], parts[1:])
