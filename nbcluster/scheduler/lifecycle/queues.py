"""Putting ready work in the queue of its scheduling class, and failing what could never run."""

from nbcluster.protocol import messages as m
from nbcluster.protocol.states import GroupState
from nbcluster.scheduler.lifecycle import objects, waitlists
from nbcluster.scheduler.policies import infeasible, placement
from nbcluster.scheduler.state.records import SchedulingClass, Task, TaskDefinition
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import QUEUED, transition
from nbcluster.scheduler.state.wording import capitalized, label

RETURN_GRACE = 20.0
"""Seconds that accepted work waits for a lost node to come back, if no other node could hold it."""
_IDLE_CLASS = 5.0


def sched_class_of(state: SchedulerState, definition: TaskDefinition, grace: float = 0.0) -> SchedulingClass:
    sched_class = definition.sched_class
    if sched_class is None or sched_class.retired:
        key = (definition.owner, definition.task_spec.kind, definition.depth, definition.request)
        sched_class = state.sched_classes.get(key)
        if sched_class is None:
            sched_class = state.sched_classes[key] = SchedulingClass(*key, state.next())
            sched_class.candidates = dict.fromkeys(placement.places(state, definition.request))
            if not placement.is_feasible(state, sched_class):
                sched_class.fails_at = state.now + grace
        definition.sched_class = sched_class
    sched_class.used = state.now
    return sched_class


def refuse(state: SchedulerState, task: Task, sched_class: SchedulingClass) -> None:
    text = infeasible.impossible(state, sched_class, capitalized(label(task.definition)))
    objects.settle(state, task, m.failure("UnschedulableError", text))


def _rivals(state: SchedulerState, sched_class: SchedulingClass) -> list[str]:
    """The nodes that a request's `gpu_ids` could mean, if there are several."""
    nodes = placement.gpu_nodes(state, sched_class.request) if sched_class.request.gpu_ids else []
    return nodes if len(nodes) > 1 else []


def would_refuse(state: SchedulerState, definition: TaskDefinition) -> bool:
    group = state.groups.get(definition.request.group)
    if definition.request.group and (group is None or group.state is GroupState.REMOVED):
        return True
    sched_class = sched_class_of(state, definition)
    return sched_class.fails_at is not None or bool(_rivals(state, sched_class))


def enqueue(state: SchedulerState, task: Task, front: bool = False) -> None:
    sched_class = sched_class_of(state, task.definition)
    if sched_class.fails_at is not None and (sched_class.fails_at <= state.now or not front):
        refuse(state, task, sched_class)
        return
    if sched_class.request.gpu_ids and not front and (nodes := _rivals(state, sched_class)):
        text = infeasible.ambiguous(sched_class, nodes, capitalized(label(task.definition)))
        objects.settle(state, task, m.failure("UnschedulableError", text))
        return
    transition(task, QUEUED)
    task.lease = None
    if not sched_class.queue:
        state.waiting[sched_class] = state.woken[sched_class] = None
    if front:
        sched_class.queue.appendleft(task)
    else:
        sched_class.queue.append(task)


def reconsider(state: SchedulerState, sched_class: SchedulingClass, grace: float = 0.0) -> None:
    """The nodes, pools or bundles have changed: find this class's places anew."""
    sched_class.candidates = dict.fromkeys(placement.places(state, sched_class.request))
    state.woken[sched_class] = None
    if placement.is_feasible(state, sched_class):
        sched_class.fails_at = None
    elif sched_class.fails_at is None:
        sched_class.fails_at = state.now + (0 if sched_class.request.node else grace)
    _fail_if_due(state, sched_class)


def reconsider_all(state: SchedulerState, grace: float = 0.0) -> None:
    for sched_class in list(state.sched_classes.values()):
        if sched_class.queue or sched_class.leases:
            reconsider(state, sched_class, grace)
        else:
            retire(state, sched_class)


def _fail_if_due(state: SchedulerState, sched_class: SchedulingClass) -> None:
    if sched_class.fails_at is not None and sched_class.fails_at <= state.now:
        while task := state.first_queued(sched_class):
            refuse(state, task, sched_class)


def retire(state: SchedulerState, sched_class: SchedulingClass) -> None:
    if not sched_class.retired:
        sched_class.retired = True
        sched_class.candidates = {}
        del state.sched_classes[sched_class.owner, sched_class.kind, sched_class.depth, sched_class.request]
        for capacity in placement.places(state, sched_class.request):
            waitlists.leave(capacity, sched_class)


def tick(state: SchedulerState) -> None:
    for sched_class in list(state.sched_classes.values()):
        _fail_if_due(state, sched_class)
        if (
            not state.first_queued(sched_class)
            and not sched_class.leases
            and state.now - sched_class.used > _IDLE_CLASS
        ):
            retire(state, sched_class)
