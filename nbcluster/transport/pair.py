"""The three ways between a node and its worker.

- Assignments go one to a datagram. The node keeps the worker's end open, so it can read unstarted ones back
  out even while the worker holds the GIL.
- All other messages go both ways on a stream.
- Output goes down the worker's own standard output, in frames between the raw bytes that C code and
  subprocesses write there. So it keeps its order, and survives a crash.
"""

import os
import select
import socket
import struct
from collections.abc import Sequence

import msgspec

from nbcluster import system
from nbcluster.protocol import messages as m

DATAGRAM_LIMIT = 32 * 1024
READ_SIZE = 120 * 1024
"""From 128 kB on, `malloc` would map and unmap memory for each read."""
_STREAM_MARK = b"\xfe\xc1nb"
"""It starts each frame on the stream, so that stray bytes are never taken for a length and waited for."""
_STREAM_HEADER = struct.Struct(f"<{len(_STREAM_MARK)}sI")
_decode_assignment = msgspec.msgpack.Decoder(m.Assignment).decode
_FD_SPACE = socket.CMSG_SPACE(4)


def send_assignment(sock: socket.socket, assignment: bytes) -> None:
    """Raises BlockingIOError when the socket is full. A large assignment goes as a file."""
    if len(assignment) <= DATAGRAM_LIMIT:
        sock.send(assignment)
        return
    with open(system.memory_file(), "wb") as file:
        file.write(assignment)
        file.flush()
        socket.send_fds(sock, [b"\0"], [file.fileno()])


def receive_assignment(sock: socket.socket, flags: int = 0) -> m.Assignment | None:
    """None when the other end has closed."""
    data, rights, _, _ = sock.recvmsg(DATAGRAM_LIMIT, _FD_SPACE, flags)
    if rights:
        with open(struct.unpack("i", rights[0][2])[0], "rb") as file:
            file.seek(0)
            data = file.read()
    return _decode_assignment(data) if data else None


def stream_frame(messages: Sequence[m.Message]) -> bytes:
    payload = m.encode(messages)
    return _STREAM_HEADER.pack(_STREAM_MARK, len(payload)) + payload


class GarbledStream(ConnectionError):
    """Nothing more can be read from it. `earlier` has the whole messages that came before the fault."""

    def __init__(self, found: str, earlier: list[m.AnyMessage]) -> None:
        super().__init__(found)
        self.earlier = earlier


class StreamReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[m.AnyMessage]:
        buffer = self._buffer
        buffer += data
        messages: list[m.AnyMessage] = []
        start, size = 0, len(buffer)
        while start < size:
            if not buffer.startswith(_STREAM_MARK[: size - start], start):
                raise GarbledStream(repr(bytes(buffer[start : start + 40])), messages)
            body = start + _STREAM_HEADER.size
            if body > size:
                break
            end = body + _STREAM_HEADER.unpack_from(buffer, start)[1]
            if end > size:
                break
            try:
                messages += m.decode_batch(buffer[body:end])
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                raise GarbledStream(str(error), messages) from None
            start = end
        del buffer[:start]
        return messages


_MARK = b"\xfe\x00nbc\x01\xff"
_FRAME = struct.Struct(f"<{len(_MARK)}scH")
_ATOMIC = select.PIPE_BUF - _FRAME.size
RAW, TAG, STDOUT, STDERR, PART, DISPLAY = b"r", b"t", b"o", b"e", b"p", b"d"
"""A DISPLAY frame begins a Jupyter message, and PARTs go on with it. An interrupt may cut one short."""
END_OF_DISPLAY = b"\n"


def write_output(fd: int, kind: bytes, data: bytes) -> None:
    """Write frames that are each small enough not to be interleaved with another process's bytes."""
    start = 0
    while len(data) - start > _ATOMIC:
        os.write(fd, _FRAME.pack(_MARK, kind, _ATOMIC) + data[start : start + _ATOMIC])
        kind = PART if kind == DISPLAY else kind
        start += _ATOMIC
    os.write(fd, _FRAME.pack(_MARK, kind, len(data) - start) + data[start:])


def split_output(data: bytes) -> tuple[list[tuple[bytes, bytes]], bytes]:
    """The frames and raw runs in what was read from the pipe, and an unfinished frame at its end."""
    parts = []
    start = 0
    while (mark := data.find(_MARK, start)) >= 0:
        if mark > start:
            parts.append((RAW, data[start:mark]))
        body = mark + _FRAME.size
        if body > len(data):
            return parts, data[mark:]
        _, kind, length = _FRAME.unpack_from(data, mark)
        start = body + length
        if start > len(data):
            return parts, data[mark:]
        parts.append((kind, data[body:start]))
    if start < len(data):
        parts.append((RAW, data[start:]))
    return parts, b""
