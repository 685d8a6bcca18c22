"""The states that the head tells its clients about, and the check of any change of state against its table.

The states' values are the words that users see. The rows of listings carry them as plain strings, so that a
row which a user has stored or put in a DataFrame holds nothing of ours. A member equals its word, so our code
compares a row's state with a member.
"""

from collections.abc import Mapping, Set
from enum import Enum
from typing import TypeVar

State = TypeVar("State", bound=Enum)


class IllegalTransition(AssertionError):
    """Raised with the old and the new state. It is a fault in nbcluster, never a user's or a peer's."""

    def __str__(self) -> str:
        old, new = (f"{type(state).__name__}.{state.name}" for state in self.args)
        return f"{old} cannot change to {new}"


def checked_transition(table: Mapping[State, Set[State]], old: State, new: State) -> State:
    """Return `new`, if the table lets `old` change to it."""
    if new not in table[old]:
        raise IllegalTransition(old, new)
    return new


class StrEnum(str, Enum):
    """A member prints as its value, as with the standard library's `StrEnum`, which Python 3.10 lacks."""

    __str__ = str.__str__


class ActorState(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"
    """It has a worker, which runs its constructor."""
    ALIVE = "alive"
    RESTARTING = "restarting"
    """Its process was lost, and it waits for resources again."""
    DEAD = "dead"


class GroupState(StrEnum):
    WAITING = "waiting"
    READY = "ready"
    REMOVED = "removed"


class NodeState(StrEnum):
    READY = "ready"
    PREPARING = "preparing"
    """It runs `on_join` functions, and takes no other work until they have ended."""
    DRAINING = "draining"
    LOST = "lost"


class WorkerStatus(StrEnum):
    """How a worker process stands, as `workers` lists it."""

    SPARE = "spare"
    BUSY = "busy"
    IDLE = "idle"
    STOPPING = "stopping"


class Status(StrEnum):
    """How a task, an actor or a group stands, as `why` reports it."""

    WAITING = "waiting"

    # Only a task has these.
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"
    """It gave a value, whose only copy has since gone with its node."""

    # Only an actor has these.
    STARTING = "starting"
    ALIVE = "alive"
    RESTARTING = "restarting"
    DEAD = "dead"

    # Only a group has these.
    READY = "ready"
    REMOVED = "removed"

    UNKNOWN = "unknown"
    """The head has never heard of it, or has forgotten it."""
