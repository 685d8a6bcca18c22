"""Freeing what stalled work waits for, where no one can use it any more.

Only a process can tell whether its handle is garbage, so the holders of the actors, groups and paused
streams that are in the way are reminded to look. An empty group that no one has a handle to is removed.
"""

from itertools import islice

from nbcluster.protocol import messages as m
from nbcluster.scheduler.lifecycle import groups
from nbcluster.scheduler.policies import placement
from nbcluster.scheduler.state.records import Actor, Group, Lease, Node, SchedulingClass
from nbcluster.scheduler.state.scheduler_state import SchedulerState

_STALLED_AFTER = 0.5
_LONGEST_PAUSE = 60.0
_CLASSES_LOOKED_AT = 8


def tick(state: SchedulerState) -> None:
    if not (state.actors or state.groups or state.blocked):
        return
    firsts = (
        (sched_class, task.id)
        for sched_class in list(state.waiting)
        if (task := state.first_queued(sched_class)) and state.now - task.since >= _STALLED_AFTER
        if sched_class.kind != "task" or all(lease.blocked for lease in sched_class.leases)
    )
    stalled = dict(islice(firsts, _CLASSES_LOOKED_AT))
    nodes = {node: None for sched_class in stalled for node in _nodes_for(state, sched_class)}
    in_the_way: dict[Group, None] = {group: None for node in nodes for group in node.groups}
    for group in in_the_way:
        if not (group.id in state.entries or group.leases or group.tasks):
            groups.remove(state, group, "nothing had a handle to it, and other work needed its resources")

    calls = {lease: call.id for lease in state.blocked if (call := lease.held_up_call)}
    waiting = [*stalled.values(), *calls.values()]
    before, at, pause = state.last_reminder
    is_same = before == waiting
    if is_same and state.now < at + pause:
        return
    state.last_reminder = waiting, state.now, min(2 * pause, _LONGEST_PAUSE) if is_same else 1
    reserving = [lease for node in nodes for lease in node.leases if _reserves(lease)]
    ids = {group.id for group in in_the_way}
    ids.update(lease.actor.id for lease in reserving if lease.actor and _ends_with_its_handles(lease.actor))
    paused = (lease for lease in (*reserving, *calls) if lease.paused)
    ids.update(task.id for lease in paused for task in lease.running if task.stream)
    for process in state.processes.values() if ids else ():
        if held := ids & process.holds:
            state.send(process.id, m.InTheWay(sorted(held)))


def _reserves(lease: Lease) -> bool:
    return bool(lease.grant.amounts or lease.grant.gpus or lease.node.spec.max_workers)


def _ends_with_its_handles(actor: Actor) -> bool:
    task_spec = actor.definition.task_spec
    return task_spec.kind == "actor" and not task_spec.request.name


def _nodes_for(state: SchedulerState, sched_class: SchedulingClass) -> list[Node]:
    places = placement.places(state, sched_class.request)
    if sched_class.kind != "group":
        places = [place for place in places if placement.fits_ever(sched_class, [place.emptied()])]
    return [place.node for place in places]
