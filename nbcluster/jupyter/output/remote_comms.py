"""The kernel's end of the widgets that live in workers: what a front end sends them is passed on."""

import contextlib
import json
import pickle
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from nbcluster.api import session
from nbcluster.errors import ClusterLostError
from nbcluster.jupyter.kernel import link
from nbcluster.jupyter.output.destination import Destination
from nbcluster.jupyter.output.widget_states import WidgetStates
from nbcluster.protocol import steering

_ORPHAN = "This widget no longer works, as the process that made it has ended. Run its cell again."


class CommMessage(NamedTuple):
    worker: str
    pickled: bytes
    destination: Destination
    """The cell that made the widget."""


class RemoteComm:
    """All that the kernel's comm manager needs of a comm."""

    target_name = "nbcluster.remote"
    """A page that loads asks every `jupyter.widget` for its state, and would wait for a dead worker's."""

    def __init__(self, owner: "RemoteComms", worker: str, destination: Destination) -> None:
        self._owner, self.worker, self._destination = owner, worker, destination

    def message_from(self, msg: dict[str, Any]) -> CommMessage:
        plain = {"content": msg["content"], "buffers": list(map(bytes, msg.get("buffers") or ()))}
        return CommMessage(self.worker, pickle.dumps(plain), self._destination)

    def handle_msg(self, msg: dict[str, Any]) -> None:
        self._owner.on_message(self.message_from(msg))

    def goes_at_once(self, msg: dict[str, Any]) -> bool:
        return msg["msg_type"] == "comm_msg" and not self._owner.waits_for_kernel(self.worker)

    def pass_on(self, msg: dict[str, Any]) -> None:
        self._owner.pass_to_worker(self.message_from(msg))

    def handle_close(self, msg: dict[str, Any]) -> None:
        """A page closes its comms when it is left, and the widget lives on."""


class RemoteComms:
    def __init__(self, shell: Any) -> None:
        manager = getattr(getattr(shell, "kernel", None), "comm_manager", None)
        self._comms: dict[str, Any] = manager.comms if manager else {}
        self._states = WidgetStates(manager)
        self._link = link.of(shell)
        self._in_doubt: set[str] = set()
        """Workers that have yet to confirm a message, or are known to have ended."""
        self.waits_for_kernel: Callable[[str], bool] = lambda worker: False
        """Whether a message for this worker goes to `on_message` instead, when the kernel is free."""
        self.on_message: Callable[[CommMessage], None] = self.pass_to_worker

    def pass_to_worker(self, message: CommMessage) -> None:
        """Any thread may call it, also while a cell runs."""
        query, active = steering.CommMessage(message.pickled), session.active
        receipt = active.client.replies.ask_peer(message.worker, query) if active else None
        if message.worker not in self._in_doubt:
            self._in_doubt.add(message.worker)
            args = message, receipt
            threading.Thread(
                target=self._await_receipt, args=args, name="nbcluster-widget", daemon=True
            ).start()

    def _await_receipt(self, message: CommMessage, receipt: Callable[[None], object] | None) -> None:
        with contextlib.suppress(LookupError, ClusterLostError):
            if receipt:
                receipt(None)
                return self._in_doubt.discard(message.worker)
        message.destination.write("stderr", f"nbcluster: {_ORPHAN}\n")

    def note(self, kind: str, text: str, destination: Destination) -> None:
        """A worker's message, on its way to the front end."""
        message = json.loads(text)
        comm_id = message["content"]["comm_id"]
        self._states.note(kind, message)
        if kind == "comm_open":
            comm = self._comms[comm_id] = RemoteComm(self, message["worker"], destination)
            self._link.listen(comm_id, comm.pass_on, comm.goes_at_once)
        elif kind == "comm_close":
            self._link.forget(comm_id)
            self._comms.pop(comm_id, None)
