"""The states of the scheduler's records, and every change of state that is allowed.

Each kind of record has one enum and one table, which gives the states that may follow each state. Only
`transition` assigns a record's state. The enums that clients see too are in `protocol/states.py`.
"""

from collections.abc import Mapping, Set
from typing import Any, Protocol, TypeVar

from nbcluster.protocol.states import ActorState, GroupState, IllegalTransition, NodeState, StrEnum


class TaskState(StrEnum):
    NEEDS_INPUTS = "needs inputs"
    QUEUED = "queued"
    SENT = "sent"
    """A worker has it. It runs, or was sent ahead and waits behind the task that does."""
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class LeaseState(StrEnum):
    OPEN = "open"
    KILLING = "killing"
    """Its node was told to kill the worker. The resources stay granted until the worker has gone."""
    RELEASED = "released"


class PoolState(StrEnum):
    ACTIVE = "active"
    REMOVED = "removed"


# Before Python 3.12, looking a member up on its enum is several times slower than reading a global. These
# are read many times for each task, so the scheduler uses them by their bare names.
NEEDS_INPUTS = TaskState.NEEDS_INPUTS
QUEUED = TaskState.QUEUED
SENT = TaskState.SENT
DONE = TaskState.DONE
FAILED = TaskState.FAILED
CANCELLED = TaskState.CANCELLED
ENDED = frozenset({DONE, FAILED, CANCELLED})

TASK_TRANSITIONS: Mapping[TaskState, Set[TaskState]] = {
    NEEDS_INPUTS: {QUEUED, FAILED, CANCELLED},
    # The making of a placement group needs no worker, so it is done straight from the queue.
    QUEUED: {SENT, DONE, FAILED, CANCELLED},
    # A task is queued again when it is recalled before it starts, and when it is retried.
    # It needs inputs again when one of them was lost, and is being computed anew.
    SENT: {NEEDS_INPUTS, QUEUED, DONE, FAILED, CANCELLED},
    DONE: set(),
    FAILED: set(),
    CANCELLED: set(),
}

ACTOR_TRANSITIONS: Mapping[ActorState, Set[ActorState]] = {
    ActorState.WAITING: {ActorState.STARTING, ActorState.DEAD},
    ActorState.STARTING: {ActorState.ALIVE, ActorState.RESTARTING, ActorState.DEAD},
    ActorState.ALIVE: {ActorState.RESTARTING, ActorState.DEAD},
    ActorState.RESTARTING: {ActorState.STARTING, ActorState.DEAD},
    ActorState.DEAD: set(),
}

GROUP_TRANSITIONS: Mapping[GroupState, Set[GroupState]] = {
    GroupState.WAITING: {GroupState.READY, GroupState.REMOVED},
    # A group waits again when it loses a node.
    GroupState.READY: {GroupState.WAITING, GroupState.REMOVED},
    GroupState.REMOVED: set(),
}

NODE_TRANSITIONS: Mapping[NodeState, Set[NodeState]] = {
    NodeState.READY: {NodeState.PREPARING, NodeState.DRAINING, NodeState.LOST},
    NodeState.PREPARING: {NodeState.READY, NodeState.DRAINING, NodeState.LOST},
    NodeState.DRAINING: {NodeState.LOST},
    NodeState.LOST: set(),
}

LEASE_TRANSITIONS: Mapping[LeaseState, Set[LeaseState]] = {
    LeaseState.OPEN: {LeaseState.KILLING, LeaseState.RELEASED},
    LeaseState.KILLING: {LeaseState.RELEASED},
    LeaseState.RELEASED: set(),
}

POOL_TRANSITIONS: Mapping[PoolState, Set[PoolState]] = {
    PoolState.ACTIVE: {PoolState.REMOVED},
    PoolState.REMOVED: set(),
}

TABLES: Mapping[type[StrEnum], Mapping[Any, Set[StrEnum]]] = {
    TaskState: TASK_TRANSITIONS,
    ActorState: ACTOR_TRANSITIONS,
    GroupState: GROUP_TRANSITIONS,
    NodeState: NODE_TRANSITIONS,
    LeaseState: LEASE_TRANSITIONS,
    PoolState: POOL_TRANSITIONS,
}

S = TypeVar("S", bound=StrEnum)


class HasState(Protocol[S]):
    state: S


def transition(record: HasState[S], new: S) -> None:
    # This runs several times for each task, so it saves the call to `checked_transition`.
    if new not in TABLES[type(new)][record.state]:
        raise IllegalTransition(record.state, new)
    record.state = new
