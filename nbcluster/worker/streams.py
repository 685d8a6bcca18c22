"""`sys.stdout` and `sys.stderr` in a worker: text goes to the cell that submitted the work."""

import io
import json
import os
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from nbcluster.transport import pair
from nbcluster.worker import pacing
from nbcluster.worker.interrupts import Interrupts

_LARGEST_DISPLAY = 32 * 1024 * 1024
_FLUSH_DELAY = 0.1
"""The most seconds for which text is buffered."""
_FLOOD_LINES = 200
"""With more lines than this in one `_FLUSH_DELAY`, lines are sent in batches."""


class OutputPipe:
    """The worker's end of its output pipe."""

    def __init__(self, current_tag: Callable[[], str], interrupts: Interrupts) -> None:
        self._fd = os.dup(1)  # User code may point descriptor 1 elsewhere.
        self._current_tag = current_tag
        self._shielded = interrupts.shielded
        """An interrupt must not lose what has left one buffer and has yet to reach the next."""
        self._tag = ""
        self.capture: ContextVar[Callable[[str, dict[str, Any]], bool] | None] = ContextVar(
            "nbcluster_capture", default=None
        )
        """Is offered each Jupyter message first, and says whether it has taken it."""
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._kind = pair.STDOUT
        self._drains_by = 0.0
        self._counted_from, self._lines = 0.0, 0
        self._unsent = b""
        self._write = partial(pair.write_output, self._fd)
        self._pacer = pacing.Pacer(self._write)

    def address(self, tag: str) -> None:
        """Say whose the following output is, C code's and subprocesses' included."""
        if tag != self._tag:
            with self._shielded(), self._lock:
                self.drain()
                self._tag = tag
                self._write(pair.TAG, tag.encode())

    def write(self, kind: bytes, data: bytes) -> None:
        if capture := self.capture.get():
            name = "stdout" if kind == pair.STDOUT else "stderr"
            capture("stream", {"name": name, "text": data.decode(errors="replace")})
            return
        with self._lock:
            self.address(self._current_tag())
            if kind != self._kind:
                self.flush()
                self._kind = kind
            self._unsent += data
            # Whole lines go together, so that those of two workers are not mixed.
            ends_line = b"\n" in data or b"\r" in data
            if len(self._unsent) > 4000 or (ends_line and (len(self._unsent) > 3000 or not self._is_flood())):
                self.flush()
            else:
                self._drain_soon()

    def _is_flood(self) -> bool:
        """Counts a line. In a flood, a write for each would slow the code down several times."""
        now = time.monotonic()
        if now > self._counted_from + _FLUSH_DELAY:
            self._counted_from, self._lines = now, 0
        self._lines += 1
        return self._lines > _FLOOD_LINES

    def _drain_soon(self) -> None:
        if time.monotonic() > self._drains_by:
            self._drains_by = time.monotonic() + _FLUSH_DELAY
            timer = threading.Timer(_FLUSH_DELAY, self.drain)
            timer.name, timer.daemon = "nbcluster-output", True
            timer.start()

    def flush(self) -> None:
        if not self._unsent:
            return
        with self._shielded(), self._lock:
            data, self._unsent = self._unsent, b""
            if data and self._pacer.held:  # The node throttles text. Here it only keeps its place.
                self._pacer.offer(pacing.text(self._kind, data))
            elif data:
                self._write(self._kind, data)

    def drain(self) -> None:
        """Send all that is buffered or held back."""
        if self._unsent or self._pacer.held:
            with self._shielded(), self._lock:
                self.flush()
                self._pacer.release()

    def publish(self, message_type: str, content: dict[str, Any], at_once: bool = False) -> None:
        """Send a Jupyter message, such as `display_data`."""
        text = json.dumps(content, default=_jsonable)
        if (capture := self.capture.get()) and capture(message_type, json.loads(text)):
            return
        if len(text) > _LARGEST_DISPLAY:
            self.write(
                pair.STDERR, f"[nbcluster: a display of {len(text):,} bytes is too large to send]\n".encode()
            )
            return
        with self._shielded(), self._lock:
            self.address(self._current_tag())
            self.flush()
            data = f"{message_type} {text}".encode() + pair.END_OF_DISPLAY
            self._pacer.offer(pacing.message(pair.DISPLAY, data, message_type, content))
            if at_once:
                self._pacer.release()
            elif self._pacer.held:
                self._drain_soon()


def _jsonable(value: Any) -> Any:
    from jupyter_client.jsonutil import json_default

    return json_default(bytes(value) if isinstance(value, memoryview | bytearray) else value)


class _Bytes(io.RawIOBase):
    def __init__(self, output_pipe: OutputPipe, kind: bytes) -> None:
        self._output_pipe, self._kind = output_pipe, kind

    def write(self, data: Any) -> int:
        self._output_pipe.write(self._kind, bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Stay open, as later tasks in this worker print here too."""


class Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, output_pipe: OutputPipe, fd: int) -> None:
        self._output_pipe, self._fd = output_pipe, fd
        self._kind = pair.STDOUT if fd == 1 else pair.STDERR
        self.name = "stdout" if fd == 1 else "stderr"
        self.buffer = _Bytes(output_pipe, self._kind)

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._output_pipe.write(self._kind, text.encode("utf-8", "backslashreplace"))
        return len(text)

    def flush(self) -> None:
        self._output_pipe.flush()

    def fileno(self) -> int:
        return self._fd

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Stay open, as later tasks in this worker print here too."""
