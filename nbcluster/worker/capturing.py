"""`with out:` for an `ipywidgets.Output` in a worker.

Locally the front end diverts a cell's messages into the widget, which works only while it waits for that
cell. Here the widget's `outputs` are set instead, which also works in a callback and in the background.
"""

import threading
from contextvars import ContextVar, Token
from types import ModuleType
from typing import Any

from nbcluster.protocol import outputs
from nbcluster.worker.streams import OutputPipe

_DELAY = 0.1
_entered: ContextVar[tuple[Token[Any], ...]] = ContextVar("nbcluster_entered", default=())


class _Capture:
    def __init__(self, widget: Any) -> None:
        self._widget, self._area = widget, outputs.OutputArea()
        self._lock = threading.RLock()
        self._is_due = False

    def take(self, kind: str, content: dict[str, Any]) -> bool:
        if kind not in (*outputs.KINDS, "clear_output", "update_display_data"):
            return False
        with self._lock:
            if self._widget.outputs is not self._area.outputs:  # The user's code has set them.
                self._area = outputs.OutputArea(self._widget.outputs)
            self._area.take(kind, content)
            # Setting the trait would send all of them again for each line that is printed.
            self._widget._trait_values["outputs"] = self._area.outputs
            if not self._is_due:
                self._is_due = True
                timer = threading.Timer(_DELAY, self.send)
                timer.name, timer.daemon = "nbcluster-output", True
                timer.start()
        return kind != "update_display_data"  # That display may be outside the widget.

    def send(self) -> None:
        with self._lock:
            if self._is_due:
                self._is_due = False
                self._widget.send_state("outputs")


def install(shell: Any, output_pipe: OutputPipe, module: ModuleType) -> None:
    def enter(widget: Any) -> None:
        capture = vars(widget).setdefault("_nbcluster_capture", _Capture(widget))
        _entered.set((*_entered.get(), output_pipe.capture.set(capture.take)))

    def leave(widget: Any, kind: Any, error: Any, tb: Any) -> bool:
        """As locally, an error is shown in the widget, and goes no further."""
        is_shown = isinstance(error, Exception)
        try:
            if is_shown:
                shell.showtraceback((kind, error, tb), tb_offset=0)
        finally:
            *outer, token = _entered.get()
            _entered.set(tuple(outer))
            output_pipe.capture.reset(token)
        widget._nbcluster_capture.send()
        return is_shown

    module.Output.__enter__, module.Output.__exit__ = enter, leave
