"""Whether a cell's output area is blank, as far as the messages that the kernel has sent to it tell.

Jupyter can wipe an area, but cannot take one output out of it. So only what has an area to itself can leave
no trace.
"""

import os
import threading
import weakref
from typing import Any

from nbcluster.protocol import outputs

lock = threading.RLock()
"""While it is held, the kernel sends nothing to any cell."""


class Occupancy:
    def __init__(self) -> None:
        self.is_blank = True
        self.clears_next = False
        """The next output wipes the area first."""
        self.wipes = 0

    def note(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "clear_output" and content["wait"]:
            self.clears_next = True
        elif kind == "clear_output" or kind in outputs.KINDS:
            self.wipes += kind == "clear_output" or self.clears_next
            self.is_blank, self.clears_next = kind == "clear_output", False
        elif kind == "comm_msg" and _starts_capturing(content["data"]):
            self.is_blank = False  # A wipe would hit that `ipywidgets.Output` instead.


def _starts_capturing(data: Any) -> bool:
    return isinstance(data, dict) and isinstance(data.get("state"), dict) and "msg_id" in data["state"]


_by_request: "weakref.WeakValueDictionary[str | None, Occupancy]" = weakref.WeakValueDictionary()


def _id_of(parent: dict[str, Any] | None) -> str | None:
    """ipykernel passes a whole request, or its header."""
    return parent.get("header", parent).get("msg_id") if parent else None


def of(parent: dict[str, Any] | None) -> Occupancy:
    return _by_request.setdefault(_id_of(parent), Occupancy())


def install(shell: Any) -> None:
    session = getattr(getattr(shell, "kernel", None), "session", None)
    if session is None:
        return
    usual = session.send

    def send(
        stream: Any, msg_or_type: Any, content: Any = None, parent: Any = None, *a: Any, **k: Any
    ) -> Any:
        kind, body, request = msg_or_type, content, parent
        if isinstance(msg_or_type, dict):
            kind, body, request = (msg_or_type.get(key) for key in ("msg_type", "content", "parent_header"))
        with lock:
            if isinstance(body, dict) and (area := _by_request.get(_id_of(request))):
                area.note(kind, body)
            return usual(stream, msg_or_type, content, parent, *a, **k)

    session.send = send
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
