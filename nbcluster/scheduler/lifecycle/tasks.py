"""A task's life: submitted, ready, finished, cancelled, taken back or lost."""

from typing import Literal

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import plural
from nbcluster.protocol.states import GroupState
from nbcluster.scheduler.lifecycle import leases, objects, queues, recipes
from nbcluster.scheduler.policies.deadlock import Deadlock
from nbcluster.scheduler.state.records import (
    SUMMARY_PREFIX,
    Lease,
    Process,
    Task,
    TaskDefinition,
    TaskSummary,
)
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    ENDED,
    NEEDS_INPUTS,
    SENT,
    LeaseState,
    transition,
)
from nbcluster.scheduler.state.wording import capitalized, label

_MOST_SUMMARIES = 300


def define(state: SchedulerState, process: Process, task_spec: m.TaskSpec) -> None:
    owner = process.owner
    depth = process.lease.sched_class.depth + 1 if process.lease else int(bool(process.node))
    key = (owner.id, task_spec.origin, task_spec.name, task_spec.kind)
    summary = state.summaries.get(key)
    if summary is None:
        summary = TaskSummary(
            f"{SUMMARY_PREFIX}{state.next()}", owner, task_spec.name, task_spec.kind, task_spec.origin
        )
        state.summaries[key] = summary
    request = replace(task_spec.request, name="", if_exists="")
    caller = process.id if process.lease and process.lease.actor else task_spec.parent or process.id
    entry = objects.create(state, process, task_spec.id)
    state.definitions[task_spec.id] = TaskDefinition(
        task_spec, entry, process.id, caller, owner, depth, summary, request
    )
    objects.add_refs(state, task_spec.refs)


def create(
    state: SchedulerState, task_id: str, definition: TaskDefinition, args: m.Value, deps: tuple[str, ...]
) -> Task:
    """Register a task. It comes out of `state.unblocked` when its inputs are there."""
    state.counter += 1
    task = state.tasks[task_id] = Task(task_id, definition, args, deps, state.counter, state.now)
    definition.entry.ref_count += 1
    summary = definition.summary
    if not summary.unsettled:
        key = (definition.owner.id, summary.origin, summary.name, summary.kind)
        summary = definition.summary = state.summaries.setdefault(key, summary)
    summary.unsettled += 1
    summary.latest = task
    if args.refs:
        objects.add_refs(state, args.refs)
    if deps:
        wait_for_inputs(state, task)
    if definition.depth and (parent := state.tasks.get(definition.task_spec.parent)):
        if parent.children is None:
            parent.children = set()
        parent.children.add(task_id)
    if definition.request.group and (group := state.groups.get(definition.request.group)):
        group.tasks[task] = None
    if not task.missing or failed_input(state, task):
        state.unblocked.append(task)
    return task


def wait_for_inputs(state: SchedulerState, task: Task) -> None:
    """Count the inputs that are not there, of a task that has none counted."""
    for dep in task.deps:
        entry = state.entries.get(dep)
        if entry is not None and entry.value is None:
            task.missing += 1
            task.has_waited = True
            if entry.dependents is None:
                entry.dependents = []
            entry.dependents.append(task)
            if (producer := state.tasks.get(dep)) and producer.state is SENT and producer.lease:
                state.changed_leases[producer.lease] = None  # This task may be sent right behind it.


def failed_input(state: SchedulerState, task: Task) -> m.Value | None:
    for dep in task.deps:
        entry = state.entries.get(dep)
        if entry is None:
            return objects.UNKNOWN
        if entry.value is not None and entry.value.error:
            return entry.value
    return None


def requeue(state: SchedulerState, task: Task) -> None:
    """Put back work that had been sent. A group may have been removed meanwhile."""
    group = state.groups.get(task.definition.request.group)
    if task.definition.request.group and (group is None or group.state is GroupState.REMOVED):
        objects.settle(state, task, m.failure(m.CANCELLED, "Its placement group was removed."))
    elif task.state is SENT and task.missing:  # It was part of a chain.
        transition(task, NEEDS_INPUTS)
        task.lease = None
    else:
        queues.enqueue(state, task, front=True)


def done(state: SchedulerState, lease: Lease, task: Task, message: m.Done) -> None:
    del lease.tasks[task.id]
    lease.activity = ""
    seconds = message.seconds
    lease.progressed = lease.sched_class.moved = state.now
    if lease.blocked:
        leases.resume(state, lease)
    sched_class = lease.sched_class
    sched_class.seconds = (
        max(seconds, (sched_class.seconds + seconds) / 2) if sched_class.seconds < 0.05 else seconds
    )
    if sched_class.request.concurrency and len(lease.tasks) >= lease.at_once:
        *_, successor = lease.running
        successor.started = state.now
    state.changed_leases[lease] = None
    value = message.value
    lease.last_succeeded = None if value.error else task.definition
    sched_class.plain_results = 0 if value.error or value.refs else sched_class.plain_results + 1
    if value.error == m.NOT_HANDED_ON:
        if task.state is SENT and task.interrupted:
            objects.settle(state, task, _cancellation(task))
        elif task.state is SENT:
            requeue(state, task)
        return
    if value.error == m.INPUT_LOST:
        if task.state is SENT and not task.interrupted and not _reads(state, task, value.segment):
            transition(task, NEEDS_INPUTS)  # It never began, so this uses no retry.
            state.unblocked.append(task)
            return
        value = m.failure("ObjectLostError", value.note)
    leases.record(state, lease, task, seconds, bool(value.note))
    if task.state is SENT:
        if value.segment and not value.error and (entry := state.entries.get(task.id)):
            recipes.record(state, task, task.id, entry, value.segment)
        objects.settle(state, task, value)


def _reads(state: SchedulerState, task: Task, segment: str) -> bool:
    """Whether one of its inputs is still that segment, and so is not being computed again."""
    values = (state.entries[dep].value for dep in task.deps)
    return bool(segment) and any(value and value.segment == segment for value in values)


def cancel(
    state: SchedulerState, task: Task, how: m.StopKind | Literal["unless running"], reason: str = ""
) -> None:
    """Cancel a task and all that it submitted. Running work holds its resources until it has stopped."""
    todo = [task]
    while todo:
        task = todo.pop()
        if task.state in ENDED:
            continue
        task_spec = task.definition.task_spec
        if task_spec.takes_part and task.deps and (whole := state.tasks.get(task.deps[0])):
            todo.append(whole)  # Its outcome becomes this one's.
            continue
        if task_spec.takes_part and how == "ask":
            continue  # The result is there, and stopping must not lose it.
        lease = task.lease if task.state is SENT else None
        running = bool(lease and task in lease.running)
        if lease and how == "unless running":
            return  # Even one that was sent ahead may have started by now.
        if lease and _is_followed(state, task):
            state.put_off_cancels[task] = how, reason
            leases.recall(state, lease)
            continue
        if lease and lease.state is LeaseState.OPEN:
            spares_actor = how == "kill" and task_spec.kind == "call"
            kind = how if running and how != "unless running" and not spares_actor else "cancel"
            state.outbox[lease.node.id].append(m.Interrupt(lease.id, task.id, kind))
        children = (state.tasks.get(child) for child in sorted(task.children or ()))
        # An actor or a group is ended by its own rules, not by the task that made it.
        todo += [child for child in children if child and child.definition.task_spec.kind in ("task", "call")]
        if not (running and how in ("interrupt", "ask", "abort")):
            objects.settle(state, task, _cancellation(task, reason))
        else:
            task.interrupted = True
        how = "kill" if how == "kill" else "cancel"


def _is_followed(state: SchedulerState, task: Task) -> bool:
    """Whether the next task of a chain may have its result already. If so, it is too late to cancel it."""
    entry = state.entries.get(task.id)
    return bool(entry and entry.dependents and entry.dependents[0].state is SENT)


def cancel_again(state: SchedulerState) -> None:
    """What was put off, until the rest of its chain came back or it ended."""
    put_off, state.put_off_cancels = state.put_off_cancels, {}
    for task, (how, reason) in put_off.items():
        cancel(state, task, how, reason)


def _cancellation(task: Task, reason: str = "") -> m.Value:
    text = f"{capitalized(label(task.definition))} was cancelled{reason and ': ' + reason}."
    return m.failure(m.CANCELLED, text)


def taken_back(state: SchedulerState, lease: Lease, message: m.Returned) -> list[Task]:
    """The tasks that a node gave back and that are still wanted. They have not used a retry."""
    lease.recalling = False
    returned = [task for task_id in message.ids if (task := lease.tasks.pop(task_id, None))]
    leases.note_sent_ahead(state, lease)
    if not lease.tasks:
        state.changed_leases[lease] = None
    for task in returned:
        if task.state is SENT and task.interrupted:
            objects.settle(state, task, _cancellation(task))
    return [task for task in returned if task.state is SENT]


def lost(state: SchedulerState, lease: Lease, error: str, reason: str, started: list[str]) -> None:
    """The worker of a lease has gone."""
    victims = list(lease.tasks.values())
    leases.release(state, lease)
    for task in reversed(victims):
        if task.state is not SENT:
            continue
        if task.id not in started and not task.interrupted:
            requeue(state, task)
            continue
        request, fails_at = task.definition.request, lease.sched_class.fails_at
        hopeless = fails_at is not None and fails_at <= state.now
        if (
            error == "WorkerLostError"
            and task.attempt < request.retries
            and not task.interrupted
            and not hopeless
        ):
            task.attempt += 1
            state.settled.append((task, m.Value()))  # Ends the groups that the lost attempt made.
            requeue(state, task)
            continue
        text = f"{capitalized(label(task.definition))} {reason}"
        if error == "WorkerLostError" and task.attempt:
            text += f" It was tried {plural(task.attempt + 1, 'time')}."
        objects.settle(state, task, m.failure(error, text))


def fail_deadlocked(state: SchedulerState, found: Deadlock) -> None:
    victim = found.victim
    if victim.state in ENDED:
        return
    if victim.lease and victim.state is SENT:
        state.outbox[victim.lease.node.id].append(m.Interrupt(victim.lease.id, victim.id))
    objects.settle(state, victim, m.failure("DeadlockError", found.explanation))


def forget_old_summaries(state: SchedulerState) -> None:
    if len(state.summaries) > _MOST_SUMMARIES:
        finished = sorted((t.changed, key) for key, t in state.summaries.items() if not t.unsettled)
        for _, key in finished[: len(state.summaries) - _MOST_SUMMARIES // 2]:
            del state.summaries[key]
