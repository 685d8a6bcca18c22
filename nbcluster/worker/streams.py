"""`sys.stdout` and `sys.stderr` in a worker: text goes to the cell that submitted the work."""

import io
import json
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from nbcluster.transport import pair

_LARGEST_DISPLAY = 32 * 1024 * 1024
_FLUSH_DELAY = 0.1
"""The most seconds for which text is buffered."""
_FLOOD_LINES = 200
"""With more lines than this in one `_FLUSH_DELAY`, lines are sent in batches."""


class OutputPipe:
    """The worker's end of its output pipe."""

    def __init__(self, current_tag: Callable[[], str]) -> None:
        self._fd = os.dup(1)  # User code may point descriptor 1 elsewhere.
        self._current_tag = current_tag
        self._tag = ""
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._kind = pair.STDOUT
        self._timer: threading.Timer | None = None
        self._counted_from, self._lines = 0.0, 0
        self.unsent = b""

    def address(self, tag: str) -> None:
        """Say whose the following output is, C code's and subprocesses' included."""
        if tag != self._tag:
            with self._lock:
                self.flush()
                self._tag = tag
                pair.write_output(self._fd, pair.TAG, tag.encode())

    def write(self, kind: bytes, data: bytes) -> None:
        with self._lock:
            self.address(self._current_tag())
            if kind != self._kind:
                self.flush()
                self._kind = kind
            self.unsent += data
            # Whole lines go together, so that those of two workers are not mixed.
            ends_line = b"\n" in data or b"\r" in data
            if len(self.unsent) > 4000 or (ends_line and (len(self.unsent) > 3000 or not self._is_flood())):
                self.flush()
            elif self._timer is None:
                self._timer = threading.Timer(_FLUSH_DELAY, self._flush_late)
                self._timer.daemon = True
                self._timer.start()

    def _is_flood(self) -> bool:
        """Counts a line. In a flood, a write for each would slow the code down several times."""
        now = time.monotonic()
        if now > self._counted_from + _FLUSH_DELAY:
            self._counted_from, self._lines = now, 0
        self._lines += 1
        return self._lines > _FLOOD_LINES

    def _flush_late(self) -> None:
        self._timer = None
        self.flush()

    def flush(self) -> None:
        with self._lock:
            data, self.unsent = self.unsent, b""
            if data:
                pair.write_output(self._fd, self._kind, data)

    def publish(self, message_type: str, content: dict[str, Any]) -> None:
        """Send a Jupyter message, such as `display_data`."""
        text = json.dumps(content, default=_jsonable)
        if len(text) > _LARGEST_DISPLAY:
            self.write(
                pair.STDERR, f"[nbcluster: a display of {len(text):,} bytes is too large to send]\n".encode()
            )
            return
        with self._lock:
            self.address(self._current_tag())
            self.flush()
            pair.write_output(self._fd, pair.DISPLAY, f"{message_type} {text}".encode())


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
