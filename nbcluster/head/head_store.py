"""The head's own store, on disk: for values that have no node to be on, and small ones past its budget."""

import os
import shutil
from collections.abc import Iterator

from nbcluster.protocol import messages as m
from nbcluster.scheduler.scheduler import Scheduler
from nbcluster.store.object_store import ObjectStore

_FETCHED_AT_ONCE = 4 * 1024 * 1024


class HeadStore:
    """A restarted head may repeat the last thing that it was doing, so everything here is safe to repeat."""

    def __init__(self, directory: str, scheduler: Scheduler) -> None:
        """The directory is made when it is first needed."""
        self._directory = directory
        self._scheduler = scheduler
        self._opened: ObjectStore | None = None

    @property
    def _object_store(self) -> ObjectStore:
        parent, name = os.path.split(self._directory)
        self._opened = self._opened or ObjectStore(parent, 0, 0, name)
        return self._opened

    def handle(self, message: m.Message) -> Iterator[m.AnyMessage]:
        """Yields what the scheduler must hear."""
        if isinstance(message, m.Forget):
            self._forget(message.id)
        elif isinstance(message, m.Read):
            yield m.Answer(message.id, self._read(message.segment, message.offset))
        elif isinstance(message, m.Write):
            yield m.Answer(message.id, error=self._write_chunk(message.segment, message.offset, message.data))
        elif isinstance(message, m.Put):
            if self._write(message.id, len(message.value.data), 0, message.value.data):
                self._forget(message.id)
                yield message
        elif isinstance(message, m.Ask) and isinstance(message.query, m.Fetch):
            yield m.Answer(message.id, m.encode(list(self._fetch(message.query.ids))))
        elif isinstance(message, m.Ask) and isinstance(message.query, m.OpenFile):
            segment = message.query.segment
            error = self._write_chunk(segment, 0, b"")
            yield m.Answer(message.id, b"" if error else m.encode(self._object_store.path(segment)), error)
        elif isinstance(message, m.Replicate):
            yield self._pull(message.segment, 0)
        elif isinstance(message, m.Answer):
            yield from self._pulled(message)

    @property
    def _exists(self) -> bool:
        return self._opened is not None or os.path.isdir(self._directory)

    def _forget(self, name: str) -> None:
        if self._exists:
            self._object_store.forget(name)

    def _read(self, name: str, offset: int) -> bytes:
        return self._object_store.read(name, offset) if self._exists else b""

    def _write(self, name: str, size: int, offset: int, data: bytes) -> str:
        """Returns what went wrong."""
        try:
            self._object_store.write(name, size, offset, data)
        except OSError as error:
            return f"writing to its disk failed ({error.strerror})"
        return ""

    def _write_chunk(self, segment_id: str, offset: int, data: bytes) -> str:
        size = self._scheduler.segment_size(segment_id)
        return "it was released" if size is None else self._write(segment_id, size, offset, data)

    def _fetch(self, ids: list[str]) -> Iterator[bytes]:
        size = 0
        for object_id in ids:
            yield (data := self._scheduler.data_of(object_id) or self._read(object_id, 0))
            if (size := size + len(data)) >= _FETCHED_AT_ONCE:
                return

    def _pull(self, segment: str, offset: int) -> m.Read | m.Copied:
        """Ask a node for one chunk. The question's id says which, so no state is kept."""
        if sources := self._scheduler.locate(segment).sources:
            return m.Read(f"{m.HEAD}-{offset} {segment}", sources[0].name, segment, offset)
        self._forget(segment)
        return m.Copied(segment, "no store has it")

    def _pulled(self, answer: m.Answer) -> Iterator[m.AnyMessage]:
        start, _, segment = answer.id.partition("-")[2].partition(" ")
        if not start.isdecimal():
            return
        error = answer.error or ("" if answer.data else "its copy is missing")
        error = error or self._write_chunk(segment, int(start), answer.data)
        end = int(start) + len(answer.data)
        if error:
            self._forget(segment)
        is_whole = end >= (self._scheduler.segment_size(segment) or 0)
        yield m.Copied(segment, error) if error or is_whole else self._pull(segment, end)

    def remove(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
