"""Reading what a worker prints, and passing it on at a rate that a notebook can take."""

import codecs
import logging
import os
import time
from collections.abc import Callable

from nbcluster.protocol import messages as m
from nbcluster.protocol.throttle import Throttle
from nbcluster.transport import pair

log = logging.getLogger("nbcluster")
_STREAMS = {pair.RAW: "stdout", pair.STDOUT: "stdout", pair.STDERR: "stderr"}
_READ_SIZE = 256 * 1024


class OutputReader:
    def __init__(self, out: int, err: int, send: Callable[[m.Message], None]) -> None:
        """`out` and `err` are the read ends of the worker's standard output and standard error."""
        self.out, self.err, self._send = out, err, send
        for fd in (out, err):
            os.set_blocking(fd, False)
        self.actor = ""
        self.stderr_tail = ""
        """The end of its raw standard error: what a crash or a failed start left behind."""
        self._holding = False
        self._tag = ""
        self._partial_frame = b""
        self._display = bytearray()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("replace") for name in ("stdout", "stderr")}
        self._throttles = {name: Throttle(time.monotonic()) for name in ("stdout", "stderr")}

    def read(self, fd: int) -> bool:
        """Pass on what one of the two pipes holds. False once that pipe has closed."""
        try:
            data = os.read(fd, _READ_SIZE)
        except BlockingIOError:
            return True
        if fd == self.err:
            self.stderr_tail = (self.stderr_tail + data[-2000:].decode(errors="replace"))[-2000:]
            self._text("stderr", data)
            return bool(data)
        parts, self._partial_frame = pair.split_output(self._partial_frame + data)
        stream, run = "", bytearray()
        for kind, body in parts:
            if _STREAMS.get(kind) != stream:
                self._text(stream, run)
                stream, run = _STREAMS.get(kind, ""), bytearray()
            if stream:
                run += body
            else:
                self._frame(kind, body)
        self._text(stream, run)
        return bool(data)

    def _frame(self, kind: bytes, body: bytes) -> None:
        if kind == pair.TAG:
            self.release()
            self._tag = body.decode(errors="replace")
            return
        if kind == pair.DISPLAY:
            self._display = bytearray()
        self._display += body
        if body.endswith(pair.END_OF_DISPLAY):
            self.release()
            message_type, _, content = self._display.decode(errors="replace").partition(" ")
            self._display = bytearray()
            self._send(m.Output(self._tag, message_type, content, self.actor))

    def _text(self, stream: str, data: bytes | bytearray) -> None:
        if data:
            throttle = self._throttles[stream]
            self._emit(stream, throttle.admit(self._decoders[stream].decode(data), time.monotonic()))
            self._holding = self._holding or throttle.holding_since is not None

    def _emit(self, stream: str, text: str) -> None:
        if text and self._tag:
            self._send(m.Output(self._tag, stream, text, self.actor))
        elif text:
            log.info("a worker printed: %s", text.rstrip()[-2000:])

    def release(self, held_before: float = float("inf")) -> None:
        """Pass on the output that the throttles have held back since before that time."""
        if self._holding:
            for stream, throttle in self._throttles.items():
                if throttle.holding_since is not None and throttle.holding_since < held_before:
                    self._emit(stream, throttle.release())
            self._holding = any(throttle.holding_since is not None for throttle in self._throttles.values())
