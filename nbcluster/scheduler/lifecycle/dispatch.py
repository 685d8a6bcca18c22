"""Deciding what runs next. It runs once after each batch of events, over only what they changed."""

from nbcluster.protocol.request import Request
from nbcluster.protocol.states import GroupState, NodeState
from nbcluster.scheduler.lifecycle import actors, consequences, groups, leases
from nbcluster.scheduler.lifecycle.waitlists import Round
from nbcluster.scheduler.policies import admission, placement, starvation
from nbcluster.scheduler.state.records import Capacity, Lease, SchedulingClass, Task
from nbcluster.scheduler.state.resources import Grant, Occupant
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    QUEUED,
    LeaseState,
)

AHEAD_SECONDS = 0.02
"""A worker is sent about this much work ahead, so that it never waits for the head."""
MOST_AHEAD = 512
_STALLED = 0.1


def dispatch(state: SchedulerState) -> None:
    """Place all that can be placed."""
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
        elif lease.state is LeaseState.OPEN:
            if _may_continue(state, lease):
                refill.append(lease)
            elif not lease.tasks:
                leases.close(state, lease)
            leases.note_sent_ahead(state, lease)
    while state.woken or state.freed:
        refill += _place_all(state)
        if state.reservation:
            starvation.drop_if_served(state)
    for lease in refill:
        _send_ahead(state, lease)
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
        if _input_location(state, task) not in (None, lease.node.capacity):
            return False
        leases.send(state, lease, sched_class.queue.popleft())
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


def _input_location(state: SchedulerState, task: Task) -> Capacity | None:
    """The node that has the task's largest input."""
    if not task.args.refs or len(state.nodes) < 2:
        return None
    values = (entry.value for ref in task.args.refs if (entry := state.entries.get(ref)))
    names = [task.args.segment, *(value.segment for value in values if value)]
    segments = [state.segments[name] for name in names if name in state.segments]
    if not segments:
        return None
    stores = max(segments, key=lambda segment: segment.size).stores
    return next((state.nodes[store].capacity for store in stores if store in state.nodes), None)


def _displaced(request: Request, capacity: Capacity, grant: Grant) -> Occupant:
    return max(capacity.occupant(index, request) for index, _ in grant.gpus)


def _find_room(
    state: SchedulerState, sched_class: SchedulingClass, task: Task, turns: Round
) -> tuple[Capacity, Grant] | None:
    candidates, request = sched_class.candidates, sched_class.request
    warm = state.processes.get(request.near)
    nearest = warm.node.capacity if warm and warm.node else _input_location(state, task)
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


def _send_ahead(state: SchedulerState, lease: Lease) -> None:
    sched_class = lease.sched_class
    queue, request = sched_class.queue, sched_class.request
    if (
        not queue
        or sched_class.kind != "task"
        or not request.retries
        or request.time_limit
        or request.single_use
    ):
        return
    if lease.blocked or lease.recalling or lease.state is not LeaseState.OPEN:
        return
    depth = min(MOST_AHEAD, int(AHEAD_SECONDS / (sched_class.seconds + 1e-5)))
    if len(lease.tasks) > depth // 2:
        return
    for _ in range(min(depth - len(lease.tasks), -(-len(queue) // len(sched_class.leases)))):
        task = queue.popleft()
        if task.state is QUEUED:
            leases.send(state, lease, task)
    state.first_queued(sched_class)
    leases.note_sent_ahead(state, lease)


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


def tick(state: SchedulerState) -> None:
    """Tasks that were sent ahead of one that turns out to be long go back to their queue."""
    for sched_class in state.sent_ahead:
        for lease in sched_class.sent_ahead:
            if state.now - lease.progressed > _STALLED:
                sched_class.seconds = max(sched_class.seconds, state.now - lease.progressed)
                leases.recall(state, lease)
