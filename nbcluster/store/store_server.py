"""How processes on a node's machine hand segments to its store and get them back: as descriptors."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

import msgspec

from nbcluster.errors import ClusterError, ObjectLostError
from nbcluster.protocol import messages as m
from nbcluster.protocol.keys import Keys

_PUT, _GET, _FIND_HEAD, _OK, _FAILED = b"P", b"G", b"H", b"+", b"-"
WayToHead = tuple[str, Keys | None]


class StoreServer:
    """Each connection has a thread, as it may wait for a disk or for another node."""

    def __init__(
        self,
        path: str,
        admit: Callable[[str, int], None],
        fetch: Callable[[str], int],
        way_to_head: Callable[[], WayToHead],
    ) -> None:
        self._admit, self._fetch, self._way_to_head = admit, fetch, way_to_head
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(path)
        self._socket.listen(1024)

    def fileno(self) -> int:
        return self._socket.fileno()

    def accept(self) -> None:
        try:
            peer, _ = self._socket.accept()
        except OSError:
            return  # Out of descriptors for now. The peer stays in the queue.
        threading.Thread(target=self._serve, args=(peer,), name="nbcluster-store", daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        with peer, contextlib.suppress(OSError):
            request, fds, _, _ = socket.recv_fds(peer, 256, 1)
            segment = request[1:].decode(errors="replace")
            try:
                if request[:1] == _PUT and fds:
                    self._admit(segment, fds[0])
                    peer.sendall(_OK)
                elif request[:1] == _GET:
                    fd = self._fetch(segment)
                    try:
                        socket.send_fds(peer, [_OK], [fd])
                    finally:
                        os.close(fd)
                elif request == _FIND_HEAD:
                    peer.sendall(m.encode(self._way_to_head()))
            except (OSError, ClusterError) as error:
                peer.sendall(_FAILED + str(getattr(error, "strerror", None) or error).encode()[:4000])

    def close(self) -> None:
        self._socket.close()


def _request(path: str, request: bytes, fds: list[int], timeout: float | None) -> tuple[bytes, list[int]]:
    """Raises OSError if the store cannot be reached."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.settimeout(timeout)
        socket.send_fds(connection, [request], fds) if fds else connection.sendall(request)
        reply, received, _, _ = socket.recv_fds(connection, 4096, 1)
    if not reply:
        raise ConnectionResetError("the store hung up")
    return reply, received


def put(path: str, store: str, segment: str, fd: int, timeout: float | None = None) -> None:
    reply, _ = _request(path, _PUT + segment.encode(), [fd], timeout)
    if reply != _OK:
        raise ClusterError(f"Node {store} cannot store this value: {reply[1:].decode(errors='replace')}.")


def get(path: str, segment: str, timeout: float | None = None) -> int:
    reply, fds = _request(path, _GET + segment.encode(), [], timeout)
    if not fds:
        raise ObjectLostError(reply[1:].decode(errors="replace") or "This process has too many open files.")
    return fds[0]


def find_head(path: str) -> WayToHead:
    """For a worker's forked child, which cannot share the worker's channel to the node."""
    return msgspec.msgpack.decode(_request(path, _FIND_HEAD, [], None)[0], type=WayToHead)
