"""Following each change to its end: a failed input fails a task, a dead actor ends its groups, and so on.

The other modules only note such changes in the state's lists. That keeps them from calling each other in a
circle, and keeps a long chain of failures off the stack.
"""

from nbcluster.protocol import messages as m
from nbcluster.scheduler.lifecycle import (
    actors,
    clients,
    groups,
    nodes,
    objects,
    parking,
    queues,
    recipes,
    streams,
    tasks,
)
from nbcluster.scheduler.state.records import Task
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import ENDED, NEEDS_INPUTS, SENT


def follow(state: SchedulerState) -> None:
    while True:
        if state.settled:
            _settled(state, *state.settled.pop())
        elif state.newly_dead:
            actor = state.newly_dead.pop()
            groups.creator_ended(state, actor.id)
            if actor.definition.request.detached:
                clients.owner_ended(state, actor.owner)
        elif state.unblocked:
            _unblocked(state, state.unblocked.popleft())
        elif state.unreferenced:
            object_id = state.unreferenced.pop()
            entry = state.entries.get(object_id)
            if entry and not entry.ref_count:
                objects.free(state, object_id, entry)
                if entry.recipe:
                    recipes.release(state, entry.recipe)
                if object_id in state.actors:
                    actors.unreferenced(state, state.actors[object_id])
                elif entry.value is None and (task := state.tasks.get(object_id)) and task.stream:
                    tasks.cancel(state, task, "cancel", "its stream was dropped")
        else:
            return


def _unblocked(state: SchedulerState, task: Task) -> None:
    if task.state is not NEEDS_INPUTS and task.state is not SENT:
        return
    task_spec = task.definition.task_spec
    if task.deps and (error := tasks.failed_input(state, task)):
        objects.settle(state, task, error)
    elif task.missing or task.state is SENT:  # One in a chain has been sent already.
        return
    elif task_spec.actor:
        actors.call_ready(state, task)
    else:
        if task.deps and task_spec.kind == "task":
            tasks.wait_for_inputs(state, task)  # One that had come may have been lost since.
        if task.missing:
            return
        if task.lease or task.loss:
            tasks.requeue(state, task)
        elif not (state.parked and parking.take(state, state.parked, task)):
            queues.enqueue(state, task)


def _settled(state: SchedulerState, task: Task, value: m.Value) -> None:
    """A task has ended, or one attempt at it has."""
    task_spec = task.definition.task_spec
    if task.state not in ENDED or task_spec.kind not in ("actor", "workspace"):
        groups.creator_ended(state, task.id)
    if task.state not in ENDED:
        return
    if task.stream:
        streams.ended(state, task, task.stream, value)
    if (parent := state.tasks.get(task_spec.parent)) and parent.children:
        parent.children.discard(task.id)
    if group := state.groups.get(task_spec.request.group):
        group.tasks.pop(task, None)
    if task_spec.kind in ("actor", "workspace"):
        actors.constructed(state, task, value)
    elif task_spec.kind == "group":
        groups.made(state, task, value)
    elif task.id in state.preparations:
        nodes.prepared(state, task, value)
