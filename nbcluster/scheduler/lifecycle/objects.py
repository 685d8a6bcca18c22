"""Who holds what, how a Ref settles, and where the copies of a segment are."""

from collections.abc import Iterable

from nbcluster.protocol import messages as m
from nbcluster.scheduler.lifecycle import small_values
from nbcluster.scheduler.lifecycle.small_values import UNCOUNTED
from nbcluster.scheduler.state.records import NOTHING, ObjectEntry, Process, Segment, Task
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    CANCELLED,
    DONE,
    FAILED,
    SENT,
    transition,
)
from nbcluster.scheduler.state.wording import capitalized, headline, label, loss_of

UNKNOWN = m.failure(
    "ObjectLostError",
    "The cluster no longer has this value. A Ref keeps its value only while a process of the same "
    "cluster has it; one that was saved with pickle, or outlived its cluster, does not. Compute it again.",
)
_INPUT_IS_GONE = "This value was lost, and so was an input that it was computed from. About that input: "


def create(state: SchedulerState, process: Process, object_id: str) -> ObjectEntry:
    entry = state.entries[object_id] = ObjectEntry(1)
    process.holds.add(object_id)
    return entry


def add_refs(state: SchedulerState, ids: Iterable[str]) -> None:
    for object_id in ids:
        if entry := state.entries.get(object_id):
            entry.ref_count += 1


def remove_refs(state: SchedulerState, ids: Iterable[str]) -> None:
    for object_id in ids:
        if entry := state.entries.get(object_id):
            entry.ref_count -= 1
            if not entry.ref_count:
                state.unreferenced.append(object_id)


def acquire(state: SchedulerState, process: Process, message: m.Acquire) -> None:
    if message.id in state.entries and message.id not in process.holds:
        process.holds.add(message.id)
        add_refs(state, [message.id])


def release(state: SchedulerState, process: Process, message: m.Release) -> None:
    held = process.holds.intersection(message.ids)
    process.holds -= held
    if process.pushed:
        small_values.released(process, held)
    remove_refs(state, [object_id for object_id in dict.fromkeys(message.ids) if object_id in held])


def put(state: SchedulerState, process: Process, message: m.Put) -> None:
    resolve(state, message.id, create(state, process, message.id), message.value)


def watch(state: SchedulerState, process: Process, message: m.Watch) -> None:
    for object_id in message.ids:
        entry = state.entries.get(object_id)
        if entry is None or entry.value is not None:
            _tell(state, process.id, object_id, entry.value if entry and entry.value else UNKNOWN)
        else:
            entry.watchers = [*(entry.watchers or ()), process.id]


def _tell(state: SchedulerState, process_id: str, object_id: str, value: m.Value) -> None:
    if len(value.data) > UNCOUNTED:
        value = small_values.for_process(state, process_id, object_id, value)
    state.send(process_id, m.Settled(object_id, value))


def resolve(state: SchedulerState, object_id: str, entry: ObjectEntry, value: m.Value) -> None:
    """Give an entry its value, and let all that waits for it go on."""
    entry.value = value
    if value.refs:
        add_refs(state, value.refs)
    for watcher in entry.watchers or ():
        _tell(state, watcher, object_id, value)
    for dependent in entry.dependents or ():
        dependent.missing -= 1
        if not dependent.missing or value.error:
            state.unblocked.append(dependent)
    entry.watchers = entry.dependents = None
    if len(value.data) > UNCOUNTED:
        small_values.admit(state, object_id, value)


def failure_to_recompute(loss: str, outcome: m.Value) -> m.Value:
    if outcome.error == "ObjectLostError":
        # An input's, which says where the chain broke.
        return m.failure(outcome.error, _INPUT_IS_GONE + outcome.note.removeprefix(_INPUT_IS_GONE))
    why = headline(outcome.note) if outcome.error else "its generator gave fewer items this time."
    return m.failure("ObjectLostError", f"This value is gone: {loss}. It could not be computed again: {why}")


def settle(state: SchedulerState, task: Task, value: m.Value) -> None:
    """End a task, and give its Ref its outcome."""
    definition = task.definition
    summary = definition.summary
    if task.state is not SENT and (actor := state.actors.get(definition.task_spec.actor)):
        state.changed_actors[actor] = None  # Its caller's later calls may have been waiting behind it.
    if value.error or value.note:
        _end_badly(state, task, value)
    else:
        transition(task, DONE)
        summary.done += not task.is_restart
    summary.unsettled -= 1
    summary.changed = state.now
    task_id = task.id
    del state.tasks[task_id]
    state.history.append(task)

    entry = state.entries.get(task_id)
    if entry is None:
        if not task.is_restart:
            # It counts its unsettled work, and tells of a failure that no one can read.
            outcome = m.failure(value.error, value.note) if value.error else NOTHING
            state.send(definition.submitter, m.Settled(task_id, outcome))
    elif entry.value is None:
        if not task.loss:
            _tell(state, definition.submitter, task_id, value)
        elif value.error:
            value = failure_to_recompute(task.loss, value)
        resolve(state, task_id, entry, value)

    if task.args.refs:
        remove_refs(state, task.args.refs)
    task.args, task.deps = NOTHING, ()
    definition.entry.ref_count -= 1
    if not definition.entry.ref_count:
        state.unreferenced.append(definition.task_spec.id)
    special = (
        definition.depth
        or task.stream
        or definition.request.group
        or definition.task_spec.kind in ("actor", "workspace", "group")
    )
    if special or task_id in state.groups_by_creator or task_id in state.preparations:
        state.settled.append((task, value))


def _end_badly(state: SchedulerState, task: Task, value: m.Value) -> None:
    """A restart is left out of the counts, as it is the same actor or group as before."""
    summary, lease = task.definition.summary, task.lease
    if lease and task in lease.running:
        task.seconds = state.now - lease.start_of(task)
    if value.error == m.CANCELLED:
        task.note = value.note[-300:]
    elif task.interrupted:  # It answers with the `KeyboardInterrupt` that it was asked for.
        task.note = f"{capitalized(label(task.definition))} was interrupted."
    else:
        transition(task, FAILED)
        task.note = headline(value.note)
        summary.failed += not task.is_restart
        summary.failure = value.note
        return
    transition(task, CANCELLED)
    summary.cancelled += not task.is_restart


def free(state: SchedulerState, object_id: str, entry: ObjectEntry) -> None:
    del state.entries[object_id]
    if entry.value is not None:
        if entry.value.refs:
            remove_refs(state, entry.value.refs)
        if entry.value.withheld or len(entry.value.data) > UNCOUNTED:
            small_values.forget(state, object_id, entry.value)
    elif segment := state.segments.pop(object_id, None):
        if segment.backed_up_for:
            segment.backed_up_for.backed_up -= segment.size
        for store in segment.stores:
            state.outbox[store].append(m.Forget(object_id))
            if store in state.nodes:
                state.nodes[store].segments.pop(object_id, None)
    elif definition := state.definitions.pop(object_id, None):
        for node in definition.sent_to:
            if node.alive:
                state.outbox[node.id].append(m.Forget(object_id))
        remove_refs(state, definition.task_spec.refs)
        # History keeps the definition, and must not keep the function with it.
        definition.task_spec.function = None
        definition.sent_to = {}


def announce(state: SchedulerState, process: Process, message: m.Announce) -> None:
    create(state, process, message.id)
    segment = state.segments[message.id] = Segment(message.size, [])
    node = state.nodes_by_name.get(message.store)
    if node or message.store == m.HEAD:
        add_copy(state, node.id if node else m.HEAD, message.id)
    else:
        segment.lost = f"node {message.store} was lost while it was being written"


def add_copy(state: SchedulerState, store: str, segment_id: str) -> None:
    segment = state.segments.get(segment_id)
    if segment is None:
        state.outbox[store].append(m.Forget(segment_id))
    elif store not in segment.stores:
        segment.stores.append(store)
        if store in state.nodes:
            state.nodes[store].segments[segment_id] = None


def locate(state: SchedulerState, segment_id: str) -> m.Location:
    segment = state.segments.get(segment_id)
    if segment is None:
        return m.Location(lost=UNKNOWN.note)
    if not segment.stores:
        return m.Location(lost=loss_of(segment))
    specs = [state.nodes[store].spec for store in segment.stores if store != m.HEAD]
    sources = [m.Source(spec.name, spec.machine, spec.store_path, spec.store_address) for spec in specs]
    # The newest copies first, which spreads a broadcast over the nodes that already have it.
    return m.Location(segment.size, (*sources[::-1][:4], *[m.Source(m.HEAD)] * (m.HEAD in segment.stores)))


def reachable(state: SchedulerState, roots: Iterable[str]) -> set[str]:
    """These ids, and all that their values or their unfinished tasks hold."""
    found = set(roots)
    todo = list(found)
    while todo:
        object_id = todo.pop()
        entry, task = state.entries.get(object_id), state.tasks.get(object_id)
        inner = task.args.refs if task else entry.value.refs if entry and entry.value else ()
        todo.extend(ref for ref in inner if ref not in found)
        found.update(inner)
    return found
