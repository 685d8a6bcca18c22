"""An interrupt that lands in a finalizer, such as a Ref's, is ignored by Python. This sends it again."""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any


def signal_soon() -> None:
    """Interrupt the main thread once it has moved on. It is safe in a signal handler or a finalizer."""
    _thread.start_new_thread(_signal, ())  # `threading` takes locks that may be held here.


def _signal() -> None:
    time.sleep(0.02)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def resend(kinds: tuple[type[BaseException], ...], before: Callable[[], None] = lambda: None) -> None:
    """From now on, whenever one of these is ignored on the main thread."""
    usual = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if unraisable.exc_type in kinds and _thread.get_ident() == threading.main_thread().ident:
            before()
            signal_soon()
        else:
            usual(unraisable)

    sys.unraisablehook = hook
