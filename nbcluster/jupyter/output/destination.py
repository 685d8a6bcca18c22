"""Showing something under one particular cell, from any thread, also after that cell has finished."""

import base64
import json
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from nbcluster.jupyter.output import late_prints, occupancy
from nbcluster.protocol import outputs, steering


class Destination:
    def __init__(self, shell: Any) -> None:
        """The cell that is running now."""
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._publisher = shell.display_pub
        self._kernel = getattr(shell, "kernel", None)
        self._parent = self._kernel.get_parent() if self._kernel else None
        # Versions of ipykernel disagree on whose a thread's print is, but all obey this context.
        self._context = late_prints.context_of(self._parent)
        self.open_lines: dict[str, str] = {}
        """By stream, the label of the copy whose line has not ended."""
        self.occupancy = occupancy.of(self._parent)
        self.on_output: Callable[[str, dict[str, Any]], None] | None = None
        """Hears of each message before it is shown."""
        self.stop_report: steering.StopReport | None = None

    @property
    def session(self) -> str:
        """What tells the page that ran the cell from any other, and from itself after a reload."""
        return str((self._parent or {}).get("header", {}).get("session"))

    @property
    def is_attended(self) -> bool:
        """False under papermill, nbconvert and the like."""
        return not self._parent or bool(self._parent["content"].get("allow_stdin"))

    @property
    def cell_id(self) -> str:
        """It stays the same when the cell is edited and run again. Empty if the front end gives none."""
        return str((self._parent or {}).get("metadata", {}).get("cellId", ""))

    @property
    def is_notebook(self) -> bool:
        """False in a terminal, and under `%%capture`."""
        return bool(self._kernel) and hasattr(self._publisher, "pub_socket")

    def within(self, act: Callable[[], None]) -> None:
        """What it prints goes under the cell."""
        self._context.copy().run(act)

    def write(self, stream: str, text: str) -> None:
        if self.on_output:
            self.on_output("stream", {"name": stream, "text": text})
        try:
            self._context.copy().run(self._streams[stream].write, text)
            if not self._kernel:
                self._streams[stream].flush()
        except ValueError:
            pass  # It was redirected to a file, which has been closed since.

    def show(self, kind: str, content: dict[str, Any]) -> None:
        """`kind` is a Jupyter message type."""
        if self.on_output:
            self.on_output(kind, content)
        if self.is_notebook:
            self.flush()
            self.send(kind, content)
        elif kind in ("display_data", "execute_result"):
            self._publisher.publish(content["data"], content["metadata"])
        elif kind == "error":
            self.write("stderr", "\n".join(content["traceback"]) + "\n")

    def replay(self, saved: tuple[outputs.Output, ...]) -> None:
        for output in saved:
            kind = output["output_type"]
            if kind == "stream":
                self.write(output["name"], output["text"])
            elif kind == "error":
                self.show(kind, {key: output[key] for key in ("ename", "evalue", "traceback")})
            else:
                self.show("display_data", {"data": output["data"], "metadata": output["metadata"]})

    def flush(self) -> None:
        for stream in self._streams.values():
            self.within(stream.flush)

    def send(self, kind: str, content: dict[str, Any], **more: Any) -> None:
        """To the front end, as it is."""
        if kernel := self._kernel:
            kernel.session.send(kernel.iopub_socket, kind, content, parent=self._parent, **more)

    def deliver(self, kind: str, text: str) -> None:
        """Output as a worker sends it."""
        if kind in self._streams:
            self.write(kind, text)
        elif kind == steering.STOP_REPORT:
            self.stop_report = msgspec.json.decode(text, type=steering.StopReport)
        elif kind.startswith("comm_"):
            message = json.loads(text)
            buffers = list(map(base64.b64decode, message["buffers"] or ()))
            self.send(kind, message["content"], metadata=message["metadata"], buffers=buffers)
        else:
            self.show(kind, json.loads(text))


class Labelled:
    """One copy's share of a cell's output."""

    def __init__(self, destination: Destination, label: str) -> None:
        self.whole, self.prefix = destination, f"[{label}] "
        self._in_a_line: set[str] = set()
        self.within = destination.within

    def deliver(self, kind: str, text: str) -> None:
        if kind in ("stdout", "stderr"):
            for line in text.splitlines(keepends=True):
                self._write(kind, line)
        elif kind.startswith("comm_") or kind == steering.STOP_REPORT:
            self.whole.deliver(kind, text)
        else:
            self.show(kind, json.loads(text))

    def _write(self, stream: str, piece: str) -> None:
        """A piece ends any line that another copy has left open, unless it redraws a progress bar."""
        open_lines = self.whole.open_lines
        owner = open_lines.get(stream)
        was_cut_off = stream in self._in_a_line and owner != self.prefix
        is_open = piece[-1] not in "\r\n"
        (self._in_a_line.add if is_open else self._in_a_line.discard)(stream)
        if was_cut_off and piece == "\n":
            return
        if owner != self.prefix and piece != "\r":
            piece = "\n" * bool(owner) + self.prefix + piece
        self.whole.write(stream, piece)
        open_lines[stream] = self.prefix * is_open

    def show(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "display_data":
            self.whole.write("stdout", self.prefix.strip() + "\n")
        self.whole.show(kind, content)
