"""The bounded record of how large results were made, from which `recovery` makes lost ones again.

A small result needs no recipe, as the head has it. A recipe must not keep much alive: it holds only small
things, never an actor or a group. For a large input it has that input's recipe, and anything else it can
use only if someone still holds it when the time comes.
"""

from nbcluster.protocol import messages as m
from nbcluster.scheduler.lifecycle import objects
from nbcluster.scheduler.lifecycle.small_values import UNCOUNTED
from nbcluster.scheduler.state.records import ObjectEntry, Pin, Recipe, Task
from nbcluster.scheduler.state.scheduler_state import SchedulerState

BUDGET = 64 * 10**6
"""Bytes of recipes and of what they hold. Past it, the oldest are forgotten."""
_LARGEST_PIN = 16 * 10**6
_OVERHEAD = 1000
_UNREPEATABLE = {"call": "a call on an actor cannot be repeated", "cell": "a cell cannot be repeated"}


def size_of(recipe: Recipe) -> int:
    return _OVERHEAD + len(recipe.args.data) + 100 * len(recipe.args.refs)


def record(state: SchedulerState, task: Task, object_id: str, entry: ObjectEntry, segment_id: str) -> None:
    """A task that is still sent has given this entry a large value."""
    segment, kind = state.segments.get(segment_id), task.definition.task_spec.kind
    if segment is None:
        return
    if task.interrupted and kind == "task":
        segment.unrepeatable = "its task was stopped early, and would now run to its end"
        return
    if kind != "task" or not task.definition.request.retries:
        segment.unrepeatable = _UNREPEATABLE.get(kind, "its task has retries=0")
        return
    segment.result = object_id
    if entry.recipe:
        return
    recipe = task.stream.recipe if task.stream else None
    if recipe is None or recipe.is_forgotten:
        recipe = _write(state, task, segment.stores)
    if task.stream:
        task.stream.recipe = recipe
    entry.recipe = recipe
    recipe.users += 1
    while state.recipes_size > BUDGET:
        _forget(state, next(iter(state.recipes)))


def _write(state: SchedulerState, task: Task, stores: list[str]) -> Recipe:
    recipe = Recipe(task, task.args, task.deps, {}, [])
    for needed in (task.definition.task_spec.id, *task.args.refs):
        entry = state.entries.get(needed)
        if entry and entry.recipe and entry.value and entry.value.segment:
            recipe.inputs[needed] = entry.recipe
            entry.recipe.users += 1
        elif pin := state.pins.get(needed) or _pin(state, needed, stores):
            pin.users += 1
            recipe.pins.append(needed)
    state.recipes[recipe] = None
    state.recipes_size += size_of(recipe)
    return recipe


def _pin(state: SchedulerState, object_id: str, stores: list[str]) -> Pin | None:
    """Hold it, unless that would keep too much alive, or only what would be lost along with the result."""
    size, todo, seen = 0, [object_id], set()
    while todo:
        if (each := todo.pop()) in seen:
            continue
        seen.add(each)
        entry, segment, definition = (
            state.entries.get(each), state.segments.get(each), state.definitions.get(each)
        )  # fmt: skip
        if segment and not set(segment.stores) <= set(stores):
            size += segment.size
        elif definition:
            function = definition.task_spec.function
            size += _OVERHEAD + (len(function.data) if function else 0)
            todo += definition.task_spec.refs
        elif entry and entry.value and each not in state.actors and each not in state.groups:
            size += m.INLINE_LIMIT if entry.value.withheld else max(UNCOUNTED, len(entry.value.data))
            todo += entry.value.refs
        else:
            return None
        if size > _LARGEST_PIN:
            return None
    objects.add_refs(state, [object_id])
    state.recipes_size += size
    return state.pins.setdefault(object_id, Pin(size))


def release(state: SchedulerState, recipe: Recipe) -> None:
    recipe.users -= 1
    if not recipe.users:
        _forget(state, recipe)


def _forget(state: SchedulerState, first: Recipe) -> None:
    todo = [first]
    while todo:
        recipe = todo.pop()
        if recipe.is_forgotten:
            continue
        del state.recipes[recipe]
        state.recipes_size -= size_of(recipe)
        for earlier in recipe.inputs.values():
            earlier.users -= 1
            if not earlier.users:
                todo.append(earlier)
        for pinned in recipe.pins:
            pin = state.pins[pinned]
            pin.users -= 1
            if not pin.users:
                state.recipes_size -= state.pins.pop(pinned).size
                objects.remove_refs(state, [pinned])
        recipe.args, recipe.deps, recipe.inputs, recipe.pins = m.Value(), (), {}, []
        recipe.is_forgotten = True
