"""Pulling a segment from wherever it is, in chunks, a few at a time."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Protocol

from nbcluster import system
from nbcluster.errors import ObjectLostError
from nbcluster.protocol import messages as m
from nbcluster.transport.replies import Replies

IN_FLIGHT = 8
_GIVE_UP_AFTER = 45.0
Progress = Callable[[int, int], None]


class ChunkSource(Protocol):
    def ask(self, segment: str, offset: int) -> None: ...

    def take(self) -> bytes:
        """The oldest chunk asked for."""

    def close(self) -> None: ...


class RelayedChunkSource:
    def __init__(self, replies: Replies, store: str) -> None:
        self._replies, self._store = replies, store
        self._waits: deque[Callable[[float | None], bytes]] = deque()

    def ask(self, segment: str, offset: int) -> None:
        self._waits.append(self._replies.request(lambda id: m.Read(id, self._store, segment, offset)))

    def take(self) -> bytes:
        return self._waits.popleft()(12)

    def close(self) -> None:
        self._waits.clear()


def locate(replies: Replies, segment: str) -> m.Location:
    location = replies.ask(m.Locate(segment))(None)
    if location.lost:
        raise ObjectLostError(location.lost)
    return location


def pull(replies: Replies, segment: str, ways: Callable[[m.Source, int], Iterator[Callable[[], int]]]) -> int:
    """A descriptor of the segment, by the first way that works from the first source that has one.

    When all fail, the head is asked again: it will soon know that a node is lost, and can name it.
    """
    deadline = None
    while True:
        location = locate(replies, segment)
        problem = ""
        for source in location.sources:
            for way in ways(source, location.size):
                try:
                    return way()
                except (OSError, LookupError, ObjectLostError) as error:
                    problem = f"{source.name} has it, but {error}"
        deadline = deadline or time.monotonic() + _GIVE_UP_AFTER
        if time.monotonic() > deadline:
            raise ObjectLostError(f"This value could not be fetched: {problem}.")
        time.sleep(0.3)


def download(chunks: ChunkSource, segment: str, size: int, progress: Progress | None = None) -> int:
    offsets = range(0, size, m.CHUNK)
    with closing(chunks), open(system.memory_file(), "wb") as file:
        for offset in offsets[:IN_FLIGHT]:
            chunks.ask(segment, offset)
        for number, offset in enumerate(offsets):
            chunk = chunks.take()
            if len(chunk) != min(m.CHUNK, size - offset):
                raise LookupError("its copy is missing")
            if number + IN_FLIGHT < len(offsets):
                chunks.ask(segment, offsets[number + IN_FLIGHT])
            file.write(chunk)
            if progress:
                progress(offset + len(chunk), size)
        file.flush()
        system.seal(file.fileno())
        return os.dup(file.fileno())
