"""Which buttons a row has, and what they do. Only the thread that refreshes the panel calls this."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from ipykernel.kernelbase import Kernel

from nbcluster.api import notebook_cells, session
from nbcluster.client.client import Client
from nbcluster.jupyter.kernel import link
from nbcluster.jupyter.panel import ticker
from nbcluster.jupyter.panel.rows import ButtonLook
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_duration
from nbcluster.protocol.states import Status
from nbcluster.protocol.views import Resident, Snapshot, WorkView

STALE = 5.0
"""A click that is older than this does nothing."""
SAME_CLICK = 1.0
"""A second click within this time is part of the first, and confirms nothing."""
_ASKING, _NOTICE = 10.0, 20.0
_TOOLTIPS = {
    "stack": "Show where its code is now.",
    "cancel": "Cancel all of this row that has not finished.",
    "abort": "It has been told to stop, and goes on. End it; the line under the cell says what that loses.",
    "kill": "End this actor. Its state and its unfinished calls are lost.",
    "remove": "Remove this group, cancelling its tasks and ending its actors.",
    "close": "Fetch what lives only in this workspace, then end it.",
}
_ENDINGS = {"actor": "kill", "group": "remove", "workspace": "close"}
_REASONS = {"kill": "was killed from the panel.", "remove": "Remove was pressed in the panel"}
_CONFIRMED = {*_REASONS, "abort"}
_CANNOT_HEAR = "This kernel hears no click while a cell runs. Its stop button still works."
_CANNOT_CLOSE = "Closing changes the notebook's variables, so it cannot be done while a cell runs."

Target = WorkView | Resident


def _cells_of(target: Target) -> list[notebook_cells.NotebookCell]:
    if not isinstance(target, WorkView) or target.kind != "cell":
        return []
    return [each for each in notebook_cells.unfinished() if target.covers(each.name, "cell", each.label)]


def _actions(target: Target) -> Iterator[str]:
    if isinstance(target, WorkView):
        if target.progress.running:
            yield "stack"
        if target.progress.running or target.progress.waiting:
            cells = _cells_of(target)
            yield "abort" if cells and all(each.is_stopping for each in cells) else "cancel"
    elif target.mine:
        if target.state in (Status.STARTING, Status.ALIVE):
            yield "stack"
        yield _ENDINGS[target.kind]


def key_of(client: Client, view: Target) -> str:
    """Ids of work start again with each cluster."""
    return f"{client.id} {view.id}"


class Buttons:
    def __init__(self, show_stack: Callable[[Target], None]) -> None:
        self._show_stack, self._link = show_stack, link.current()
        self._targets: dict[str, tuple[Client, Target]] = {}
        self._asking = ("", 0.0)
        """The row that waits for a confirmation, and when its button was last pressed."""
        self._notice = ("", 0.0)

    def update(self, client: Client, snapshot: Snapshot) -> None:
        targets: list[Target] = [*snapshot.work, *snapshot.residents]
        self._targets = {key_of(client, each): (client, each) for each in targets}

    def looks(self, key: str) -> list[ButtonLook]:
        return [self._look(key, action) for action in _actions(self._targets[key][1])]

    def _look(self, key: str, action: str) -> ButtonLook:
        if obstacle := self._obstacle(action):
            return ButtonLook(action, "Busy", obstacle, is_enabled=False)
        waited = time.monotonic() - self._asking[1]
        if action in _CONFIRMED and self._asking[0] == key and waited < _ASKING:
            return ButtonLook(action, "Confirm", _TOOLTIPS[action], waited >= SAME_CLICK, is_asking=True)
        return ButtonLook(action, action.capitalize(), _TOOLTIPS[action])

    def _obstacle(self, action: str) -> str:
        if not self._link.hears_now:
            return _CANNOT_HEAR
        return _CANNOT_CLOSE if action == "close" and self._link.is_busy else ""

    @property
    def notice(self) -> str:
        text, until = self._notice
        return text if time.monotonic() < until else ""

    def _say(self, text: str) -> None:
        self._notice = text, time.monotonic() + _NOTICE

    def _is_fresh(self, action: str, made_at: float) -> bool:
        age = time.monotonic() - made_at
        if age > STALE:
            self._say(
                f"A click on {action.capitalize()} took {show_duration(int(age))} to arrive, so it did "
                "nothing. Press it again if you still want that."
            )
        return age <= STALE

    def click(self, key: str, action: str, made_at: float) -> None:
        client, target = self._targets[key]
        if not self._is_fresh(action, made_at):
            return
        self._say("")
        if action == "stack":
            self._show_stack(target)
        elif action == "cancel":
            self._cancel(client, target)
        elif action == "close":
            # On the kernel's own thread, as it must not run beside a cell.
            kernel: Any = Kernel.instance()
            kernel.io_loop.add_callback(self._close, target.name, made_at)
        elif self._asking[0] == key and SAME_CLICK <= made_at - self._asking[1] < _ASKING + SAME_CLICK:
            self._end(client, target, action)
        else:
            self._asking = key, made_at  # These cannot be undone.

    def _cancel(self, client: Client, target: Target) -> None:
        cells = _cells_of(target)
        for cell in reversed(cells):
            if not cell.is_stopping:  # Only Abort goes further.
                cell.cancel()
        if not cells:
            client.send(m.Cancel(target.id))

    def _end(self, client: Client, target: Target, action: str) -> None:
        if action == "abort":
            self._asking = "", 0.0
            for cell in _cells_of(target):
                cell.cancel()
        else:
            client.send(m.End(target.id, _REASONS[action]))

    def _close(self, name: str, made_at: float) -> None:
        try:
            if self._link.is_busy:  # A cell that awaits lets the kernel's loop run.
                self._say(_CANNOT_CLOSE)
            elif self._is_fresh("close", made_at):
                session.frontend.close_workspace(name)
        except Exception as error:
            self._say(str(error) or repr(error))
        ticker.wake()
