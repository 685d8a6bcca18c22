"""Background cells that wait in the notebook, for another cell or for their gang.

The head has not heard of them, so every view of waiting work adds them to what it says.
"""

from collections.abc import Callable
from dataclasses import dataclass

from nbcluster.protocol.states import Status
from nbcluster.protocol.views import TaskInfo


@dataclass(frozen=True)
class QueuedCell:
    name: str
    label: str
    """Such as `In[7]`. It also serves as the id."""
    seconds: float
    reason: str
    cancel: Callable[[], None]

    @property
    def story(self) -> str:
        return f"Cell {self.name} is queued. {self.reason}".rstrip()

    @property
    def row(self) -> TaskInfo:
        waiting, seconds = Status.WAITING.value, round(self.seconds, 4)
        return TaskInfo(
            self.label, self.name, "cell", waiting, None, None, [], [], False, 0, seconds, self.label
        )


listing: Callable[[], list[QueuedCell]] = list
"""Oldest first. The notebook's layer replaces it."""


def find(subject: str) -> QueuedCell | None:
    return next((each for each in listing() if subject in (each.label, each.name)), None)
