"""Placement groups: reserved wholly or not at all, and ended with their creator."""

from nbcluster.protocol import messages as m
from nbcluster.protocol.states import ActorState, GroupState
from nbcluster.scheduler.lifecycle import actors, leases, objects, queues, tasks
from nbcluster.scheduler.policies.placement import Layout
from nbcluster.scheduler.state.records import NOTHING, Capacity, Group, Process, Task, TaskDefinition
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import ENDED, SENT, transition
from nbcluster.scheduler.state.wording import capitalized, label


def create(state: SchedulerState, process: Process, definition: TaskDefinition, group_id: str) -> None:
    lease = process.lease
    # A group made in a cell lasts as it would have in the notebook.
    creator = definition.owner.id
    if lease and lease.actor:
        creator = lease.actor.id
    elif lease and lease.sched_class.kind == "task":
        creator = definition.task_spec.parent
    group = state.groups[group_id] = Group(group_id, definition, creator)
    state.groups_by_creator.setdefault(creator, []).append(group)
    objects.add_refs(state, [definition.task_spec.id])
    tasks.create(state, group_id, definition, NOTHING, ())
    gone = lease.actor.state is ActorState.DEAD if lease and lease.actor else creator not in state.tasks
    if not definition.owner.alive or (creator != definition.owner.id and gone):
        remove(state, group, "its creator had ended")


def reserve(state: SchedulerState, task: Task, layout: Layout) -> None:
    group = state.groups[task.id]
    for capacity, grant in layout:
        capacity.adjust(grant, -1)
        node = capacity.node
        node.groups[group] = None
        task.definition.owner.turn = node.granted_at = state.next()
        group.bundles.append((Capacity.of_bundle(node, grant), grant))
    transition(group, GroupState.READY)
    objects.settle(state, task, NOTHING)
    _reconsider_tasks(state, group)


def _reconsider_tasks(state: SchedulerState, group: Group) -> None:
    for sched_class in [
        sched_class for sched_class in state.sched_classes.values() if sched_class.request.group == group.id
    ]:
        queues.reconsider(state, sched_class)


def made(state: SchedulerState, task: Task, value: m.Value) -> None:
    if value.error and (group := state.groups.get(task.id)):
        remove(state, group, value.note, value.error)


def remove(state: SchedulerState, group: Group, reason: str, error: str = m.CANCELLED) -> None:
    if group.state is GroupState.REMOVED:
        return
    transition(group, GroupState.REMOVED)
    group.removal_reason = (
        reason if error != m.CANCELLED else f"{capitalized(label(group.definition))} was removed: {reason}."
    )
    siblings = state.groups_by_creator[group.creator]
    siblings.remove(group)
    if not siblings:
        del state.groups_by_creator[group.creator]
    if creation := state.tasks.get(group.id):
        objects.settle(state, creation, m.failure(error, group.removal_reason))
    for actor in [lease.actor for lease in group.leases if lease.actor]:
        actors.end(state, actor, "ended when its placement group was removed.")
    for task in list(group.tasks):
        if task.id in state.actors:
            actors.creation_failed(state, state.actors[task.id], group.removal_reason, error)
        elif task.state is not SENT and task.state not in ENDED and error != m.CANCELLED:
            objects.settle(state, task, m.failure(error, group.removal_reason))
        else:
            tasks.cancel(state, task, "cancel", "its placement group was removed")
    for sched_class in [
        sched_class for sched_class in state.sched_classes.values() if sched_class.request.group == group.id
    ]:
        state.first_queued(sched_class)
        queues.retire(state, sched_class)
    objects.remove_refs(state, [group.definition.task_spec.id])
    leases.return_bundles(state, group)


def creator_ended(state: SchedulerState, creator: str) -> None:
    for group in list(state.groups_by_creator.get(creator, ())):
        remove(state, group, "its creator ended")


def displace(state: SchedulerState, group: Group) -> None:
    """A node with one of its bundles is lost. What runs in the others stops, and all are placed again."""
    if group.state is not GroupState.READY:
        return
    transition(group, GroupState.WAITING)
    for bundle, _ in group.bundles:
        # Or the end of the work in an old bundle would invite more into it.
        bundle.watchers.clear()
        bundle.waitlists.clear()
    for lease in group.leases:
        if lease.node.alive:
            leases.kill(state, lease)
    creation = tasks.create(state, group.id, group.definition, NOTHING, ())
    creation.is_restart = True
    tasks.requeue(state, creation)
    _reconsider_tasks(state, group)
    leases.return_bundles(state, group)
