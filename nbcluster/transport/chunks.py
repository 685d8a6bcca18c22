"""Moving large values directly between two nodes: one serves chunks, the other asks for them."""

import struct
import threading
from collections.abc import Callable

import zmq

from nbcluster.protocol.keys import Keys
from nbcluster.transport import sockets

_OFFSET = struct.Struct("<Q")


class ChunkServer:
    """Answers on its own thread. `read` gives a chunk, or nothing if the segment is not here."""

    def __init__(self, address: str, keys: Keys | None, read: Callable[[str, int], bytes]) -> None:
        self._context: zmq.Context[sockets.Socket] = zmq.Context()
        self._socket = sockets.listener(self._context, address, keys)
        self._read = read
        self.address = sockets.bind(self._socket, address)
        threading.Thread(target=self._serve, name="nbcluster-chunks", daemon=True).start()

    def _serve(self) -> None:
        try:
            while True:
                peer, *request = self._socket.recv_multipart()
                if len(request) == 1 and _OFFSET.size < len(request[0]) < 200:
                    (offset,) = _OFFSET.unpack_from(request[0])
                    segment = request[0][_OFFSET.size :].decode(errors="replace")
                    sockets.send(self._socket, self._read(segment, offset), peer)
        except zmq.ContextTerminated:
            self._socket.close()

    def close(self) -> None:
        self._context.term()


class DirectChunkSource:
    def __init__(self, address: str, keys: Keys | None) -> None:
        self._context: zmq.Context[sockets.Socket] = zmq.Context()
        self._socket = sockets.dealer(self._context, address, keys)
        self._socket.reconnect_ivl = -1  # After a reconnection, answers would no longer match requests.
        self._socket.connect(address)
        self._patience = 3_000

    def ask(self, segment: str, offset: int) -> None:
        sockets.send(self._socket, _OFFSET.pack(offset) + segment.encode())

    def take(self) -> bytes:
        if not self._socket.poll(self._patience):
            raise TimeoutError("it did not answer")
        self._patience = 10_000
        return self._socket.recv()

    def close(self) -> None:
        self._socket.close()
        self._context.term()
