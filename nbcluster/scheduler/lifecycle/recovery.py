"""Computing the values of a lost node again, from their recipes.

Such a value's entry is unsettled once more. A process that has the old value finds its segment gone, and
watches the entry again. A task that was to read it comes back from its worker, and waits.
"""

from collections import Counter

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import plural
from nbcluster.protocol.states import GroupState
from nbcluster.scheduler.lifecycle import objects, queues, tasks
from nbcluster.scheduler.state.records import Node, ObjectEntry, Recipe
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import DONE, ENDED, SENT
from nbcluster.scheduler.state.wording import label


def recompute_lost(state: SchedulerState, node: Node) -> None:
    loss = f"node {node.name} was lost, as {node.leave_reason}"
    todo: list[tuple[str, Recipe]] = []
    for segment_id in node.segments:
        segment = state.segments[segment_id]
        entry = state.entries.get(segment.result)
        if segment.stores or not (entry and entry.ref_count and entry.recipe):
            continue
        if entry.value is None or entry.value.segment != segment_id:
            continue
        if obstacle := _obstacle(state, entry.recipe):
            segment.unrepeatable = obstacle
        else:
            objects.remove_refs(state, entry.value.refs)
            entry.value = None
            todo.append((segment.result, entry.recipe))
    for owner, count in Counter(recipe.task.definition.owner for _, recipe in todo).items():
        text = f"Tasks run again to replace {plural(count, 'result')} that only node {node.name} had."
        state.send(owner.id, m.Notice(f"{text} Chance, or a file that has changed, can give other values."))
    while todo:
        object_id, recipe = todo.pop()
        if obstacle := _obstacle(state, recipe):
            text = f"A value is gone: {loss}. It is not computed again, as an input of it is gone too, and "
            failure = m.failure("ObjectLostError", f"{text}{obstacle}. Run what made it once more.")
            objects.resolve(state, object_id, state.entries[object_id], failure)
            continue
        if recipe.task.state in ENDED:
            todo += _revive_inputs(state, recipe)
            _run_again(state, recipe, loss)
        if stream := recipe.task.stream:
            stream.lost.add(int(object_id.rpartition(".")[2]))


def _obstacle(state: SchedulerState, recipe: Recipe) -> str:
    """Why it cannot be followed, as the rest of a sentence."""
    task, definition = recipe.task, recipe.task.definition
    who, request = label(definition), definition.request
    if task.state not in ENDED:
        return f"{who} is still running on another node" if task.stream and task.state is SENT else ""
    if recipe.is_forgotten:
        return f"the head no longer has its record of {who}"
    if task.attempt >= request.retries:
        return f"{who} has used its retries={request.retries}"
    if task.loss and task.state is not DONE:
        return f"{who} failed when it last ran again"
    if not definition.owner.alive:
        return f"the notebook or program that submitted {who} has ended"
    group = state.groups.get(request.group)
    if request.group and (group is None or group.state is GroupState.REMOVED):
        return f"the placement group of {who} has been removed"
    needed = (definition.task_spec.id, *recipe.args.refs)
    if not all(each in state.entries or each in recipe.inputs for each in needed):
        return f"{who} used a large value or an actor that is gone too"
    return ""


def _revive_inputs(state: SchedulerState, recipe: Recipe) -> list[tuple[str, Recipe]]:
    """Entries for the inputs that were freed long ago. The task that is about to be made holds them."""
    freed = [(object_id, each) for object_id, each in recipe.inputs.items() if object_id not in state.entries]
    for object_id, earlier in freed:
        state.entries[object_id] = ObjectEntry(recipe=earlier)
        earlier.users += 1
    return freed


def _run_again(state: SchedulerState, recipe: Recipe, loss: str) -> None:
    before = recipe.task
    task_id = f"{before.stream.id}.again{before.attempt + 1}" if before.stream else before.id
    queues.sched_class_of(state, before.definition, queues.RETURN_GRACE)
    task = recipe.task = tasks.create(state, task_id, before.definition, recipe.args, recipe.deps)
    task.attempt, task.stream = before.attempt + 1, before.stream
    task.is_restart, task.loss = True, loss
    task.definition.summary.recomputed += 1
