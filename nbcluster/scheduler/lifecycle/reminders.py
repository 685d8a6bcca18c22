"""Freeing what stalled work waits for, where no one can use it any more.

Only a process can tell whether its handle is garbage, so the holders of the actors and groups that are in
the way are reminded to look. An empty group that no one has a handle to is removed.
"""

from itertools import islice

from nbcluster.protocol import messages as m
from nbcluster.scheduler.lifecycle import groups
from nbcluster.scheduler.policies import placement
from nbcluster.scheduler.state.records import Group, Node, SchedulingClass
from nbcluster.scheduler.state.scheduler_state import SchedulerState

_STALLED_AFTER = 0.5
_LONGEST_PAUSE = 60.0
_CLASSES_LOOKED_AT = 8


def tick(state: SchedulerState) -> None:
    if not (state.actors or state.groups):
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

    before, at, pause = state.last_reminder
    is_same = before == list(stalled.values())
    if is_same and state.now < at + pause:
        return
    state.last_reminder = list(stalled.values()), state.now, min(2 * pause, _LONGEST_PAUSE) if is_same else 1
    ids = {group.id for group in in_the_way}
    for lease in (lease for node in nodes for lease in node.leases):
        task_spec = lease.actor.definition.task_spec if lease.actor else None
        reserves = lease.grant.amounts or lease.grant.gpus or lease.node.spec.max_workers
        if (
            lease.actor
            and task_spec
            and task_spec.kind == "actor"
            and not task_spec.request.name
            and reserves
        ):
            ids.add(lease.actor.id)
    for process in state.processes.values() if ids else ():
        if held := ids & process.holds:
            state.send(process.id, m.InTheWay(sorted(held)))


def _nodes_for(state: SchedulerState, sched_class: SchedulingClass) -> list[Node]:
    places = placement.places(state, sched_class.request)
    if sched_class.kind != "group":
        places = [place for place in places if placement.fits_ever(sched_class, [place.emptied()])]
    return [place.node for place in places]
