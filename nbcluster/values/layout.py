"""A pickle and its buffers as one run of bytes: a table of sizes, then each part at an aligned offset."""

import os
import struct
from collections.abc import Iterator
from typing import Any

from nbcluster import system
from nbcluster.values.pickling import Pickled

_HEADER = struct.Struct("<cQ")
_MARK = b"N"
_ALIGN = 64


def pieces(pickled: Pickled) -> list[Any]:
    parts = [pickled.data, *pickled.buffers]
    table = _HEADER.pack(_MARK, len(parts)) + struct.pack(f"<{len(parts)}Q", *map(len, parts))
    return [piece for part in (table, *parts) for piece in (part, bytes(-len(part) % _ALIGN)) if len(piece)]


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


def write_segment(parts: list[Any]) -> int:
    """Fill a new memory file once, and seal it. `write` fails cleanly where a mapping would raise SIGBUS."""
    with open(system.memory_file(), "wb") as file:
        system.use_huge_pages(file.fileno(), sum(map(len, parts)))
        file.writelines(parts)
        file.flush()
        system.seal(file.fileno())
        return os.dup(file.fileno())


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
        offset += -offset % _ALIGN
        parts.append(view[offset : offset + size])
        offset += size
    return Pickled(parts[0], parts[1:])
