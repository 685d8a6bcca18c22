"""Telling of failures that no one will see, because their Ref was dropped unread."""

import time
from collections.abc import Callable

from nbcluster.protocol import messages as m

_QUIET_FOR = 10.0
_MOST_NAMES = 100


class UnreadFailures:
    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._told: dict[str, float] = {}

    def failed(self, name: str, value: m.Value) -> None:
        """Work that was stopped on purpose has not failed. Of many with one name, the first is told."""
        if value.error in (m.CANCELLED, m.ACTOR_ENDED, "ClusterLostError"):
            return
        now = time.monotonic()
        self._told = {each: at for each, at in self._told.items() if now < at + _QUIET_FOR}
        if name not in self._told and len(self._told) < _MOST_NAMES:
            self._told[name] = now
            self._notice(f"{name} failed, and its Ref was dropped unread:\n{value.note.rstrip()}")
