"""Keeps printed output to what a notebook can show: the start, a steady trickle, and the end."""

BURST = 1_000_000
RATE = 100_000
"""Characters a second, once the burst is spent. Jupyter's server cuts output off at ten times this."""
_TAIL = 4_000


class Throttle:
    def __init__(self, now: float, burst: int = BURST) -> None:
        self._burst = burst
        self._allowance = float(burst)
        self._refilled = now
        self._tail = ""
        self._dropped = 0
        self.holding_since: float | None = None

    def admit(self, text: str, now: float) -> str:
        """The part of `text` to show now. Of the rest only the end is kept, for `release`."""
        shown = ""
        if self.holding_since is None:
            self._allowance = min(self._burst, self._allowance + (now - self._refilled) * RATE)
            self._refilled = now
            if len(text) <= self._allowance:
                self._allowance -= len(text)
                return text
            room = int(self._allowance)
            cut = text.rfind("\n", 0, room) + 1 or room
            shown, text = text[:cut], text[cut:]
            self._allowance = 0
            self.holding_since = now
        self._tail += text
        if len(self._tail) > _TAIL:
            cut = self._tail.find("\n", -_TAIL, -1) + 1 or len(self._tail) - _TAIL
            self._dropped += self._tail.count("\n", 0, cut) or 1
            self._tail = self._tail[cut:]
        return shown

    def release(self) -> str:
        """What was held back, after a line that says how much of it was dropped."""
        text = self._tail
        if self._dropped:
            text = f"[nbcluster: output came too fast to show; {self._dropped:,} lines dropped]\n{text}"
        self._tail, self._dropped, self.holding_since = "", 0, None
        return text
