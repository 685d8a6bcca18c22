"""Reading what a worker prints, and passing it on at a rate that a notebook can take."""

import codecs
import fcntl
import logging
import os
import time
from collections.abc import Callable

from nbcluster.protocol import messages as m
from nbcluster.protocol.throttle import Throttle
from nbcluster.transport import pair

log = logging.getLogger("nbcluster")
_STREAMS = {pair.RAW: "stdout", pair.STDOUT: "stdout", pair.STDERR: "stderr"}
_READ = 256 * 1024


class OutputReader:
    def __init__(self, send: Callable[[m.Message], None]) -> None:
        self._send = send
        (self.out, out), (self.err, err) = os.pipe(), os.pipe()
        self.write_ends = (out, err)
        for fd in (self.out, self.err):
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_NONBLOCK)
        self.actor = ""
        self.last_words = ""
        """The end of its raw standard error: what a crash or a failed start left behind."""
        self.holding = False
        self._tag = ""
        self._unfinished = b""
        self._display = bytearray()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("replace") for name in ("stdout", "stderr")}
        self._throttles = {name: Throttle(time.monotonic()) for name in ("stdout", "stderr")}

    def read(self, fd: int) -> bool:
        """False at the end of the file."""
        try:
            data = os.read(fd, _READ)
        except BlockingIOError:
            return True
        if fd == self.err:
            self.last_words = (self.last_words + data[-2000:].decode(errors="replace"))[-2000:]
            self._text("stderr", data)
            return bool(data)
        parts, self._unfinished = pair.split_output(self._unfinished + data)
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
        self._display += body
        if kind == pair.DISPLAY:
            self.release()
            message_type, _, content = self._display.decode(errors="replace").partition(" ")
            self._display = bytearray()
            self._send(m.Output(self._tag, message_type, content, self.actor))

    def _text(self, stream: str, data: bytes | bytearray) -> None:
        if data:
            throttle = self._throttles[stream]
            self._emit(stream, throttle.admit(self._decoders[stream].decode(data), time.monotonic()))
            self.holding = self.holding or throttle.holding_since is not None

    def _emit(self, stream: str, text: str) -> None:
        if text and self._tag:
            self._send(m.Output(self._tag, stream, text, self.actor))
        elif text:
            log.info("a worker printed: %s", text.rstrip()[-2000:])

    def release(self, held_before: float = float("inf")) -> None:
        """Pass on the end of what came too fast."""
        if self.holding:
            for stream, throttle in self._throttles.items():
                if throttle.holding_since is not None and throttle.holding_since < held_before:
                    self._emit(stream, throttle.release())
            self.holding = any(throttle.holding_since is not None for throttle in self._throttles.values())

    def close(self) -> None:
        self.release()
        os.close(self.out)
        os.close(self.err)
