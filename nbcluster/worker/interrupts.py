"""Interrupting user code, and only user code of the task that was meant."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from nbcluster.client import lost_interrupts


class Aborted(BaseException):
    """The user's second interrupt, for code that has caught the first. It never leaves the worker."""


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _holds_our_locks(frame: FrameType | None) -> bool:
    return bool(frame and str(frame.f_globals.get("__name__")).startswith(("nbcluster.", "threading")))


def sleep_for_ever() -> NoReturn:
    while True:
        threading.Event().wait()


class Interrupts:
    def __init__(self) -> None:
        self.running = ""
        """The task whose user code the main thread is in."""
        self.wanted: dict[str, type[BaseException]] = {}
        """What to raise in each task that the node has asked to interrupt, the oldest first."""
        self.cancellers: dict[str, Callable[[], object]] = {}
        """By task, how to cancel a call that runs on an event loop, where no signal can reach it."""
        self.spares_imports = True
        """Whether an interrupt waits for an import to end. Half an import would break the next task too."""
        self.is_abandoned = False
        """The main thread did not stop, and is to run no more Python."""
        self._shields = 0
        self._raised: tuple[str, type[BaseException]] | None = None
        signal.signal(signal.SIGINT, self._handle)
        lost_interrupts.resend((KeyboardInterrupt, Aborted), self._forget_raising)
        # A forked child never hears which task is meant, so it stops as it would anywhere else.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))

    def request(self, task: str, aborts: bool = False) -> None:
        """From the thread that reads the node's messages. The task may be yet to start, or over."""
        self.wanted[task] = Aborted if aborts else self.wanted.get(task, KeyboardInterrupt)
        if len(self.wanted) > 10_000:
            del self.wanted[next(iter(self.wanted))]
        if cancel := self.cancellers.get(task):
            cancel()
        elif self.running == task:
            os.killpg(0, signal.SIGINT)  # This reaches its subprocesses too, as in a notebook.

    def abandon(self) -> None:
        """From another thread. The main thread goes to sleep as soon as it runs Python again."""
        self.is_abandoned, self.running = True, ""
        lost_interrupts.signal_soon()

    def wake(self) -> None:
        """Another thread can take the process's signal, and the main one then sleeps on."""
        if signal.getsignal(signal.SIGINT) == self._handle:
            lost_interrupts.signal_soon()

    def has_raised_in(self, task: str) -> bool:
        return bool(self._raised and self._raised[0] == task)

    def _forget_raising(self) -> None:
        self._raised = None

    def _handle(self, _: int, frame: FrameType | None) -> None:
        if self.is_abandoned:
            if not (self._shields or _is_importing(frame) or _holds_our_locks(frame)):
                sleep_for_ever()
            lost_interrupts.signal_soon()
        elif self.spares_imports and self.running in self.wanted and _is_importing(frame):
            lost_interrupts.signal_soon()
        elif not self._shields:
            self.check()

    def check(self) -> None:
        """Raise if the running task is to be interrupted, but only once for each task and kind."""
        if (kind := self.wanted.get(self.running)) and self._raised != (self.running, kind):
            self._raised = self.running, kind
            raise kind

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
        if self.running in self.wanted:
            self._handle(signal.SIGINT, sys._getframe())
