"""Holding remote work at a known line until the test lets it go. Workers import this, so it stays light."""

import os
import time
from pathlib import Path


class Gate:
    """Work calls `pause()`. The test sees who came with `arrivals()`, and ends the pauses with `open()`."""

    def __init__(self, folder, name="gate"):
        self._log = Path(folder) / f"{name}.arrivals"
        self._flag = Path(folder) / f"{name}.open"

    def arrive(self, note=None):
        with self._log.open("a") as log:
            log.write(f"{os.getpid() if note is None else note}\n")

    def pause(self, note=None):
        self.arrive(note)
        while not self._flag.exists():
            time.sleep(0.01)
        return note

    @property
    def as_code(self):
        """Code that does what `pause()` does, for a cell."""
        return (
            f"import os, time; print(os.getpid(), file=open({str(self._log)!r}, 'a'), flush=True)\n"
            f"while not os.path.exists({str(self._flag)!r}): time.sleep(0.01)"
        )

    def arrivals(self):
        """The note, or else the process id, of each arrival so far."""
        return self._log.read_text().splitlines() if self._log.exists() else []

    def reached(self, count=1):
        from tests.support.waiting import until

        until(lambda: len(self.arrivals()) >= count, timeout=60)
        return self.arrivals()

    def open(self):
        self._flag.touch()
