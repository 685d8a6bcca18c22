"""A generator's items on their way to its reader, and the reader's progress on its way back."""

from nbcluster.protocol import messages as m
from nbcluster.scheduler.lifecycle import objects, recipes, small_values
from nbcluster.scheduler.state.records import Process, Stream, Task
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import SENT


def yielded(state: SchedulerState, process: Process, message: m.Yield) -> None:
    task = process.lease.tasks.get(message.id) if process.lease else None
    if task is None or task.state is not SENT or (stream := task.stream) is None:
        return
    item_id, value = f"{stream.id}.{message.index}", message.value
    if message.index in stream.lost:
        stream.lost.remove(message.index)
        entry = state.entries.get(item_id)
    elif message.index == stream.produced and (reader := state.processes.get(task.definition.submitter)):
        stream.produced += 1
        entry = objects.create(state, reader, item_id)
        is_counted = len(value.data) > small_values.UNCOUNTED
        sent = small_values.for_process(state, reader.id, item_id, value) if is_counted else value
        state.send(reader.id, m.Item(stream.id, item_id, sent))
    else:
        return
    if entry:
        if value.segment:
            recipes.record(state, task, item_id, entry, value.segment)
        objects.resolve(state, item_id, entry, value)


def taken(state: SchedulerState, process: Process, message: m.Taken) -> None:
    task = state.tasks.get(message.id)
    if task and task.stream:
        task.stream.taken = message.count
        if task.state is SENT and task.lease and task.lease.process:
            state.send(task.lease.process.id, message)


def ended(state: SchedulerState, task: Task, stream: Stream, outcome: m.Value) -> None:
    """The items that it was to make again, and has not, are lost for good."""
    if stream.recipe and stream.recipe.task is not task:
        return  # Another run has been started for them since.
    failure = objects.failure_to_recompute(task.loss or "its node was lost", outcome)
    for index in sorted(stream.lost):
        if entry := state.entries.get(item_id := f"{stream.id}.{index}"):
            objects.resolve(state, item_id, entry, failure)
    stream.lost.clear()
