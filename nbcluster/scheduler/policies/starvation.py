"""Keeping resources back for a large request that a stream of small ones keeps overtaking.

Only the oldest such request has a reservation, and only if it fits once the running tasks end.
A reservation that makes no progress lapses, so one long task cannot idle a node. The next is
twice as long, so a stream of long tasks cannot starve the request either.
"""

from collections import Counter, defaultdict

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
    """What is free on a node for the work that the reservation binds."""
    need = reservation.needs.get(capacity.node)
    if need is None:
        return capacity
    rest = capacity.copy()
    rest.adjust(Grant(need.amounts, gpus=need.gpus), -1)
    return rest


def _deficit(needs: dict[Node, Grant]) -> float:
    short = 0.0
    for node, need in needs.items():
        capacity = node.capacity
        short += sum(max(0, amount - capacity.free[name]) / amount for name, amount in need.amounts.items())
        short += sum(max(0, share - capacity.gpu_free[index]) / UNIT for index, share in need.gpus)
    return short


def _once_tasks_end(node: Node) -> Capacity:
    later = node.capacity.copy()
    for lease in node.leases:
        if not lease.actor and not lease.blocked and not lease.capacity.is_bundle:
            later.adjust(lease.grant, +1)
    return later


def _needs(state: SchedulerState, sched_class: SchedulingClass) -> dict[Node, Grant]:
    """What to keep back for it. Nothing, unless it is being overtaken and waiting would make room."""
    request = sched_class.request
    nodes = [node for node in placement.matching_nodes(state, request) if node.state is NodeState.READY]
    overtaken = (node for node in nodes if _is_overtaken(sched_class, node))
    if sched_class.kind != "group":
        fits = ((node, _once_tasks_end(node).fit(request, sched_class.default_cpus)) for node in overtaken)
        return next(({node: grant} for node, grant in fits if isinstance(grant, Grant)), {})
    parts: defaultdict[Node, list[Grant]] = defaultdict(list)
    if any(overtaken):
        for place, grant in placement.lay_out(request, list(map(_once_tasks_end, nodes))) or ():
            parts[place.node].append(grant)
    return {node: _sum(grants) for node, grants in parts.items()}


def _sum(grants: list[Grant]) -> Grant:
    amounts: Counter[str] = Counter()
    gpus: Counter[int] = Counter()
    for grant in grants:
        amounts.update(grant.amounts)
        gpus.update(dict(grant.gpus))
    return Grant(dict(amounts), gpus=tuple(gpus.items()))


def _is_overtaken(sched_class: SchedulingClass, node: Node) -> bool:
    """Whether other work got in after this found no room, or less urgent work is there.

    Work that only waits for its turn is not, or a reservation would take the other notebooks' turns.
    """
    waitlist = node.capacity.watchers.get(sched_class)
    if waitlist and node.granted_at > waitlist.refused_at:
        return True
    return any(lease.sched_class.request.priority < sched_class.request.priority for lease in node.leases)


def drop_if_served(state: SchedulerState) -> None:
    reservation = state.reservation
    if reservation and (
        reservation.task.state is not QUEUED
        or any(node.state is not NodeState.READY for node in reservation.needs)
    ):
        _drop(state, reservation)


def _drop(state: SchedulerState, reservation: Reservation) -> None:
    state.reservation = None
    for node in reservation.needs:
        state.wake(node.capacity)


def tick(state: SchedulerState) -> None:
    last, patience, resting_until = state.last_lapse
    if reservation := state.reservation:
        patience = 2 * patience if last == reservation.task.id else FIRST_PATIENCE
        deficit = _deficit(reservation.needs)
        if deficit < reservation.deficit:
            reservation.deficit, reservation.lapses = deficit, state.now + patience
        elif state.now >= reservation.lapses:
            state.last_lapse = (reservation.task.id, patience, state.now + 2 * patience)
            _drop(state, reservation)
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
        if needs := _needs(state, sched_class):
            patience = 2 * patience if last == task.id else FIRST_PATIENCE
            state.reservation = Reservation(task, needs, _deficit(needs), state.now + patience)
            return
