"""Messages delivered once and in order over a connection that may break and come back.

ZeroMQ drops what is in flight when TCP reconnects, and tells no one. So each frame has a number and is
kept until the peer acknowledges it. Both ends ping with their latest number, which shows a gap even when
nothing follows it. There are no sockets here.
"""

import struct
from collections import deque
from collections.abc import Sequence

import msgspec

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_size

FRAME_LIMIT = 64 * 1024 * 1024
"""A peer that sends a larger frame is dropped."""
HELLO_LIMIT = 4096
BATCH = 1024 * 1024
"""Larger batches are split: a frame that takes longer than the heartbeat timeout breaks the connection."""
WINDOW = 16 * 1024 * 1024
"""Bytes that may be unacknowledged. The rest wait here, not inside ZeroMQ."""
SHED_ABOVE = 32 * 1024 * 1024

HELLO, WELCOME, REFUSED, DATA, PING, RESEND, BYE = (bytes([n]) for n in range(1, 8))
_HEADER = struct.Struct("<cQQ")


class ProtocolError(Exception):
    """The peer sent something that no nbcluster sends."""


class Hello(msgspec.Struct):
    """A connection's first frame. It is JSON and only ever gains fields, so any two versions can read it."""

    wire: int
    python: str
    role: str = ""
    process: str = ""
    machine: str = ""
    pid: int = 0
    birth: str | None = None


class Welcome(msgspec.Struct):
    grace: float
    can_restart: bool
    """A head that is started again within the grace goes on with this connection."""


def _stand_in(message: m.Message, size: int) -> m.Message:
    """What to send for a message that is too large. The peer would hang up on it, again at each replay."""
    problem = f"{show_size(size)} is more than the {show_size(FRAME_LIMIT)} that one message can hold"
    if isinstance(message, m.Output):
        return m.Output(message.tag, "stderr", f"[nbcluster: output was dropped: {problem}]\n", message.actor)
    if isinstance(message, m.Answer):
        return m.Answer(message.id, error=f"The answer cannot be sent: {problem}.")
    if isinstance(message, m.Done):
        failure = m.failure("SerializationError", f"Its outcome cannot be sent: {problem}.")
        return msgspec.structs.replace(message, value=failure)
    if isinstance(message, m.Relay):
        return m.Relay(message.process, _stand_in(message.message, size))  # type: ignore[arg-type]
    return m.Stop(f"a {type(message).__name__} message could not be sent: {problem}")


def _payloads(messages: Sequence[m.Message]) -> list[bytes]:
    payload = m.encode(messages)
    if len(payload) <= BATCH or len(messages) == 1:
        fits = len(payload) + _HEADER.size <= FRAME_LIMIT
        return [payload if fits else m.encode([_stand_in(messages[0], len(payload))])]
    step = max(1, len(messages) * BATCH // (2 * len(payload)))
    return [it for start in range(0, len(messages), step) for it in _payloads(messages[start : start + step])]


def decode(payload: memoryview) -> list[m.AnyMessage]:
    try:
        return m.decode_batch(payload)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ProtocolError(f"a malformed message ({error})") from None


class Batcher:
    """Encodes what one peer is sent. While that peer is far behind, it drops printed output, and says so."""

    def __init__(self) -> None:
        self._shed: dict[str, int] = {}

    def payloads(self, messages: Sequence[m.Message], backlog: int) -> list[bytes]:
        if backlog > SHED_ABOVE:
            messages = self._without_prints(messages)
        elif self._shed:
            note = "[nbcluster: the connection was too slow; {:,} characters of output dropped]\n"
            messages = [
                *(m.Output(tag, "stderr", note.format(n)) for tag, n in self._shed.items()),
                *messages,
            ]
            self._shed.clear()
        return _payloads(messages) if messages else []

    def _without_prints(self, messages: Sequence[m.Message]) -> list[m.Message]:
        kept = []
        for message in messages:
            if isinstance(message, m.Output):
                self._shed[message.tag] = self._shed.get(message.tag, 0) + len(message.text)
            else:
                kept.append(message)
        return kept


class Link:
    def __init__(self) -> None:
        self._waiting: deque[bytes] = deque()
        self._unacknowledged: deque[bytes] = deque()
        self._in_flight = 0
        self._sent = 0
        self._received = 0
        self._owed = 0
        self._asked_at: int | None = None
        self._control: list[bytes] = []
        self._batcher = Batcher()
        self.backlog = 0

    def queue(self, messages: Sequence[m.Message]) -> None:
        for payload in self._batcher.payloads(messages, self.backlog):
            self._waiting.append(payload)
            self.backlog += len(payload)

    def frames(self) -> list[bytes]:
        """What to put on the wire now."""
        frames, self._control = self._control, []
        while self._waiting and self._in_flight < WINDOW:
            payload = self._waiting.popleft()
            self._unacknowledged.append(payload)
            self._in_flight += len(payload)
            self._sent += 1
            self._owed = 0
            frames.append(_HEADER.pack(DATA, self._sent, self._received) + payload)
        if self._owed > WINDOW // 8:
            frames.append(self._ping())
        return frames

    def _ping(self, kind: bytes = PING) -> bytes:
        self._owed = 0
        return _HEADER.pack(kind, self._sent, self._received)

    def heartbeat(self) -> None:
        self._asked_at = None
        self.queue([])
        self._control.append(self._ping())

    def receive(self, frame: bytes) -> list[m.AnyMessage]:
        if len(frame) < _HEADER.size or frame[:1] not in (DATA, PING, RESEND):
            raise ProtocolError("a frame of unknown kind")
        kind, number, acknowledged = _HEADER.unpack_from(frame)
        if acknowledged > self._sent:
            raise ProtocolError("an acknowledgement of a frame that was never sent")
        while len(self._unacknowledged) > self._sent - acknowledged:
            size = len(self._unacknowledged.popleft())
            self._in_flight -= size
            self.backlog -= size
        if kind == DATA and number == self._received + 1:
            self._received = number
            self._owed += len(frame)
            return decode(memoryview(frame)[_HEADER.size :])
        if kind == RESEND:
            first = self._sent - len(self._unacknowledged) + 1
            if first > acknowledged + 1:
                raise ProtocolError("a request for frames that it had acknowledged")
            for again, payload in enumerate(self._unacknowledged, first):
                self._control.append(_HEADER.pack(DATA, again, self._received) + payload)
        if number > self._received and self._asked_at != self._received:
            self._asked_at = self._received
            self._control.append(self._ping(RESEND))
        return []
