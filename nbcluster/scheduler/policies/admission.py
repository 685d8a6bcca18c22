"""Whether a task may start in one place now. Dispatching and `why` both ask here, so they cannot disagree."""

from enum import Enum, auto

from nbcluster.protocol.states import NodeState
from nbcluster.scheduler.policies import placement, starvation, worker_limits
from nbcluster.scheduler.state.records import Capacity, SchedulingClass, Task
from nbcluster.scheduler.state.resources import Grant
from nbcluster.scheduler.state.scheduler_state import SchedulerState


class Obstacle(Enum):
    """What can keep a task out of a place, other than a resource that is short."""

    NODE_NOT_READY = auto()
    MAX_WORKERS = auto()
    """The node has as many workers as its `max_workers` allows."""
    WORKER_LIMIT = auto()
    """The task's scheduling class has as many workers there as `worker_limits` allows."""
    RESERVATION = auto()
    """What is free is kept back for a starved request."""


def try_fit(
    state: SchedulerState, sched_class: SchedulingClass, task: Task, capacity: Capacity
) -> Grant | Obstacle | str:
    """The grant, or an obstacle, or the name of the resource that is short."""
    node, request = capacity.node, sched_class.request
    # A new node runs only its `on_join` functions, one at a time, in the order that they were added.
    open_to_it = node.state is NodeState.READY or task.id == next(iter(node.preparing), None)
    if not open_to_it and not (node.alive and capacity.is_bundle):
        return Obstacle.NODE_NOT_READY
    grant = capacity.fit(request, sched_class.default_cpus)
    if isinstance(grant, str):
        return grant
    if not placement.has_worker_room(node, request):
        return Obstacle.MAX_WORKERS
    if worker_limits.is_at_limit(sched_class, node, grant):
        return Obstacle.WORKER_LIMIT
    reservation = state.reservation
    if reservation and node in reservation.needs and starvation.binds(reservation, sched_class, task):
        grant = starvation.beside_reservation(reservation, capacity).fit(request, sched_class.default_cpus)
        return Obstacle.RESERVATION if isinstance(grant, str) else grant
    return grant
