"""The head's own store, on disk: for values that have no node to be on."""

import tempfile

from nbcluster.protocol import messages as m
from nbcluster.scheduler.scheduler import Scheduler
from nbcluster.store.object_store import ObjectStore


class HeadStore:
    def __init__(self, spill_dir: str, scheduler: Scheduler) -> None:
        self._spill_dir = spill_dir
        self._scheduler = scheduler
        self._opened: ObjectStore | None = None

    @property
    def _object_store(self) -> ObjectStore:
        self._opened = self._opened or ObjectStore(self._spill_dir or tempfile.gettempdir(), 0, 0)
        return self._opened

    def handle(self, message: m.Message) -> None:
        if isinstance(message, m.Forget):
            self._object_store.forget(message.id)
        elif isinstance(message, m.Read):
            self._answer(m.Answer(message.id, self._object_store.read(message.segment, message.offset)))
        elif isinstance(message, m.Write):
            self._answer(
                m.Answer(message.id, error=self._write(message.segment, message.offset, message.data))
            )
        elif isinstance(message, m.Replicate):
            self._pull(message.segment, 0)
        elif isinstance(message, m.Answer):
            self._pulled(message)

    def _answer(self, answer: m.Answer) -> None:
        self._scheduler.handle_from_head(answer)

    def _write(self, segment_id: str, offset: int, data: bytes) -> str:
        size = self._scheduler.segment_size(segment_id)
        if size is None:
            return "it was released"
        try:
            self._object_store.write(segment_id, size, offset, data)
        except OSError as error:
            return f"writing to its disk failed ({error.strerror})"
        return ""

    def _pull(self, segment: str, offset: int) -> None:
        """Ask a draining node for one chunk. The question's id says which, so no state is kept."""
        if sources := self._scheduler.locate(segment).sources:
            read = m.Read(f"{m.HEAD}-{offset} {segment}", sources[0].name, segment, offset)
            self._scheduler.handle_from_head(read)
        else:
            self._object_store.forget(segment)

    def _pulled(self, answer: m.Answer) -> None:
        start, _, segment = answer.id.partition("-")[2].partition(" ")
        if not start.isdecimal():
            return
        error = answer.error or ("" if answer.data else "its copy is missing")
        error = error or self._write(segment, int(start), answer.data)
        end = int(start) + len(answer.data)
        size = self._scheduler.segment_size(segment)
        if error or size is None:
            self._object_store.forget(segment)
        elif end < size:
            self._pull(segment, end)
            return
        self._scheduler.handle_from_head(m.Copied(segment, error))

    def close(self) -> None:
        if self._opened:
            self._opened.close()
