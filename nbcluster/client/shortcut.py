"""A caller that makes one call and waits for it uses the socket itself, which spares waking a thread twice.

That caller may be the main thread, where an interrupt can come between any two steps. So a message is sent
by one system call, and an answer is left in the socket until it has been applied, as doing that twice does
no harm. Whatever is more than a plain result is left to the connection's thread.
"""

import select
import socket
import threading
import time
from collections import deque

from nbcluster.client.refs import Holds, Slot
from nbcluster.protocol import messages as m
from nbcluster.transport import link
from nbcluster.transport.local import LENGTH, NO_SIGPIPE
from nbcluster.transport.local_uplink import LocalUplink

IS_POSSIBLE = hasattr(select, "epoll")
"""One thread must be able to change what another is waiting for."""
_LARGEST = 16 * 1024
"""Linux takes a write of this size whole, or not at all."""
_PATIENCE = 0.02
_PEEK = int(socket.MSG_PEEK)
_BODY = LENGTH.size + len(link.DATA)


class Shortcut:
    def __init__(
        self, uplink: LocalUplink, holds: Holds, outbox: deque[m.Message], lock: threading.RLock
    ) -> None:
        """The connection's thread holds `lock` while it sends, and never while it runs another's code."""
        self.is_barred = False
        """The connection's thread is delivering what it has read, or has ended. Set it under the lock."""
        self._socket, self._stream = uplink.socket, uplink.socket.stream
        self._holds, self._outbox, self._lock = holds, outbox, lock
        self._fd = self._stream.fileno()
        self._bell = select.epoll(1)
        """It wakes the connection's thread when the socket can be read, unless a caller has silenced it."""
        self._bell.register(self._fd, select.EPOLLIN)

    def fileno(self) -> int:
        """For the connection's thread to watch instead of the socket. It is silent while a caller reads."""
        return self._bell.fileno()

    def send(self, message: m.Message) -> bool:
        """False if it must go through the outbox."""
        payload = m.encode((message,))
        with self._lock:
            if self._bell.closed or self._outbox or self._socket.unsent or len(payload) > _LARGEST:
                return False
            try:
                self._stream.send(LENGTH.pack(len(payload) + 1) + link.DATA + payload, NO_SIGPIPE)
            except (BlockingIOError, ConnectionError):
                return False
        return True

    def wait(self, slot: Slot) -> None:
        """For a moment at most. The slot may be unsettled afterwards."""
        poll, deadline = select.poll(), time.monotonic() + _PATIENCE
        poll.register(self._fd, select.POLLIN)
        try:
            self._set_bell(0)
            while slot.value is None and not self.is_barred and (left := deadline - time.monotonic()) > 0:
                if not (poll.poll(1000 * left) and self._take_results()):
                    return
        finally:
            self.ring_again()

    def _take_results(self) -> bool:
        """Whether the next frame had only plain results, and has been taken."""
        with self._holds.lock, self._lock:
            if self.is_barred or self._socket.unread:
                return False
            try:
                data = self._stream.recv(_LARGEST, _PEEK)
            except (BlockingIOError, ConnectionError):
                return False
            if data[LENGTH.size : _BODY] != link.DATA:
                return False
            end = LENGTH.size + LENGTH.unpack_from(data)[0]
            if end > len(data) or not self._holds.settle_if_plain(m.decode_batch(data[_BODY:end])):
                return False
            self._stream.recv(end)
        return True

    def ring_again(self) -> None:
        """The connection's thread calls it now and then, as an interrupt may have kept a caller from it."""
        self._set_bell(select.EPOLLIN)

    def _set_bell(self, events: int) -> None:
        with self._lock:
            if not self._bell.closed:
                self._bell.modify(self._fd, events)

    def close(self) -> None:
        with self._lock:
            self.is_barred = True
            self._bell.close()
