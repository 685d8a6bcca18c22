"""The head's end of every connection: who is admitted, and when a peer counts as gone."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import zmq

from nbcluster import system
from nbcluster.protocol import messages as m
from nbcluster.transport import link, sockets
from nbcluster.transport.keys import Keys
from nbcluster.transport.link import Hello, Link, ProtocolError

NODE_SILENCE = 10
"""Heartbeats that a node may miss. They are counted, not timed, so a machine that sleeps loses nothing."""

log = logging.getLogger("nbcluster")


@dataclass
class Peer:
    hello: Hello
    socket: sockets.Socket
    token: bytes
    link: Link = field(default_factory=Link)
    silent: int = 0
    unreachable: int = 0


@dataclass
class Arrived:
    hello: Hello


@dataclass
class Left:
    reason: str
    may_return: bool = False


class Hub:
    def __init__(self, grace: float) -> None:
        self._context: zmq.Context[sockets.Socket] = zmq.Context()
        self._grace = grace
        self._sockets: dict[bool, sockets.Socket] = {}
        self._by_token: dict[bytes, Peer] = {}
        self._peers: dict[str, Peer] = {}

    def listen(self, address: str, keys: Keys | None) -> tuple[int, str]:
        """Returns the descriptor to poll, and the address with its port filled in."""
        secure = keys is not None
        if secure not in self._sockets:
            self._sockets[secure] = sockets.listener(self._context, address, keys)
        return self._sockets[secure].fileno(), sockets.bind(self._sockets[secure], address)

    def readable(self) -> bool:
        return any(map(sockets.readable, self._sockets.values()))

    def receive(self, most: int) -> Iterator[tuple[str, Arrived | Left | list[m.AnyMessage]]]:
        """What has come in, by process: at most that many frames a socket, so a flood delays nothing else."""
        for socket in list(self._sockets.values()):
            for _ in range(most):
                if (token := sockets.receive(socket)) is None:
                    break
                part = socket.recv(copy=False)
                frame = part.bytes
                while part.more:
                    part, frame = socket.recv(copy=False), b""
                if event := self._take(socket, token, frame):
                    yield event

    def _take(
        self, socket: sockets.Socket, token: bytes, frame: bytes
    ) -> tuple[str, Arrived | Left | list[m.AnyMessage]] | None:
        peer = self._by_token.get(token)
        kind = frame[:1]
        if kind == link.HELLO:
            return self._greet(socket, token, frame)
        if peer is None or peer.socket is not socket:
            if kind != link.BYE:
                reason = b"the head has restarted, or has given this connection up"
                sockets.send(socket, link.BYE + reason, token)
            return None
        process = peer.hello.process
        if kind == link.BYE:
            self._forget(peer)
            return process, Left(frame[1:300].decode(errors="replace") or "it disconnected")
        peer.silent = peer.unreachable = 0
        try:
            messages = peer.link.receive(frame)
        except ProtocolError as error:
            return process, self.drop(process, f"it sent {error}")
        self._flush(peer)
        return process, messages

    def _greet(self, socket: sockets.Socket, token: bytes, frame: bytes) -> tuple[str, Arrived] | None:
        refusal = ""
        try:
            hello = msgspec.json.decode(frame[1 : link.HELLO_LIMIT], type=Hello)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            hello, refusal = Hello(0, ""), "its greeting was malformed"
        if refusal or token in self._by_token:
            pass
        elif hello.wire != m.WIRE_VERSION:
            refusal = (
                f"the head speaks wire version {m.WIRE_VERSION} and this process speaks {hello.wire}. "
                "Install the same release of nbcluster on both"
            )
        elif hello.python != sockets.PYTHON:
            refusal = (
                f"the cluster runs Python {sockets.PYTHON} and this process runs {hello.python}. Functions "
                f"cannot travel between minor versions, so use Python {sockets.PYTHON} here"
            )
        elif not hello.process.isalnum() or hello.process == m.HEAD or hello.process in self._peers:
            refusal = "its process id is taken or malformed"
        if refusal:
            log.warning("refused a peer: %s", refusal)
            sockets.send(socket, link.REFUSED + refusal.encode(), token)
            return None
        sockets.send(socket, link.WELCOME + str(self._grace).encode(), token)
        if token in self._by_token:
            return None
        self._by_token[token] = self._peers[hello.process] = Peer(hello, socket, token)
        return hello.process, Arrived(hello)

    def send(self, process: str, messages: Sequence[m.Message]) -> None:
        if peer := self._peers.get(process):
            peer.link.queue(messages)
            self._flush(peer)

    def _flush(self, peer: Peer) -> bool:
        reached = True
        for frame in peer.link.frames():
            reached = sockets.send(peer.socket, frame, peer.token)
        return reached

    def heartbeat(self) -> Iterator[tuple[str, Left]]:
        """Call once a second.

        A client may hold the GIL for minutes, so its silence means nothing: it is gone when its process
        has ended, or when libzmq, which needs no GIL, has had no connection to it for the grace.
        """
        for process, peer in list(self._peers.items()):
            hello = peer.hello
            peer.link.heartbeat()
            peer.silent += 1
            peer.unreachable = 0 if self._flush(peer) else peer.unreachable + 1
            here = hello.machine == system.machine_id()
            if here and peer.silent > 1 and system.birth(hello.pid) != hello.birth:
                yield process, self.drop(process, "its process ended")
            elif hello.role == "node" and peer.silent > NODE_SILENCE:
                yield process, self.drop(process, f"it was silent for {NODE_SILENCE} s", may_return=True)
            elif peer.unreachable > self._grace:
                yield process, self.drop(process, f"it could not be reached for {self._grace:g} s")

    def drop(self, process: str, reason: str, may_return: bool = False) -> Left:
        if peer := self._peers.get(process):
            log.warning("dropped %s %s: %s", peer.hello.role, process, reason)
            sockets.send(
                peer.socket, f"{link.BYE.decode()}the head dropped it, as {reason}".encode(), peer.token
            )
            self._forget(peer)
        return Left(reason, may_return)

    def _forget(self, peer: Peer) -> None:
        del self._by_token[peer.token], self._peers[peer.hello.process]

    def close(self, reason: str) -> None:
        for peer in self._peers.values():
            sockets.send(peer.socket, link.BYE + reason.encode(), peer.token)
        for socket in self._sockets.values():
            socket.close(linger=500)
        self._context.term()
