"""Where segments are kept: in memory files up to a budget, and the least recently used on disk."""

import contextlib
import errno
import os
import shutil
import threading

from nbcluster.protocol.amounts import show_size
from nbcluster.protocol.messages import CHUNK


def new_folder_name() -> str:
    return f"nbcluster-spill-{os.urandom(8).hex()}"


class ObjectStore:
    """Safe to use from several threads. Segments are never changed, so readers need no lock."""

    def __init__(self, spill_dir: str, budget: int, most_open: int, name: str = "") -> None:
        """With a `name` for its folder, it takes over what an earlier store has left there."""
        self.budget = budget
        self.stored = 0
        self.directory = os.path.join(spill_dir, name or new_folder_name())
        os.makedirs(self.directory, 0o700, exist_ok=True)
        self._most_open = most_open
        self._in_memory: dict[str, tuple[int, int]] = {}
        with os.scandir(self.directory) as files:
            self._on_disk = {bytes.fromhex(file.name).decode(): file.stat().st_size for file in files}
        self.spilled = sum(self._on_disk.values())
        self._lock = threading.Lock()
        self._spilling = threading.Lock()

    def path(self, segment: str) -> str:
        return os.path.join(self.directory, segment.encode().hex())

    def admit(self, segment: str, fd: int) -> None:
        """Take over a descriptor. Raises OSError, and keeps all else, if there is no room."""
        size = os.fstat(fd).st_size
        with self._lock:
            if segment in self._in_memory or segment in self._on_disk:
                os.close(fd)
                return
            if size > self.budget:  # It goes first, so that it pushes nothing else out.
                self._in_memory = {segment: (fd, size), **self._in_memory}
            else:
                self._in_memory[segment] = fd, size
            self.stored += size
        try:
            self.shrink(self.budget)
        except OSError as error:
            self.forget(segment)
            raise OSError(
                error.errno or errno.ENOSPC,
                f"its {show_size(self.budget)} of memory is full, and writing to {self.directory} failed "
                f"({error.strerror}). Drop Refs that you no longer need, or set store_memory= or spill_dir=",
            ) from None

    def shrink(self, budget: int) -> None:
        def is_full() -> bool:
            return self.stored > budget or len(self._in_memory) > self._most_open

        while is_full():
            with self._spilling:
                with self._lock:  # Another thread may have made room meanwhile.
                    oldest = next(iter(self._in_memory), None) if is_full() else None
                if oldest is None:
                    return
                self._spill(oldest)

    def _spill(self, segment: str) -> None:
        with self._lock:
            if segment not in self._in_memory:
                return
            fd, size = self._in_memory[segment]
            source = os.dup(fd)
        path = self.path(segment)
        kept = False
        try:
            with open(path, "wb") as file:
                for offset in range(0, size, CHUNK):
                    file.write(os.pread(source, CHUNK, offset))
            with self._lock:
                if kept := self._drop_from_memory(segment):
                    self._on_disk[segment] = size
                    self.spilled += size
        finally:
            os.close(source)
            if not kept:
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def _drop_from_memory(self, segment: str) -> bool:
        if segment not in self._in_memory:
            return False
        fd, size = self._in_memory.pop(segment)
        self.stored -= size
        os.close(fd)
        return True

    def write(self, segment: str, size: int, offset: int, data: bytes) -> None:
        """Put one chunk of a segment straight on disk."""
        if not 0 <= offset <= size - len(data):
            raise OSError(errno.EINVAL, "the chunk lies outside its segment")
        with self._lock:
            if segment not in self._on_disk:
                self._on_disk[segment] = size
                self.spilled += size
        with open(os.open(self.path(segment), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)

    def open(self, segment: str) -> int | None:
        """A descriptor that the caller must close."""
        with self._lock:
            if entry := self._in_memory.pop(segment, None):
                self._in_memory[segment] = entry
                return os.dup(entry[0])
            with contextlib.suppress(FileNotFoundError):
                return os.open(self.path(segment), os.O_RDONLY) if segment in self._on_disk else None
        return None

    def read(self, segment: str, offset: int) -> bytes:
        """One chunk; nothing if the segment is not here."""
        fd = self.open(segment)
        if fd is None:
            return b""
        try:
            return os.pread(fd, CHUNK, offset) if 0 <= offset < 2**62 else b""
        finally:
            os.close(fd)

    def forget(self, segment: str) -> None:
        with self._lock:
            if not self._drop_from_memory(segment) and segment in self._on_disk:
                self.spilled -= self._on_disk.pop(segment)
                with contextlib.suppress(OSError):
                    os.unlink(self.path(segment))

    def close(self) -> None:
        for segment in list(self._in_memory):
            self.forget(segment)
        shutil.rmtree(self.directory, ignore_errors=True)
