"""Letting the page know, with no help from the kernel, that the panel is no longer live.

While anything runs, the panel's class changes with each refresh, which restarts an animation. If the kernel
dies, is cut off or cannot run our threads, the animation reaches its end, and `panel.css` veils the panel.
"""

import threading
from typing import Any

_BEATS = ("nbc-tick", "nbc-tock")


class Pulse:
    """Its methods may be called on any thread."""

    def __init__(self, root: Any) -> None:
        self._root, self._classes = root, tuple(root._dom_classes)
        self._lock = threading.Lock()
        self._now = ""

    def beat(self, is_needed: bool) -> None:
        """An idle kernel sends nothing, so that a server can still tell that it is idle."""
        with self._lock:
            self._set(_BEATS[self._now == _BEATS[0]] if is_needed else "")

    def begin(self) -> None:
        """A cell that holds the GIL from its first line gives the refreshing thread no turn to do this."""
        with self._lock:
            self._set(self._now or _BEATS[0])

    def end(self) -> None:
        with self._lock:
            self._set("nbc-ended")

    def _set(self, name: str) -> None:
        if self._now not in (name, "nbc-ended"):
            self._now = name
            self._root._dom_classes = (*self._classes, name) if name else self._classes
