"""Copying files between a folder and its mirror, in either direction. Small ones travel together."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

import xxhash

from nbcluster.protocol.amounts import show_size
from nbcluster.protocol.messages import CHUNK

Piece = tuple[str, int, int]
Ask = Callable[[list[Piece]], Callable[[float | None], list[bytes | None]]]
"""Sends a request, and gives the function that waits for its answer."""
Progress = Callable[[int, int], None]
"""Takes the bytes so far and in all. It stops the transfer by raising."""

IN_FLIGHT = 8
_BATCH = CHUNK - 4096
"""With its envelope, it still fits one frame's share of the link."""
_COST_OF_A_FILE = 2048
_ROOM_TO_GROW = 64 * 1024


class Arrived(NamedTuple):
    path: str
    temporary: str
    digest: bytes


def read(pieces: list[Piece], locate: Callable[[str], str | None]) -> list[bytes | None]:
    """`locate` gives the place of a path, or None if that may not be read."""
    found: list[bytes | None] = []
    for path, offset, length in pieces:
        try:
            if (place := locate(path)) is None:
                raise PermissionError
            fd = os.open(place, os.O_RDONLY | os.O_NONBLOCK)
            try:
                found.append(os.pread(fd, min(length, 2 * CHUNK), offset))
            finally:
                os.close(fd)
        except OSError:
            found.append(None)
    return found


def _batches(sizes: Mapping[str, int], exactly: bool) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    weight = 0
    for path, size in sizes.items():
        for offset in range(0, max(1, size), _BATCH):
            length = min(_BATCH, size - offset)
            if batch and weight + length > _BATCH:
                yield batch
                batch, weight = [], 0
            is_last = offset + length == size
            batch.append((path, offset, length + _ROOM_TO_GROW * (is_last and not exactly)))
            weight += length + _COST_OF_A_FILE
    if batch:
        yield batch


def _answers(ask: Ask, batches: Iterator[list[Piece]]) -> Iterator[Iterator[tuple[Piece, bytes | None]]]:
    asked: deque[tuple[list[Piece], Callable[[float | None], list[bytes | None]]]] = deque()
    while True:
        while len(asked) < IN_FLIGHT and (batch := next(batches, None)):
            asked.append((batch, ask(batch)))
        if not asked:
            return
        batch, wait = asked.popleft()
        yield zip(batch, wait(None), strict=True)


def pull(
    ask: Ask, sizes: Mapping[str, int], staging: str, progress: Progress, exactly: bool
) -> Iterator[Arrived]:
    """Each file that could be read, once all of it is in `staging`. The caller clears that folder.

    Without `exactly`, a small file that has been rewritten since its size was taken still arrives whole.
    """
    done, total = 0, sum(sizes.values())
    file: BinaryIO | None = None
    temporary, digest, count = "", xxhash.xxh3_128(), 0
    try:
        for answer in _answers(ask, _batches(sizes, exactly)):
            for (path, offset, length), data in answer:
                if not offset:
                    count += 1
                    temporary = f"{staging}/{count}"
                    file = open(temporary, "wb", buffering=1 << 13)  # noqa: SIM115
                    digest.reset()
                if file and data is not None:
                    file.write(data)
                    digest.update(data)
                    done += len(data)
                if file and (data is None or offset + length >= sizes[path]):
                    file.close()
                    file = None
                    if data is not None:
                        yield Arrived(path, temporary, digest.digest())
            progress(min(done, total), total)
    finally:
        if file:
            file.close()


def describe(done: int, total: int) -> str:
    return f"{show_size(done)} of {show_size(total)}"
