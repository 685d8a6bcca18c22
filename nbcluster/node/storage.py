"""A node's object store, with its server for local processes and its transfers to and from other nodes."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from nbcluster import system
from nbcluster.errors import ClusterError
from nbcluster.protocol import messages as m
from nbcluster.protocol.keys import Keys
from nbcluster.store import transfer
from nbcluster.store.object_store import ObjectStore
from nbcluster.store.store_server import StoreServer
from nbcluster.transport.chunks import ChunkServer, DirectChunkSource
from nbcluster.transport.replies import Replies


class Storage:
    def __init__(
        self,
        replies: Replies,
        directory: str,
        address: str,
        keys: Keys | None,
        budget: int,
        spill_dir: str,
        post: Callable[[m.Message], None],
    ) -> None:
        """`post` sends to the head, from any thread."""
        self.object_store = ObjectStore(spill_dir or directory, budget, system.raise_descriptor_limit() // 4)
        self._replies = replies
        self.path = os.path.join(directory, "store")
        self.store_server = StoreServer(self.path, self.object_store.admit, self.fetch, self._way_to_head)
        self._chunk_server = ChunkServer(address, keys, self.object_store.read)
        self.address = self._chunk_server.address
        self.head_address = ""
        self._keys, self._post = keys, post
        self._pulls: dict[str, threading.Lock] = {}
        self._unreachable_until: dict[str, float] = {}

    def _way_to_head(self) -> tuple[str, Keys | None]:
        return self.head_address, self._keys

    def fetch(self, segment: str) -> int:
        """A descriptor of a segment, which is pulled here first if need be. Only one reader pulls."""
        if (fd := self.object_store.open(segment)) is not None:
            return fd
        with self._pulls.setdefault(segment, threading.Lock()):
            try:
                if (fd := self.object_store.open(segment)) is not None:
                    return fd
                fd = transfer.pull(
                    self._replies, segment, lambda source, size: self._download_routes(segment, source, size)
                )
                try:
                    self.object_store.admit(segment, os.dup(fd))
                    self._post(m.Copied(segment))
                except OSError as error:
                    self._post(m.Copied(segment, str(error)))  # The store is full, but `fd` is still good.
                return fd
            finally:
                self._pulls.pop(segment, None)

    def _download_routes(self, segment: str, source: m.Source, size: int) -> Iterator[Callable[[], int]]:
        """Straight from the other node, then through the head. It is resumed only if a route has failed."""
        address = source.address
        direct = self._keys if address.startswith("tcp://") else source.machine == system.machine_id()
        if direct and time.monotonic() > self._unreachable_until.get(address, 0):
            yield lambda: transfer.download(DirectChunkSource(address, self._keys), segment, size)
            self._unreachable_until[address] = time.monotonic() + 60
        yield lambda: transfer.download(
            transfer.RelayedChunkSource(self._replies, source.name), segment, size
        )

    def replicate(self, message: m.Replicate) -> None:
        def copy() -> None:
            try:
                if (fd := self.object_store.open(message.segment)) is not None:
                    self._post(m.Copied(message.segment))
                os.close(self.fetch(message.segment) if fd is None else fd)
            except (OSError, ClusterError) as error:
                self._post(m.Copied(message.segment, str(error)))

        threading.Thread(target=copy, name="nbcluster-replicate", daemon=True).start()

    def close(self) -> None:
        self.store_server.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
        self._chunk_server.close()
        self.object_store.close()
