"""Interrupting user code, and only user code of the task that was meant."""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _signal_again() -> None:
    time.sleep(0.05)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


class Interrupts:
    def __init__(self) -> None:
        self.running = ""
        """The task whose user code the main thread is in."""
        self.wanted: dict[str, None] = {}
        """The tasks that the node has asked to interrupt, the oldest first."""
        self.cancellers: dict[str, Callable[[], object]] = {}
        """By task, how to cancel a call that runs on an event loop, where no signal can reach it."""
        self.spares_imports = True
        """Whether an interrupt waits for an import to end. Half an import would break the next task too."""
        self._shields = 0
        self._raised_in = ""
        signal.signal(signal.SIGINT, self._handle)
        # A forked child never hears which task is meant, so it stops as it would anywhere else.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))

    def request(self, task: str) -> None:
        """From the thread that reads the node's messages. The task may be yet to start, or over."""
        self.wanted[task] = None
        if len(self.wanted) > 10_000:
            del self.wanted[next(iter(self.wanted))]
        if cancel := self.cancellers.get(task):
            cancel()
        elif self.running == task:
            os.killpg(0, signal.SIGINT)  # This reaches its subprocesses too, as in a notebook.

    def _handle(self, _: int, frame: FrameType | None) -> None:
        if self.spares_imports and self.running in self.wanted and _is_importing(frame):
            _thread.start_new_thread(_signal_again, ())  # `threading` takes locks that may be held here.
        elif not self._shields:
            self.check()

    def check(self) -> None:
        """Raise KeyboardInterrupt if the running task is to be interrupted, but only once for each task."""
        if self.running in self.wanted and self._raised_in != self.running:
            self._raised_in = self.running
            raise KeyboardInterrupt

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Put off an interrupt until the block ends, for example so that no message is half written."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._shields += 1
        try:
            yield
        finally:
            self._shields -= 1
        if not self._shields:
            self.check()
