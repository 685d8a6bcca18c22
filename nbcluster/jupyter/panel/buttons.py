"""What the Cancel, Kill, Remove and Close buttons do. Clicks may arrive on any thread."""

import time
from collections.abc import Iterator

from ipykernel.kernelbase import Kernel

from nbcluster.api import session
from nbcluster.client.client import Client
from nbcluster.jupyter.panel import ticker
from nbcluster.protocol import messages as m
from nbcluster.protocol.views import Resident, Snapshot, WorkView

_ASKING, _NOTICE = 5.0, 20.0
_WORDS = {
    "actor": ("Kill", "End this actor. Its state and its unfinished calls are lost."),
    "group": ("Remove", "Remove this group, cancelling its tasks and ending its actors."),
    "workspace": ("Close", "Fetch what lives only in this workspace, then end it."),
}
_CANCEL = ("Cancel", "Cancel all of this row that has not finished.")


def _targets(snapshot: Snapshot) -> Iterator[WorkView | Resident]:
    yield from (each for each in snapshot.work if each.progress.running or each.progress.waiting)
    yield from (each for each in snapshot.residents if each.mine)


def key_of(client: Client, view: WorkView | Resident) -> str:
    """Ids of work start again with each cluster."""
    return f"{client.id} {view.id}"


class Buttons:
    def __init__(self) -> None:
        self._targets: dict[str, tuple[Client, WorkView | Resident]] = {}
        self._asking = ("", 0.0)
        self._notice = ("", 0.0)

    def update(self, client: Client, snapshot: Snapshot) -> None:
        self._targets = {key_of(client, each): (client, each) for each in _targets(snapshot)}

    def describe(self, key: str) -> tuple[str, str, bool]:
        """A row's label and tooltip, empty if it has no button, and whether it waits for a second click."""
        if key not in self._targets:
            return "", "", False
        target = self._targets[key][1]
        label, tooltip = _WORDS[target.kind] if isinstance(target, Resident) else _CANCEL
        is_asking = self._is_asking(key)
        return "Confirm" if is_asking else label, tooltip, is_asking

    @property
    def notice(self) -> str:
        text, until = self._notice
        return text if time.monotonic() < until else ""

    def _is_asking(self, key: str) -> bool:
        return self._asking[0] == key and time.monotonic() < self._asking[1]

    def click(self, key: str) -> None:
        client, target = self._targets.get(key, (None, None))
        if client is None or target is None:
            return
        if isinstance(target, WorkView):
            client.send(m.Cancel(target.id))
        elif target.kind == "workspace":
            self._notice = f"Workspace {target.name} closes as soon as the kernel is free.", float("inf")
            # It changes the notebook's variables, so it must not run beside a cell.
            Kernel.instance().io_loop.add_callback(self._close, target.name)
        elif not self._is_asking(key):
            self._asking = key, time.monotonic() + _ASKING  # These cannot be undone.
        elif target.kind == "actor":
            client.send(m.End(target.id, "was killed from the panel."))
        else:
            client.send(m.End(target.id, "Remove was pressed in the panel"))
        ticker.wake()

    def _close(self, name: str) -> None:
        try:
            session.frontend.close_workspace(name)
            self._notice = "", 0.0
        except Exception as error:
            self._notice = str(error) or repr(error), time.monotonic() + _NOTICE
        ticker.wake()
