"""Showing something under one particular cell, from any thread, also after that cell has finished."""

import base64
import html
import json
import sys
import uuid
from collections.abc import Callable
from typing import Any

from nbcluster.jupyter.output import late_prints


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

    @property
    def is_notebook(self) -> bool:
        """False in a terminal, and under `%%capture`."""
        return bool(self._kernel) and hasattr(self._publisher, "pub_socket")

    def within(self, act: Callable[[], None]) -> None:
        """What it prints goes under the cell."""
        self._context.copy().run(act)

    def write(self, stream: str, text: str) -> None:
        try:
            self._context.copy().run(self._streams[stream].write, text)
            if not self._kernel:
                self._streams[stream].flush()
        except ValueError:
            pass  # It was redirected to a file, which has been closed since.

    def show(self, kind: str, content: dict[str, Any]) -> None:
        """`kind` is a Jupyter message type."""
        if self.is_notebook:
            for stream in self._streams.values():
                self.within(stream.flush)
            self._send(kind, content)
        elif kind in ("display_data", "execute_result"):
            self._publisher.publish(content["data"], content["metadata"])
        elif kind == "error":
            self.write("stderr", "\n".join(content["traceback"]) + "\n")

    def _send(self, kind: str, content: dict[str, Any], **more: Any) -> None:
        if kernel := self._kernel:
            kernel.session.send(kernel.iopub_socket, kind, content, parent=self._parent, **more)

    def deliver(self, kind: str, text: str) -> None:
        """Output as a worker sends it."""
        if kind in self._streams:
            self.write(kind, text)
        elif kind.startswith("comm_"):
            message = json.loads(text)
            buffers = list(map(base64.b64decode, message["buffers"] or ()))
            self._send(kind, message["content"], metadata=message["metadata"], buffers=buffers)
        else:
            self.show(kind, json.loads(text))


class Labelled:
    """One copy's share of a cell's output."""

    def __init__(self, destination: Destination, label: str) -> None:
        self._destination, self._prefix = destination, f"[{label}] "
        self._in_a_line: set[str] = set()
        self.within = destination.within

    def deliver(self, kind: str, text: str) -> None:
        if kind in ("stdout", "stderr"):
            for line in text.splitlines(keepends=True):
                self._write(kind, line)
        elif kind.startswith("comm_"):
            self._destination.deliver(kind, text)
        else:
            self.show(kind, json.loads(text))

    def _write(self, stream: str, piece: str) -> None:
        """A piece ends any line that another copy has left open, unless it redraws a progress bar."""
        open_lines = self._destination.open_lines
        owner = open_lines.get(stream)
        was_cut_off = stream in self._in_a_line and owner != self._prefix
        is_open = piece[-1] not in "\r\n"
        (self._in_a_line.add if is_open else self._in_a_line.discard)(stream)
        if was_cut_off and piece == "\n":
            return
        if owner != self._prefix and piece != "\r":
            piece = "\n" * bool(owner) + self._prefix + piece
        self._destination.write(stream, piece)
        open_lines[stream] = self._prefix * is_open

    def show(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "display_data":
            self._destination.write("stdout", self._prefix.strip() + "\n")
        self._destination.show(kind, content)


class StatusLine:
    """One quiet line that is updated in place. It takes no room until it has something to say."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._id = ""
        self.text = ""
        self._said: set[str] = set()

    def say(self, text: str, share: float | None = None) -> None:
        """`share` adds a progress bar."""
        if text == self.text:
            return
        self.text = text
        if not self._destination.is_notebook:
            topic = text.translate(dict.fromkeys(map(ord, "0123456789.")))
            if text and topic not in self._said and len(self._said) < 5:
                self._said.add(topic)
                self._destination.write("stderr", f"nbcluster: {text}\n")
            return
        if not self._id:
            # It starts empty, so that tools which compare outputs see the same on a slow machine as on a
            # fast one.
            self._id = uuid.uuid4().hex
            self._publish("display_data", {})
        bar = "" if share is None else f'<progress value="{share:.3f}"></progress> '
        style = "color:var(--jp-content-font-color2,gray);font-size:0.9em"
        markup = f'<span class="tex2jax_ignore" style="{style}">{bar}{html.escape(text)}</span>'
        self._publish("update_display_data", {"text/plain": text, "text/html": markup} if text else {})

    def _publish(self, kind: str, data: dict[str, str]) -> None:
        self._destination.show(kind, {"data": data, "metadata": {}, "transient": {"display_id": self._id}})

    def __enter__(self) -> "StatusLine":
        return self

    def __exit__(self, *_: object) -> None:
        self.say("")
