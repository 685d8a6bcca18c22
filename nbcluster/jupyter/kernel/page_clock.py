"""When a page made a message, on this process's clock. The two clocks may differ by any amount."""

import threading
from dataclasses import dataclass
from datetime import datetime
from typing import Any

_DRIFT = 0.001
"""The most seconds that a page's clock is taken to lose in a second."""
_SAME = 1.0
_MOST_PAGES = 32


@dataclass
class _Page:
    offset: float
    """The least by which a message's arrival has followed its date. That message is taken as prompt."""
    heard: float
    delay: float = 0.0


class PageClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pages: dict[str, _Page] = {}

    def made_at(self, header: dict[str, Any], now: float) -> float:
        """Each message teaches it the offset, so it should also see those whose age does not matter."""
        date, name = header.get("date"), str(header.get("session"))
        if not isinstance(date, datetime):
            return now
        offset = now - date.timestamp()
        with self._lock:
            page = self._pages.pop(name, _Page(offset, now))
            self._pages[name] = page
            if len(self._pages) > _MOST_PAGES:
                del self._pages[next(iter(self._pages))]
            delay = offset - page.offset - _DRIFT * (now - page.heard)
            # Messages that were held up arrive together. Two that arrive apart, and equally late, show that
            # the page's clock has been put back.
            was_put_back = page.delay > _SAME and abs(delay - page.delay) < _SAME < now - page.heard
            page.delay = 0.0 if was_put_back else max(0.0, delay)
            page.offset, page.heard = offset - page.delay, now
            return now - page.delay
