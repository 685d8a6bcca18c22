"""The one thread that refreshes the panel and the cards, also while a cell is busy."""

import threading
from collections.abc import Callable

INTERVAL = 1.0

Refresh = Callable[[], bool]
"""Returns whether it wants to be called again. It must not raise: there is no cell to show the error in."""

_lock = threading.Lock()
_woken = threading.Event()
_refreshes: dict[Refresh, object] = {}
_thread: threading.Thread | None = None


def add(refresh: Refresh) -> None:
    global _thread
    with _lock:
        _refreshes[refresh] = object()
        if _thread is None or not _thread.is_alive():
            _thread = threading.Thread(target=_run, name="nbcluster-panel", daemon=True)
            _thread.start()


def wake() -> None:
    """Refresh now, as the user has just done something."""
    _woken.set()


def _run() -> None:
    global _thread
    while True:
        _woken.wait(INTERVAL)
        _woken.clear()
        for refresh, ticket in _refreshes.copy().items():
            if not refresh():
                with _lock:
                    if _refreshes[refresh] is ticket:  # Else it was added again meanwhile.
                        del _refreshes[refresh]
        with _lock:
            if not _refreshes:
                _thread = None
                return
