"""A client's or node's connection to the head."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec
import zmq

from nbcluster import system
from nbcluster.errors import AuthenticationError, ClusterLostError
from nbcluster.protocol import messages as m
from nbcluster.protocol.keys import Keys
from nbcluster.transport import link, local, sockets
from nbcluster.transport.cluster_file import host_and_port
from nbcluster.transport.link import Hello, Link, ProtocolError
from nbcluster.transport.local_uplink import LocalUplink
from nbcluster.transport.loop import Loop

HEAD_SILENCE = 20
"""Heartbeats after which a head has given a node up, and a client reports the head as lost."""
_REJECTED = (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
_HANG_UPS_LAST = 2.0
"""A head that cannot decrypt a greeting just hangs up. So does a network, but not for this many seconds."""


class Uplink:
    """By TCP. It belongs to one thread at a time."""

    def __init__(self, address: str, keys: Keys | None, hello: Hello) -> None:
        self.address, self._hello = address, hello
        self.silent = 0
        """Heartbeats since the head was last heard."""
        self.beat_at = time.monotonic() + 1
        """When to call `heartbeat`."""
        self.grace = 0.0
        self._head_can_restart = False
        self._found_absent_at = 0
        """`silent` when the head's port last refused a connection."""
        self._link = Link()
        self._context: zmq.Context[sockets.Socket] = zmq.Context()
        self._socket = sockets.dealer(self._context, address, keys)
        self._socket.routing_id = os.urandom(16).hex().encode()

    def connect(self, timeout: float, check: Callable[[], None] = lambda: None) -> None:
        """Greet the head. `check` is called meanwhile, and raises to give up early."""
        monitor = self._socket.get_monitor_socket()
        try:
            try:
                self._socket.connect(self.address)
            except zmq.ZMQError as error:
                raise ClusterLostError(f"{self.address} is not an address to connect to: {error}.") from None
            self._await_welcome(monitor, time.monotonic() + timeout, check)
        except BaseException:
            monitor.close(linger=0)
            self._socket.close()
            self._context.term()
            raise
        self._socket.disable_monitor()
        monitor.close(linger=0)

    def _await_welcome(self, monitor: sockets.Socket, deadline: float, check: Callable[[], None]) -> None:
        from zmq.utils.monitor import recv_monitor_message  # It imports asyncio, which is slow.

        hung_up: list[float] = []
        greeted, patience = -1.0, min(_HANG_UPS_LAST, (deadline - time.monotonic()) / 2)
        while time.monotonic() < deadline:
            if time.monotonic() > greeted + 1:
                greeted = time.monotonic()
                sockets.send(self._socket, link.HELLO + msgspec.json.encode(self._hello))
            if self._socket.poll(50):
                frame = self._socket.recv()
                if frame[:1] == link.WELCOME:
                    terms = msgspec.json.decode(frame[1:], type=link.Welcome)
                    self.grace, self._head_can_restart = terms.grace, terms.can_restart
                    return
                if frame[:1] == link.REFUSED:
                    reason = frame[1:].decode(errors="replace")
                    raise AuthenticationError(f"The head at {self.address} refused this process: {reason}.")
            while monitor.poll(0):
                event = recv_monitor_message(monitor)["event"]
                hung_up += [time.monotonic()] * (event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL)
                if event in _REJECTED or (len(hung_up) >= 3 and hung_up[-1] - hung_up[0] >= patience):
                    doubt = "" if event in _REJECTED else " If a tunnel leads there, check its far end too."
                    raise AuthenticationError(
                        f"The head at {self.address} did not accept the keys in this cluster file. "
                        f"Copy the file from the head's machine again.{doubt}"
                    )
            check()
        advice = "and that this machine can reach its port"
        if self.address.startswith(("tcp://127.", "tcp://localhost:", "tcp://[::1]")):
            advice = "and if it is on another machine, start it with --listen or open a tunnel to it"
        raise ClusterLostError(
            f"No head answers at {self.address}. Check that `nbcluster head` runs there, {advice}."
        )

    def attach(self, loop: Loop) -> int:
        """Returns the descriptor for the loop to watch."""
        return self._socket.fileno()

    def readable(self) -> bool:
        return sockets.readable(self._socket)

    @property
    def backlog(self) -> int:
        return self._link.backlog

    def receive(self, most: int) -> Iterator[list[m.AnyMessage]]:
        """The messages of each frame that has come, up to that many frames."""
        while most and (frame := sockets.receive(self._socket)) is not None:
            most -= 1
            yield self._take(frame)

    def _take(self, frame: bytes) -> list[m.AnyMessage]:
        self.silent = self._found_absent_at = 0
        if frame[:1] == link.BYE:
            raise ClusterLostError(frame[1:].decode(errors="replace"))
        if frame[:1] == link.WELCOME:
            return []
        try:
            messages = self._link.receive(frame)
        except ProtocolError as error:
            raise ClusterLostError(f"the head sent {error}") from None
        self._flush()
        return messages

    def send(self, messages: Sequence[m.Message]) -> None:
        self._link.queue(messages)
        self._flush()

    def _flush(self) -> None:
        for frame in self._link.frames():
            sockets.send(self._socket, frame)

    def heartbeat(self) -> None:
        self.beat_at = time.monotonic() + 1
        self.silent += 1
        self._link.heartbeat()
        self._flush()
        if self._head_can_restart and self.silent > 2 and isinstance(self._knock(), ConnectionRefusedError):
            self._found_absent_at = self.silent

    @property
    def awaits_restart(self) -> bool:
        """Whether the head has ended, and one that started now could take over.

        A head that is there but silent is not waited for, as it may have given this peer's work to others.
        """
        return 0 < self._found_absent_at > self.silent - HEAD_SILENCE and self.silent <= self.grace

    @property
    def given_up(self) -> bool:
        """Whether a head on another machine, if it still runs, has surely dropped this connection."""
        return self.silent > self.grace + HEAD_SILENCE

    def network_is_down(self) -> bool:
        """Whether the head's silence may be the network's doing, as nothing at its address answers at all."""
        error = self._knock()
        return error is not None and not isinstance(error, ConnectionRefusedError)

    def _knock(self) -> OSError | None:
        try:
            socket.create_connection(host_and_port(self.address), timeout=0.5).close()
        except OSError as error:
            return error
        return None

    def own_host(self) -> str:
        """This machine's address on the way to the head. No packet is sent to find it."""
        host, port = host_and_port(self.address)
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, port))
            return str(probe.getsockname()[0])

    def close(self, reason: str = "") -> None:
        if not self._socket.closed:
            sockets.send(self._socket, link.BYE + reason.encode())
            self._socket.close(linger=0 if self.silent > 2 else 300)
            self._context.term()


AnyUplink = Uplink | LocalUplink


def new_uplink(address: str, keys: Keys | None, role: str, process: str) -> AnyUplink:
    pid = os.getpid()
    hello = Hello(m.WIRE_VERSION, sockets.PYTHON, role, process, system.machine_id(), pid, system.birth(pid))
    return LocalUplink(address, hello) if address.startswith(local.SCHEME) else Uplink(address, keys, hello)
