"""Keeps a worker's displays to what a notebook can take, without changing what it shows in the end.

In a flood, messages are held for a moment, and those that a later one wipes or overwrites are left out. If
many remain, the code that makes them waits.
"""

import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from nbcluster.client.client import LOG_RECORD
from nbcluster.protocol import outputs

_DELAY = 0.1
_BURST, _RATE = 200, 150
"""Messages at once, and then each second, that are passed on as they come."""
_MOST_HELD = 50
_BYTES_A_MESSAGE = 50_000


class Item(NamedTuple):
    frame: bytes
    """The kind of frame on the output pipe."""
    data: bytes
    cost: float
    """In messages."""
    is_output: bool = False
    clear_waits: bool | None = None
    """Given for `clear_output`."""
    overwrites: Hashable = None


def text(frame: bytes, data: bytes) -> Item:
    return Item(frame, data, 0.01 + len(data) / _BYTES_A_MESSAGE, is_output=True)


def message(frame: bytes, data: bytes, kind: str, content: dict[str, Any]) -> Item:
    cost = (0.1 if kind == LOG_RECORD else 1) + len(data) / _BYTES_A_MESSAGE
    waits = bool(content["wait"]) if kind == "clear_output" else None
    return Item(frame, data, cost, kind in outputs.KINDS, waits, _target(kind, content))


def _target(kind: str, content: dict[str, Any]) -> Hashable:
    if kind == "update_display_data":
        return str(content["transient"].get("display_id"))
    if kind == "comm_msg" and (data := content["content"]["data"]).get("method") == "update":
        return content["content"]["comm_id"], *data.get("state", ()), str(data.get("buffer_paths"))
    return None


def _without_superseded(items: deque[Item]) -> deque[Item]:
    kept: deque[Item] = deque()
    overwritten = set()
    is_wiped = has_later_output = False
    for item in reversed(items):
        if item.overwrites in overwritten or (is_wiped and (item.is_output or item.clear_waits is not None)):
            continue
        if item.overwrites is not None:
            overwritten.add(item.overwrites)
        if item.clear_waits is not None:
            is_wiped = has_later_output or not item.clear_waits
        has_later_output |= item.is_output
        kept.appendleft(item)
    return kept


class Pacer:
    """Its owner locks it, and calls `release` within a tenth of a second of its holding anything."""

    def __init__(self, write: Callable[[bytes, bytes], None]) -> None:
        self._write = write
        self.held: deque[Item] = deque()
        self._held_cost = 0.0
        self._allowance, self._refilled = float(_BURST), time.monotonic()

    def offer(self, item: Item) -> None:
        now = time.monotonic()
        allowance = min(_BURST, self._allowance + (now - self._refilled) * _RATE)
        self._allowance, self._refilled = max(-_RATE * _DELAY, allowance - item.cost), now
        if allowance > 0 and not self.held:
            return self._write(item.frame, item.data)
        self.held.append(item)
        self._held_cost += item.cost
        if self._held_cost > 2 * _MOST_HELD:
            self.held = _without_superseded(self.held)
            self._held_cost = sum(each.cost for each in self.held)
            if self._held_cost > _MOST_HELD:
                time.sleep(_DELAY * self._held_cost / _MOST_HELD)
                self.release()

    def release(self) -> None:
        self.held, self._held_cost = _without_superseded(self.held), 0.0
        while self.held:
            item = self.held.popleft()
            self._write(item.frame, item.data)
