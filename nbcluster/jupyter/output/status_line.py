"""One quiet line under a cell, which is updated in place and keeps out of the way of the cell's output."""

import html
import uuid
from typing import Any

from nbcluster.jupyter.output import occupancy
from nbcluster.jupyter.output.destination import Destination


def bundle(text: str, share: float | None = None) -> dict[str, Any]:
    bar = "" if share is None else f'<progress value="{share:.3f}"></progress> '
    style = "color:var(--jp-content-font-color2,gray);font-size:0.9em"
    markup = f'<span class="tex2jax_ignore" style="{style}">{bar}{html.escape(text)}</span>'
    return {"text/plain": text, "text/html": markup} if text else {}


class StatusLine:
    """In a blank area it leaves no trace: the cell's first output wipes it, or else its own end does."""

    def __init__(self, destination: Destination) -> None:
        self._destination, self._area = destination, destination.occupancy
        self.text = ""
        self._id = ""
        self._wipes = 0
        """How often the area had been wiped when the line was put there."""
        self._is_alone = False
        self._said: set[str] = set()

    @property
    def _is_there(self) -> bool:
        return bool(self._id) and self._wipes == self._area.wipes

    def say(self, text: str, share: float | None = None, is_routine: bool = False) -> None:
        """`share` adds a progress bar. What is routine is not worth a place among other output."""
        if text == self.text and (self._is_there or not text):
            return
        self.text = text
        if not self._destination.is_notebook:
            return self._print(text)
        self._destination.flush()
        with occupancy.lock:
            if not self._is_there:
                if not text or (is_routine and not self._area.is_blank):
                    return
                self._place(alone=self._area.is_blank)
            if text or not self._is_alone:
                self._publish("update_display_data", bundle(text, share))
            else:
                self._destination.send("clear_output", {"wait": False})

    def _print(self, text: str) -> None:
        topic = text.translate(dict.fromkeys(map(ord, "0123456789.")))
        if text and topic not in self._said and len(self._said) < 5:
            self._said.add(topic)
            self._destination.write("stderr", f"nbcluster: {text}\n")

    def _place(self, alone: bool) -> None:
        """It starts empty, so that tools which compare outputs see the same on any machine, fast or slow."""
        self._id, self._is_alone = uuid.uuid4().hex, alone
        self._publish("display_data", {})
        self._wipes = self._area.wipes
        if alone:
            self._destination.send("clear_output", {"wait": True})
            self._area.is_blank = True

    def _publish(self, kind: str, data: dict[str, Any]) -> None:
        self._destination.send(kind, {"data": data, "metadata": {}, "transient": {"display_id": self._id}})

    def __enter__(self) -> "StatusLine":
        return self

    def __exit__(self, *_: object) -> None:
        self.say("")
