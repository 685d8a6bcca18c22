"""A client's or node's connection to an embedded head."""

import select
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import msgspec

from nbcluster.errors import AuthenticationError, ClusterLostError
from nbcluster.protocol import messages as m
from nbcluster.transport import link, local
from nbcluster.transport.link import Hello, ProtocolError
from nbcluster.transport.local import FrameSocket, LocalLink
from nbcluster.transport.loop import Loop

_PING_IS_LATE = 1.2


class HeadEnded(ClusterLostError):
    """It has said no goodbye."""


class LocalUplink:
    """It has the methods of an `Uplink`. Such a head is never restarted, and no network lies between."""

    grace = 0.0
    awaits_restart = given_up = False

    def __init__(self, address: str, hello: Hello) -> None:
        self.address, self._hello = address, hello
        self.silent = 0
        """Heartbeats since the head was last heard."""
        self.beat_at = time.monotonic() + 1
        """When to call `heartbeat`. It follows the head's ping, so that an idle process wakes only once."""
        self.socket = FrameSocket(socket.socket(socket.AF_UNIX))
        self._link = LocalLink(self.socket)
        self._frames: deque[bytes] = deque()

    def connect(self, timeout: float, check: Callable[[], None] = lambda: None) -> None:
        """Greet the head, which may be starting. `check` is called meanwhile, and raises to give up early."""
        deadline, stream = time.monotonic() + timeout, self.socket.stream

        def wait(seconds: float, *for_reading: socket.socket) -> None:
            check()
            if time.monotonic() >= deadline:
                raise ClusterLostError(f"No head answers at {self.address}.")
            poll = select.poll()
            for each in for_reading:
                poll.register(each, select.POLLIN)
            poll.poll(1000 * seconds)

        try:
            while stream.connect_ex(self.address.removeprefix(local.SCHEME)):
                wait(0.005)
            self.socket.send(link.HELLO + msgspec.json.encode(self._hello))
            while not self._frames:
                wait(0.05, stream)
                self._read()
            if (frame := self._frames.popleft())[:1] != link.WELCOME:
                reason = frame[1:].decode(errors="replace")
                raise AuthenticationError(f"The head at {self.address} refused this process: {reason}.")
        except BaseException:
            self.socket.close()
            raise

    def attach(self, loop: Loop) -> int:
        """Returns the descriptor for the loop to watch."""
        self.socket.loop = loop
        return self.socket.stream.fileno()

    def readable(self) -> bool:
        return bool(self._frames)

    @property
    def backlog(self) -> int:
        return len(self.socket.unsent)

    def _read(self) -> None:
        try:
            self._frames += self.socket.receive()
        except EOFError:
            raise HeadEnded("its head process has ended") from None

    def receive(self, most: int) -> Iterator[list[m.AnyMessage]]:
        """Unless `most` is 0, the messages of each frame that one read brings."""
        if most and not self._frames:
            self._read()
        while self._frames:
            frame, self.silent = self._frames.popleft(), 0
            if frame == link.PING:
                self.beat_at = 0.0
            if frame[:1] == link.BYE:
                raise ClusterLostError(frame[1:].decode(errors="replace"))
            try:
                yield self._link.receive(frame)
            except ProtocolError as error:
                raise ClusterLostError(f"the head sent {error}") from None

    def send(self, messages: Sequence[m.Message]) -> None:
        self._link.queue(messages)

    def heartbeat(self) -> None:
        """The head needs no ping: a node sends its usage, and a dead peer hangs up."""
        self.beat_at = time.monotonic() + (1 if self.silent else _PING_IS_LATE)
        self.silent += 1
        self._link.queue([])

    def network_is_down(self) -> bool:
        return False

    def own_host(self) -> str:
        return "127.0.0.1"

    def close(self, reason: str = "") -> None:
        if self.socket.stream.fileno() >= 0:
            self.socket.send(link.BYE + reason.encode())
            self.socket.close(lingers=self.silent <= 2)
