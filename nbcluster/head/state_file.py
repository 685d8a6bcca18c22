"""The file from which a standing head is restarted: a snapshot, and every step that was taken since.

Format 1 is a run of records, each with its length and CRC-32 in front. The first is a `Header` in JSON, the
second is the snapshot, and the rest are steps. A step is written before it is taken, so one that is cut
short has had no effect. Nothing is synced to disk: the file has to outlast a process, not the machine.
"""

import contextlib
import logging
import os
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from nbcluster.head import snapshot
from nbcluster.head.core import HeadState, Step

log = logging.getLogger("nbcluster")
VERSION = 1
_PREFIX = struct.Struct("<QI")
_LONGEST_STEPS = 64 * 1024 * 1024
_LONGEST_REPLAY = 5.0
"""Seconds of the head's CPU time. Both bounds grow with the snapshot, to keep its share of the cost small."""
_RETRY_AFTER = 30.0
_encode = msgspec.msgpack.Encoder().encode
decode_step = msgspec.msgpack.Decoder(Step).decode


class Header(msgspec.Struct, kw_only=True):
    version: int = VERSION
    store: str = ""
    """The folder of the head's own store."""
    cluster: str = ""
    """A digest of its keys."""
    code: str = ""
    """A digest of the code that took the steps. Other code might take them differently."""
    boot: str = ""


def _record(payload: bytes) -> bytes:
    return _PREFIX.pack(len(payload), zlib.crc32(payload)) + payload


def records(file: BinaryIO) -> Iterator[bytes]:
    """Raises ValueError at a damaged record, unless it is the last."""
    size = os.fstat(file.fileno()).st_size
    while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
        length, checksum = _PREFIX.unpack(prefix)
        if not 0 < length <= size - file.tell():
            return
        if zlib.crc32(payload := file.read(length)) == checksum:
            yield payload
        elif file.tell() < size:
            raise ValueError("a record in it is damaged")


class StateFile:
    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header
        self._file: BinaryIO | None = None
        self._room = 0
        self._cpu_limit = self._retry_at = 0.0

    @property
    def is_whole(self) -> bool:
        return self._file is not None

    def append(self, step: Step) -> None:
        if self._file:
            record = _record(_encode(step))
            self._room -= len(record)
            try:
                self._file.write(record)
                self._file.flush()
            except OSError as error:
                self._give_up(error)

    def shorten(self, state: HeadState) -> None:
        """Call it between steps. It begins the file anew when the steps have grown too many."""
        if self._file:
            is_due = self._room < 0 or time.process_time() > self._cpu_limit
        else:
            is_due = time.monotonic() > self._retry_at
        if is_due:
            self.save(state)

    def save(self, state: HeadState) -> None:
        began, data = time.process_time(), snapshot.dumps(state)
        self.close()
        draft = self._path.with_suffix(".new")
        try:
            self._file = open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
            self._file.writelines(map(_record, (msgspec.json.encode(self._header), data)))
            self._file.flush()
            draft.replace(self._path)
        except OSError as error:
            self._give_up(error)
        now = time.process_time()
        self._room = max(_LONGEST_STEPS, 4 * len(data))
        self._cpu_limit = now + max(_LONGEST_REPLAY, 20 * (now - began))

    def _give_up(self, error: OSError) -> None:
        """A file that lacks a step must never be replayed."""
        log.warning("cannot write %s, so a restart would lose the cluster: %s", self._path, error.strerror)
        self._retry_at = time.monotonic() + _RETRY_AFTER
        self.remove()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def remove(self) -> None:
        self.close()
        for path in (self._path, self._path.with_suffix(".new")):
            with contextlib.suppress(OSError):
                path.unlink()
