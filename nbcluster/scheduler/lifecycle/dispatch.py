"""Deciding what runs next. It runs once after each batch of events, over only what they changed."""

from nbcluster.protocol.request import Request
from nbcluster.protocol.states import GroupState, NodeState
from nbcluster.scheduler.lifecycle import actors, ahead, consequences, groups, leases, parking, tasks
from nbcluster.scheduler.lifecycle.waitlists import Round
from nbcluster.scheduler.policies import admission, placement, starvation
from nbcluster.scheduler.state.records import Capacity, Lease, SchedulingClass, Task
from nbcluster.scheduler.state.resources import Grant, Occupant
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    LeaseState,
)


def dispatch(state: SchedulerState) -> None:
    """Place all that can be placed."""
    if state.put_off_cancels:
        tasks.cancel_again(state)
        consequences.follow(state)
    if state.reservation:
        starvation.drop_if_served(state)
    while state.changed_leases or state.woken or state.freed or state.changed_actors:
        _dispatch_once(state)
        consequences.follow(state)


def _dispatch_once(state: SchedulerState) -> None:
    refill = []
    changed_leases, state.changed_leases = state.changed_leases, {}
    for lease in changed_leases:
        if lease.actor:
            state.changed_actors[lease.actor] = None
        elif lease.state is LeaseState.OPEN and lease is not state.parked:
            if _may_continue(state, lease):
                refill.append(lease)
            elif lease.tasks:
                ahead.send_chain(state, lease)
            else:
                parking.park_or_close(state, lease)
            leases.note_sent_ahead(state, lease)
    while state.woken or state.freed:
        if state.waiting:
            parking.close(state)
        refill += _place_all(state)
        if state.reservation:
            starvation.drop_if_served(state)
    for lease in refill:
        ahead.send_queued(state, lease)
        ahead.send_chain(state, lease)
    if state.changed_actors:
        changed_actors, state.changed_actors = state.changed_actors, {}
        for actor in changed_actors:
            actors.send_calls(state, actor)


def _may_continue(state: SchedulerState, lease: Lease) -> bool:
    """Whether a lease may take more of its queue. If other work waits, it ends and competes again."""
    sched_class = lease.sched_class
    task = state.first_queued(sched_class)
    if (
        task is None
        or len(state.waiting) > 1
        or lease.node.state is not NodeState.READY
        or sched_class.request.single_use
    ):
        return False
    if sched_class.kind != "task" or lease.capacity.free.get("cpus", 0) < 0:
        return False
    if sched_class.request.group and state.groups[sched_class.request.group].state is not GroupState.READY:
        return False
    for other in state.sent_ahead:
        if other.request.priority > sched_class.request.priority:
            return False
    if not lease.tasks:
        if placement.input_location(state, task) not in (None, lease.node.capacity):
            return False
        leases.send(state, lease, sched_class.queue.popleft())
        state.first_queued(sched_class)  # An emptied queue must stop counting as work that waits.
    return True


def _place_all(state: SchedulerState) -> list[Lease]:
    opened: list[Lease] = []
    turns = Round(state)
    while turn := turns.next():
        sched_class, task = turn
        is_placed = _place(state, sched_class, task, turns, opened)
        if is_placed and state.reservation and state.reservation.task is task:
            starvation.drop_if_served(state)
        turns.tried(sched_class, is_placed)
    for sched_class in turns.woken:
        _take_back_for(state, sched_class, turns)
    turns.close()
    return opened


def _displaced(request: Request, capacity: Capacity, grant: Grant) -> Occupant:
    return max(capacity.occupant(index, request) for index, _ in grant.gpus)


def _find_room(
    state: SchedulerState, sched_class: SchedulingClass, task: Task, turns: Round
) -> tuple[Capacity, Grant] | None:
    candidates, request = sched_class.candidates, sched_class.request
    warm = state.processes.get(request.near)
    nearest = warm.node.capacity if warm and warm.node else placement.input_location(state, task)
    last_resorts: dict[Capacity, Grant] = {}
    room = None
    while candidates and not room:
        capacity = nearest if nearest in candidates and nearest else next(iter(candidates))
        grant = admission.try_fit(state, sched_class, task, capacity)
        del candidates[capacity]
        if not isinstance(grant, Grant):
            turns.refused(sched_class, capacity)
        elif grant.gpus and _displaced(request, capacity, grant) > Occupant.NONE:
            last_resorts[capacity] = grant
        else:
            candidates[capacity] = None  # At the back, so that work spreads over the nodes.
            room = capacity, grant
    if not candidates:
        candidates.clear()  # A dict that was emptied key by key stays slow to iterate.
    if last_resorts:
        candidates.update(dict.fromkeys(last_resorts))
    return room or min(last_resorts.items(), key=lambda each: _displaced(request, *each), default=None)


def _place(
    state: SchedulerState, sched_class: SchedulingClass, task: Task, turns: Round, opened: list[Lease]
) -> bool:
    if sched_class.kind == "group":
        return _place_group(state, sched_class, task, turns)
    room = _find_room(state, sched_class, task, turns)
    if room is None:
        return False
    sched_class.queue.popleft()
    lease = leases.open_lease(state, sched_class, task, *room)
    leases.send(state, lease, task)
    opened.append(lease)
    return True


def _place_group(state: SchedulerState, sched_class: SchedulingClass, task: Task, turns: Round) -> bool:
    if state.groups[task.id].bundles:
        return False  # It is being placed again, and work is still leaving its old bundles.
    everywhere = placement.places(state, sched_class.request)
    usable = [capacity for capacity in everywhere if capacity.node.state is NodeState.READY]
    layout = placement.lay_out(sched_class.request, usable)
    reservation = state.reservation
    if layout and reservation and starvation.binds(reservation, sched_class, task):
        if any(capacity.node in reservation.needs for capacity, _ in layout):
            usable = [starvation.beside_reservation(reservation, capacity) for capacity in usable]
            layout = placement.lay_out(sched_class.request, usable)
            layout = layout and [(place.node.capacity, grant) for place, grant in layout]
    if layout is None:
        for capacity in everywhere:
            turns.refused(sched_class, capacity)
        return False
    sched_class.queue.popleft()
    groups.reserve(state, task, layout)
    return True


def _take_back_for(state: SchedulerState, sched_class: SchedulingClass, turns: Round) -> None:
    """Recall tasks that were sent ahead, if they stand before more urgent work or a CPU is idle."""
    if sched_class.queue:
        for other in state.sent_ahead:
            if other.request.priority < sched_class.request.priority:
                for lease in other.sent_ahead:
                    leases.recall(state, lease)
    elif sched_class.sent_ahead:
        lease = max(sched_class.sent_ahead, key=lambda each: len(each.tasks) * (not each.recalling))
        if lease.current and _find_room(state, sched_class, lease.current, turns):
            leases.recall(state, lease)
