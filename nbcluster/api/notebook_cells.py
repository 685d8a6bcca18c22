"""The notebook's unfinished cells, for the views and buttons that otherwise know only what the head does.

The head has not heard of a background cell that waits for another cell or for its gang. And only the notebook
can stop a cell so that its variables come back.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbcluster.api import session
from nbcluster.protocol.amounts import a_kind, listed
from nbcluster.protocol.states import Status
from nbcluster.protocol.views import TaskInfo


@dataclass(frozen=True)
class NotebookCell:
    name: str
    label: str
    """Such as `In[7]`. It also serves as the id."""
    seconds: float
    reason: str
    is_queued: bool
    """It waits in the notebook, and has not been submitted."""
    is_stopping: bool
    """The user has interrupted or cancelled it."""
    cancel: Callable[[], None]
    """Each call is a press of Stop."""

    @property
    def story(self) -> str:
        return f"Cell {self.name} is queued. {self.reason}".rstrip()

    @property
    def row(self) -> TaskInfo:
        waiting, seconds = Status.WAITING.value, round(self.seconds, 4)
        return TaskInfo(
            self.label, self.name, "cell", waiting, None, None, [], [], False, 0, seconds, self.label
        )


unfinished: Callable[[], list[NotebookCell]] = list
"""Oldest first. The notebook's layer replaces it."""


def peek(expression: str, where: int | str | None = None) -> Any:
    """A copy of an expression's value as it is now, in a background cell that goes on running.

        nbc.peek("history")
        nbc.peek("trainer.state.log_history[-5:]")  # only this part travels
        nbc.peek("loss", 7)                         # in In[7]; also a cell's or a workspace's name

    It is evaluated where its variables are: in the cell that writes them, in their workspace, or else here.
    """
    if not isinstance(expression, str):
        raise TypeError(
            f'peek takes an expression as text, as in nbc.peek("history"), not {a_kind(expression)}.'
        )
    return session.frontend.peek(expression.strip(), where)


def wait_for_stopping() -> None:
    """Until the cells that the user has cancelled have brought back what they have."""
    with session.frontend.waiting_line() as say:
        while stopping := [each.label for each in unfinished() if each.is_stopping]:
            say(f"Waiting for {listed(stopping)} to stop.")
            time.sleep(0.02)


def queued() -> list[NotebookCell]:
    return [each for each in unfinished() if each.is_queued]


def find_queued(subject: str) -> NotebookCell | None:
    return next((each for each in queued() if subject in (each.label, each.name)), None)
