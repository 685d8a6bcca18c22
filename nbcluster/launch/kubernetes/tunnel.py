"""A way from a pod to a head that it cannot reach, made of connections that go the other way.

The pool keeps one spare connection open to the pod, through the API server. When the node connects to its
pod's `Relay`, that joins it to the spare. The pool sees bytes arrive, joins its end to the head, and opens
the next spare. ZeroMQ encrypts all that passes.
"""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress

from nbcluster.errors import ClusterError

_SPARE_LASTS = 30.0
"""Seconds after which an unused one is replaced, as a load balancer may have dropped it in silence."""


def _in_background(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="nbcluster-tunnel", daemon=True).start()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(256 * 1024):
            target.sendall(data)
    for end in (source, target):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _join(one: socket.socket, other: socket.socket) -> None:
    """Until either closes."""
    with closing(one), closing(other):
        for end in (one, other):
            end.settimeout(None)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=_copy, args=(other, one), name="nbcluster-tunnel", daemon=True)
        back.start()
        _copy(one, other)
        back.join()


class Relay:
    """The pod's end. Both of its ports are on the pod's loopback."""

    def __init__(self) -> None:
        for_node, for_pool = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        self.address = f"tcp://127.0.0.1:{for_node.getsockname()[1]}"
        """The head's address, for the node."""
        self.port: int = for_pool.getsockname()[1]
        self._spare: socket.socket | None = None
        self._changed = threading.Condition()
        _in_background(self._take_spares, for_pool)
        _in_background(self._serve, for_node)

    def _take_spares(self, listener: socket.socket) -> None:
        while True:
            spare, _ = listener.accept()
            with self._changed:
                if self._spare:
                    self._spare.close()
                self._spare = spare
                self._changed.notify_all()

    def _has_spare(self) -> bool:
        """The pool sends nothing first, so one that can be read has been closed."""
        return self._spare is not None and not select.select([self._spare], [], [], 0)[0]

    def wait_for_pool(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(self._has_spare, timeout)

    def _serve(self, listener: socket.socket) -> None:
        while True:
            node, _ = listener.accept()
            with self._changed:
                if self._changed.wait_for(self._has_spare, 2):
                    _in_background(_join, node, self._spare)
                    self._spare = None
                else:
                    node.close()


class Tunnel:
    """The pool's end."""

    def __init__(self, dial: Callable[[], socket.socket], head: tuple[str, int]) -> None:
        self.problem = ""
        """Why the last connection to the pod failed; empty if it did not."""
        self._dial, self._head = dial, head
        self._closed = threading.Event()
        _in_background(self._run)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                spare = self._dial()
            except (ClusterError, OSError) as error:
                self.problem = str(error)
                self._closed.wait(1)
                continue
            self.problem = ""
            if not self._use(spare):
                spare.close()
                self._closed.wait(0.2)

    def _use(self, spare: socket.socket) -> bool:
        try:
            spare.settimeout(_SPARE_LASTS)
            if not spare.recv(1, socket.MSG_PEEK) or self._closed.is_set():
                return False
            _in_background(_join, spare, socket.create_connection(self._head, timeout=5))
        except OSError:
            return False
        return True

    def close(self) -> None:
        """Connections that are in use end with their node or their head."""
        self._closed.set()
