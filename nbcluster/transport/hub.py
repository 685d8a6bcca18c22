"""The head's end of every connection: who is admitted, and when a peer counts as gone."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import zmq

from nbcluster import system
from nbcluster.protocol import messages as m
from nbcluster.protocol.keys import Keys
from nbcluster.transport import link, sockets
from nbcluster.transport.link import Hello, Link, ProtocolError
from nbcluster.transport.local import LocalLink, LocalListener
from nbcluster.transport.loop import Loop

NODE_SILENCE = 10
"""Heartbeats that a node may miss. They are counted, not timed, so a machine that sleeps loses nothing."""

log = logging.getLogger("nbcluster")


@dataclass
class Peer:
    hello: Hello
    is_secure: bool
    """It came by TCP, and not by an embedded head's private socket."""
    token: bytes
    link: Link | LocalLink
    silent: int = 0
    unreachable: int = 0


@dataclass
class Arrived:
    hello: Hello


@dataclass
class Left:
    reason: str
    may_return: bool = False
    on_purpose: bool = False


@dataclass
class Connections:
    """All that a restarted head needs to go on with each peer where the last one stopped."""

    grace: float
    can_restart: bool
    peers: dict[str, Peer] = field(default_factory=dict)
    by_token: dict[bytes, Peer] = field(default_factory=dict)
    checksum: int = 0
    """Of every frame that has been sent, if the head can restart."""


class Hub:
    """Until it listens, it sends nothing, and is a pure function of the calls made to it."""

    def __init__(self, connections: Connections) -> None:
        self._context: zmq.Context[sockets.Socket] = zmq.Context()
        self._router: sockets.Socket | None = None
        self._local: LocalListener | None = None
        self.connections = connections
        self._peers, self._by_token = connections.peers, connections.by_token

    def listen(self, address: str, keys: Keys) -> tuple[int, str]:
        """On TCP. Returns the descriptor to poll, and the address with its port filled in."""
        self._router = self._router or sockets.listener(self._context, address, keys)
        return self._router.fileno(), sockets.bind(self._router, address)

    def listen_locally(self, address: str, loop: Loop) -> None:
        self._local = LocalListener(address, loop)

    def readable(self) -> bool:
        return self._router is not None and sockets.readable(self._router)

    def frames(self, most: int) -> Iterator[tuple[bool, bytes, bytes]]:
        """What has come in, for `take`: at most that many frames by TCP, so a flood delays nothing else."""
        while self._local and self._local.arrived:
            yield False, *self._local.arrived.popleft()
        router = self._router
        while router and most and (token := sockets.receive(router)) is not None:
            most -= 1
            part = router.recv(copy=False)
            frame = part.bytes
            while part.more:
                part, frame = router.recv(copy=False), b""
            yield True, token, frame

    def _transmit(self, is_secure: bool, token: bytes, frame: bytes) -> bool:
        if is_secure:
            return self._router is not None and sockets.send(self._router, frame, token)
        return self._local is not None and self._local.send(token, frame)

    def take(
        self, is_secure: bool, token: bytes, frame: bytes
    ) -> tuple[str, Arrived | Left | list[m.AnyMessage]] | None:
        peer = self._by_token.get(token)
        kind = frame[:1]
        if kind == link.HELLO:
            return self._greet(is_secure, token, frame)
        if peer is None or peer.is_secure != is_secure:
            if kind != link.BYE:
                reason = b"the head has started afresh, or has given this connection up"
                self._transmit(is_secure, token, link.BYE + reason)
            return None
        process = peer.hello.process
        if kind == link.BYE:
            self._forget(peer)
            why = frame[1:1000].decode(errors="replace")
            return process, Left(why or "it disconnected", on_purpose=not why)
        peer.silent = peer.unreachable = 0
        try:
            messages = peer.link.receive(frame)
        except ProtocolError as error:
            return process, self.drop(process, f"it sent {error}")
        self._flush(peer)
        return process, messages

    def _greet(self, is_secure: bool, token: bytes, frame: bytes) -> tuple[str, Arrived] | None:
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
            self._transmit(is_secure, token, link.REFUSED + refusal.encode())
            return None
        terms = link.Welcome(self.connections.grace, self.connections.can_restart)
        self._transmit(is_secure, token, link.WELCOME + msgspec.json.encode(terms))
        if token in self._by_token:
            return None
        own_link = Link() if is_secure or not self._local else LocalLink(self._local.sockets[token])
        self._by_token[token] = self._peers[hello.process] = Peer(hello, is_secure, token, own_link)
        return hello.process, Arrived(hello)

    def send(self, process: str, messages: Sequence[m.Message]) -> None:
        if peer := self._peers.get(process):
            peer.link.queue(messages)
            self._flush(peer)

    def _flush(self, peer: Peer) -> bool:
        reached, connections = True, self.connections
        for frame in peer.link.frames():
            if connections.can_restart:
                connections.checksum = zlib.crc32(frame, connections.checksum)
            reached = self._transmit(peer.is_secure, peer.token, frame)
        return reached

    def heartbeat(self) -> None:
        """Call once a second."""
        for peer in self._peers.values():
            peer.link.heartbeat()
            peer.silent += 1
            peer.unreachable = 0 if self._flush(peer) else peer.unreachable + 1

    def start_waiting_anew(self) -> None:
        """No peer is to blame for the time in which there was no head."""
        for peer in self._peers.values():
            peer.silent = peer.unreachable = 0

    def overdue(self) -> Iterator[tuple[str, Left]]:
        """The peers to `drop`, after a heartbeat.

        A client may hold the GIL for minutes, so its silence means nothing: it is gone when its process
        has ended, or when libzmq, which needs no GIL, has had no connection to it for the grace.
        """
        grace = self.connections.grace
        for process, peer in list(self._peers.items()):
            hello = peer.hello
            here = hello.machine == system.machine_id()
            if here and peer.silent > 1 and system.birth(hello.pid) != hello.birth:
                yield process, Left("its process ended")
            elif hello.role == "node" and peer.silent > NODE_SILENCE:
                yield process, Left(f"it was silent for {NODE_SILENCE} s", may_return=True)
            elif peer.unreachable > grace:
                yield process, Left(f"it could not be reached for {grace:g} s")

    def drop(self, process: str, reason: str, may_return: bool = False) -> Left:
        if peer := self._peers.get(process):
            log.warning("dropped %s %s: %s", peer.hello.role, process, reason)
            self._transmit(
                peer.is_secure, peer.token, link.BYE + f"the head dropped it, as {reason}".encode()
            )
            self._forget(peer)
        return Left(reason, may_return)

    def _forget(self, peer: Peer) -> None:
        del self._by_token[peer.token], self._peers[peer.hello.process]

    def say_goodbye(self, reason: str) -> None:
        for peer in self._peers.values():
            self._transmit(peer.is_secure, peer.token, link.BYE + reason.encode())

    def close(self) -> None:
        if self._local:
            self._local.close()
        if self._router:
            self._router.close(linger=500)
        self._context.term()
