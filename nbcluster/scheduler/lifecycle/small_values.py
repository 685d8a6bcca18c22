"""Budgets for the values that ride in messages: in the head's memory, and in that of each process.

Past the head's budget, the oldest go to its disk. Past a process's budget, it is told only that a value is
ready. Either way the data is *withheld*, and a reader gets it with `Fetch`.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.scheduler.state.records import Process
from nbcluster.scheduler.state.scheduler_state import SchedulerState

UNCOUNTED = 1024
"""A value up to this size costs little more than the record of its Ref does."""
HEAD_BUDGET = 64 * 10**6
PROCESS_BUDGET = 32 * 10**6


def _withheld(object_id: str, value: m.Value) -> m.Value:
    return replace(value, data=b"", withheld=object_id)


def admit(state: SchedulerState, object_id: str, value: m.Value) -> None:
    if value.error:
        return  # The tasks that it fails share it, and may outlast this entry.
    state.in_memory[object_id] = len(value.data)
    state.in_memory_size += len(value.data)
    while state.in_memory_size > HEAD_BUDGET:
        oldest, size = state.in_memory.popitem(last=False)
        state.in_memory_size -= size
        entry = state.entries[oldest]
        assert entry.value
        state.outbox[m.HEAD].append(m.Put(oldest, entry.value))
        entry.value = _withheld(oldest, entry.value)


def could_not_spill(state: SchedulerState, object_id: str, value: m.Value) -> None:
    if entry := state.entries.get(object_id):
        entry.value = value
    if not state.spilling_has_failed:
        state.spilling_has_failed = True
        text = (
            "The head cannot write results to its disk, so they fill its memory. Drop Refs that you no "
            "longer need, or make room in its spill_dir."
        )
        state.broadcast(m.Notice(text))


def forget(state: SchedulerState, object_id: str, value: m.Value) -> None:
    state.in_memory_size -= state.in_memory.pop(object_id, 0)
    if value.withheld:
        state.outbox[m.HEAD].append(m.Forget(object_id))


def for_process(state: SchedulerState, process_id: str, object_id: str, value: m.Value) -> m.Value:
    """What to send to a process that has a Ref to this value."""
    process = state.processes.get(process_id)
    if process is None or value.error or object_id not in process.holds or object_id in process.pushed:
        return value
    if process.pushed_size + len(value.data) > PROCESS_BUDGET:
        return _withheld(object_id, value)
    process.pushed[object_id] = len(value.data)
    process.pushed_size += len(value.data)
    return value


def released(process: Process, ids: Iterable[str]) -> None:
    process.pushed_size -= sum(process.pushed.pop(object_id, 0) for object_id in ids)
