"""Keeping resources back for a large request that a stream of small ones keeps overtaking.

Only the oldest such request has a reservation, on one node, and only if it fits there once the running
tasks end. A reservation that makes no progress lapses, so one long task cannot idle a node. The next is
twice as long, so a stream of long tasks cannot starve the request either.
"""

from collections import Counter

from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.states import NodeState
from nbcluster.scheduler.policies import placement
from nbcluster.scheduler.state.records import Capacity, Node, Reservation, SchedulingClass, Task
from nbcluster.scheduler.state.resources import Grant
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    QUEUED,
)

STARVED_AFTER = 1.0
FIRST_PATIENCE = 5.0


def binds(reservation: Reservation, sched_class: SchedulingClass, task: Task) -> bool:
    """Nested work is exempt, and so is what would go first anyway."""
    if sched_class.depth or sched_class.request.group:
        return False
    starved = reservation.task.definition
    if sched_class.request.priority != starved.request.priority:
        return sched_class.request.priority < starved.request.priority
    return sched_class.owner is not starved.owner or task.order > reservation.task.order


def beside_reservation(reservation: Reservation, capacity: Capacity) -> Capacity:
    """What is free on the reservation's node for the work that it binds."""
    rest = capacity.copy()
    rest.adjust(Grant(reservation.need.amounts, gpus=reservation.need.gpus), -1)
    return rest


def _deficit(node: Node, need: Grant) -> float:
    capacity = node.capacity
    short = sum(max(0, amount - capacity.free[name]) / amount for name, amount in need.amounts.items())
    return short + sum(max(0, share - capacity.gpu_free[index]) / UNIT for index, share in need.gpus)


def _need_once_tasks_end(sched_class: SchedulingClass, node: Node) -> Grant | None:
    later = node.capacity.copy()
    for lease in node.leases:
        if not lease.actor and not lease.blocked and not lease.capacity.is_bundle:
            later.adjust(lease.grant, +1)
    if sched_class.kind != "group":
        grant = later.fit(sched_class.request, sched_class.default_cpus)
        return None if isinstance(grant, str) else grant
    layout = placement.lay_out(sched_class.request, [later])
    if layout is None:
        return None
    amounts: Counter[str] = Counter()
    gpus: Counter[int] = Counter()
    for _, part in layout:
        amounts.update(part.amounts)
        gpus.update(dict(part.gpus))
    return Grant(dict(amounts), gpus=tuple(gpus.items()))


def _is_overtaken(sched_class: SchedulingClass, node: Node) -> bool:
    """Whether other work got in after this found no room, or less urgent work is there.

    Work that only waits for its turn is not, or a reservation would take the other notebooks' turns.
    """
    if node.granted_at > node.capacity.watchers.get(sched_class, node.granted_at):
        return True
    return any(lease.sched_class.request.priority < sched_class.request.priority for lease in node.leases)


def drop_if_served(state: SchedulerState) -> None:
    reservation = state.reservation
    if reservation and (
        reservation.task.state is not QUEUED or reservation.node.state is not NodeState.READY
    ):
        state.reservation = None
        state.wake(reservation.node.capacity)


def tick(state: SchedulerState) -> None:
    last, patience, resting_until = state.last_lapse
    if reservation := state.reservation:
        patience = 2 * patience if last == reservation.task.id else FIRST_PATIENCE
        deficit = _deficit(reservation.node, reservation.need)
        if deficit < reservation.deficit:
            reservation.deficit, reservation.lapses = deficit, state.now + patience
        elif state.now >= reservation.lapses:
            state.last_lapse = (reservation.task.id, patience, state.now + 2 * patience)
            state.reservation = None
            state.wake(reservation.node.capacity)
        return
    if len(state.sched_classes) < 2:
        return
    starved = [
        (-sched_class.request.priority, task.order, sched_class, task)
        for sched_class in list(state.waiting)
        if not sched_class.request.group and (task := state.first_queued(sched_class))
        if state.now - task.since >= STARVED_AFTER and not (task.id == last and state.now < resting_until)
    ]
    for _, _, sched_class, task in sorted(starved, key=lambda each: each[:2])[:8]:
        for node in placement.matching_nodes(state, sched_class.request):
            if node.state is not NodeState.READY or not _is_overtaken(sched_class, node):
                continue
            if need := _need_once_tasks_end(sched_class, node):
                patience = 2 * patience if last == task.id else FIRST_PATIENCE
                state.reservation = Reservation(task, node, need, _deficit(node, need), state.now + patience)
                return
