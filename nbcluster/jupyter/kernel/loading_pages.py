"""Answering a page that loads while a cell runs, and asks for the state of all widgets.

A page that gets no answer in 4 s asks for each widget in turn, and waits for good for any that closes.
"""

import contextlib
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
_CONTROL = "jupyter.widget.control"
_MOST_LOADING, _TRIES = 8, 5


class _ControlComm:
    """All that ipywidgets uses of a comm. A real one would run IPython's hooks beside the running cell."""

    def __init__(self, publish: Callable[..., None], opening: Message) -> None:
        self._publish, self._opening = publish, opening
        self.answer: Callable[[Message], None] = lambda message: None

    def on_msg(self, callback: Callable[[Message], None]) -> None:
        self.answer = callback

    def send(self, data: Message, buffers: Any = None) -> None:
        content = {"comm_id": self._opening["content"]["comm_id"], "data": data}
        self._publish("comm_msg", content, self._opening, buffers=buffers)


class LoadingPages:
    def __init__(self, kernel: Any, publish: Callable[..., None]) -> None:
        self._kernel, self._publish = kernel, publish
        self._comms: dict[str, _ControlComm] = {}
        self.count = 0
        """How often a page has asked."""

    def handler_of(self, message: Message, is_busy: bool) -> Callable[[Message], None] | None:
        """None for a message that is left to the kernel."""
        content = message["content"]
        if message["msg_type"] == "comm_open" and content["target_name"] == _CONTROL:
            self.count += 1
            return self._open if is_busy and _CONTROL in self._kernel.comm_manager.targets else None
        return self._serve if content["comm_id"] in self._comms else None

    def _open(self, message: Message) -> None:
        comm = self._comms[message["content"]["comm_id"]] = _ControlComm(self._publish, message)
        if len(self._comms) > _MOST_LOADING:
            del self._comms[next(iter(self._comms))]
        self._kernel.comm_manager.targets[_CONTROL](comm, message)

    def _serve(self, message: Message) -> None:
        comm_id = message["content"]["comm_id"]
        if message["msg_type"] == "comm_close":
            del self._comms[comm_id]
            return
        for _ in range(_TRIES):
            with contextlib.suppress(RuntimeError):  # The cell made a widget while they were being listed.
                return self._comms[comm_id].answer(message)
