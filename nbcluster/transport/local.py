"""An embedded head's connections, which are plain Unix sockets in a private folder.

They need no keys and lose nothing. ZeroMQ would pass each frame through a thread of its own at both ends,
and waking those takes longer than all else that a short task does.
"""

import contextlib
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from functools import partial

from nbcluster.protocol import messages as m
from nbcluster.transport import link
from nbcluster.transport.loop import Loop

SCHEME = "ipc://"
LENGTH = struct.Struct("<I")
"""It goes before each frame."""
NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))
"""A script may have restored that signal, which would end it in silence when its head dies."""
_READ_SIZE = 256 * 1024
_LINGER = 0.5


class FrameSocket:
    """Whole frames over a stream socket. It never blocks: what the peer has no room for waits here."""

    def __init__(self, stream: socket.socket) -> None:
        stream.setblocking(False)
        self.stream = stream
        self.loop: Loop | None = None
        """It sends what has waited."""
        self.unsent = bytearray()
        self.unread = bytearray()
        """The start of a frame whose end has yet to come."""
        self._for_writing = stream.dup()  # So that its reader can watch the other as it likes.
        self._scratch = memoryview(bytearray(_READ_SIZE))

    def send(self, frame: bytes) -> None:
        data = LENGTH.pack(len(frame)) + frame
        if self.unsent:
            self.unsent += data
        elif (count := self._write(data)) < len(data):
            self.unsent += memoryview(data)[count:]
            if self.loop:
                self.loop.when_writable(self._for_writing.fileno(), self._send_more)

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self.stream.send(data, NO_SIGPIPE)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # The peer has gone, which reading will show.

    def _send_more(self) -> None:
        del self.unsent[: self._write(self.unsent)]
        if self.loop and not self.unsent:
            self.loop.ignore(self._for_writing.fileno())

    def receive(self) -> list[bytes]:
        """The frames that one read completes. Raises EOFError once the peer has gone."""
        try:
            count = self.stream.recv_into(self._scratch)
        except BlockingIOError:
            return []
        except OSError:
            count = 0
        if not count:
            raise EOFError
        unread, frames, start = self.unread, [], 0
        unread += self._scratch[:count]
        while (body := start + LENGTH.size) <= len(unread):
            if (size := LENGTH.unpack_from(unread, start)[0]) > link.FRAME_LIMIT:
                raise EOFError
            if body + size > len(unread):
                break
            start = body + size
            frames.append(bytes(unread[body:start]))
        del unread[:start]
        return frames

    def close(self, lingers: bool = False) -> None:
        if self.loop:
            self.loop.ignore(self._for_writing.fileno())
            self.loop.ignore(self.stream.fileno())
        with contextlib.suppress(OSError):
            if lingers and self.unsent:
                self.stream.settimeout(_LINGER)
                self.stream.sendall(self.unsent, NO_SIGPIPE)
        self.stream.close()
        self._for_writing.close()


class LocalLink:
    """Like a `Link`, with nothing to number or to send again."""

    def __init__(self, frame_socket: FrameSocket) -> None:
        self._socket = frame_socket
        self._batcher = link.Batcher()

    def queue(self, messages: Sequence[m.Message]) -> None:
        for payload in self._batcher.payloads(messages, len(self._socket.unsent)):
            self._socket.send(link.DATA + payload)

    def frames(self) -> list[bytes]:
        return []

    def heartbeat(self) -> None:
        self.queue([])
        if not self._socket.unsent:
            self._socket.send(link.PING)

    def receive(self, frame: bytes) -> list[m.AnyMessage]:
        if frame[:1] == link.DATA:
            return link.decode(memoryview(frame)[1:])
        if frame != link.PING:
            raise link.ProtocolError("a frame of unknown kind")
        return []


class LocalListener:
    """The head's end. Each connection has a token, as a ZeroMQ router's has."""

    def __init__(self, address: str, loop: Loop) -> None:
        self.sockets: dict[bytes, FrameSocket] = {}
        self.arrived: deque[tuple[bytes, bytes]] = deque()
        """Frames, each after its connection's token."""
        self._loop = loop
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address.removeprefix(SCHEME))
        self._listener.listen(1024)
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            frame_socket = FrameSocket(self._listener.accept()[0])
        except OSError:
            return  # Out of descriptors for now.
        frame_socket.loop, token = self._loop, os.urandom(16)
        self.sockets[token] = frame_socket
        self._loop.watch(frame_socket.stream.fileno(), partial(self._read, token, frame_socket))

    def _read(self, token: bytes, frame_socket: FrameSocket) -> None:
        try:
            for frame in frame_socket.receive():
                self.arrived.append((token, frame))
        except EOFError:
            self.sockets.pop(token).close()
            self.arrived.append((token, link.BYE + b"its process ended"))

    def send(self, token: bytes, frame: bytes) -> bool:
        """False if the peer is not connected."""
        if frame_socket := self.sockets.get(token):
            frame_socket.send(frame)
        return frame_socket is not None

    def close(self) -> None:
        self._listener.close()
        for frame_socket in self.sockets.values():
            frame_socket.close(lingers=True)
