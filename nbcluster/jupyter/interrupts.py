"""Keeping the kernel's interrupt from splitting a step that must be taken whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_innermost: Callable[[], None] | None = None
"""Only the outermost block installs a signal handler, which costs more than most steps do."""


@contextmanager
def handled_by(handler: Callable[[], None]) -> Iterator[None]:
    """Only the main thread is ever interrupted, so on any other this does nothing."""
    global _innermost
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    outer = _innermost
    previous = None if outer else signal.signal(signal.SIGINT, lambda *_: (_innermost or handler)())
    try:
        _innermost = handler
        yield
    finally:
        _innermost = outer
        if not outer:
            signal.signal(signal.SIGINT, previous)


@contextmanager
def deferred() -> Iterator[None]:
    """An interrupt inside the block takes effect after it."""
    pressed: list[None] = []
    try:
        with handled_by(lambda: pressed.append(None)):
            yield
    finally:
        if pressed:
            signal.raise_signal(signal.SIGINT)
