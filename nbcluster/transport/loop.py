"""The small event loop of the head, the node and the client's thread."""

import contextlib
import os
import select
import signal
from collections import deque
from collections.abc import Callable


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], None] | None] = {}
        self._posted: deque[Callable[[], None]] = deque()
        self._wake_read, self.wake_fd = os.pipe()
        os.set_blocking(self.wake_fd, False)
        self.watch(self._wake_read, self._woken)

    def watch(self, fd: int, handler: Callable[[], None] | None = None, write: bool = False) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, select.POLLIN | select.POLLOUT * write)

    def when_writable(self, fd: int, handler: Callable[[], None]) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, select.POLLOUT)

    def ignore(self, fd: int) -> None:
        if fd in self._handlers:
            del self._handlers[fd]
            self._poll.unregister(fd)

    def _turn(self, timeout: float) -> bool:
        """True if a descriptor without a handler, such as ZeroMQ's, is ready."""
        unhandled = False
        for fd, _ in self._poll.poll(timeout * 1000 if timeout > 0 else 0):
            if handler := self._handlers.get(fd):
                handler()
            else:
                unhandled = True
        return unhandled

    def wait(self, readable: Callable[[], bool], timeout: float, most: int) -> int:
        """Sleep unless a ZeroMQ socket is `readable`, and run handlers. Returns the frames to ask it for.

        Asking in vain is slow, so what ends a sleep is taken to be one frame. The next call sees the rest.
        """
        if readable():
            self._turn(0)
            return most
        return int(self._turn(timeout))

    def stop_on_signals(self, stop: Callable[[str], None]) -> None:
        """`stop` gets the signal's name. Under `nohup` a hang-up stays ignored."""
        signal.set_wakeup_fd(self.wake_fd, warn_on_full_buffer=False)
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        for number in (signal.SIGTERM, signal.SIGINT, *hang_up):
            signal.signal(number, lambda number, _: stop(signal.Signals(number).name))

    def wake(self) -> None:
        """End the current `wait`, from any thread."""
        with contextlib.suppress(OSError):
            os.write(self.wake_fd, b"\0")

    def post(self, call: Callable[[], None]) -> None:
        """Have the loop's thread make a call, from any thread."""
        self._posted.append(call)
        self.wake()

    def _woken(self) -> None:
        os.read(self._wake_read, 4096)
        while self._posted:
            self._posted.popleft()()

    def close(self) -> None:
        wake_fd, self.wake_fd = self.wake_fd, -1
        os.close(wake_fd)
        os.close(self._wake_read)
