"""Granting resources with a worker, sending it tasks, lending its CPUs, and taking it all back."""

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import plural
from nbcluster.protocol.states import ActorState, GroupState, Status
from nbcluster.scheduler.policies import worker_limits
from nbcluster.scheduler.state.records import BusySpan, Capacity, Group, Lease, Process, SchedulingClass, Task
from nbcluster.scheduler.state.resources import Grant
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import CANCELLED, SENT, LeaseState, transition
from nbcluster.scheduler.state.wording import capitalized, label

_AT_ONCE = 0.05
_INLINE_INPUTS = 1024 * 1024
_BEING_RECOMPUTED = m.failure(m.INPUT_LOST, "An input was lost with its node.")
_HANDED_ON = m.Value(error=m.NOT_HANDED_ON)
_DONE, _FAILED, _CANCELLED = Status.DONE, Status.FAILED, Status.CANCELLED
"""Looking up a member is slow, and `record` runs for every task."""


def open_lease(
    state: SchedulerState, sched_class: SchedulingClass, task: Task, capacity: Capacity, grant: Grant
) -> Lease:
    node = capacity.node
    capacity.adjust(grant, -1)
    slots = grant.slots or (capacity.slot_total.items() if capacity.is_bundle else ())
    cores = tuple(sorted({node.spec.cores[slot % len(node.spec.cores)] for slot, _ in slots}))
    lease = Lease(str(state.next()), sched_class, node, capacity, grant, cores, state.now)
    state.leases[lease.id] = lease
    sched_class.leases[lease] = node.leases[lease] = None
    sched_class.owner.turn = node.granted_at = state.counter
    if capacity.is_bundle:
        state.groups[sched_class.request.group].leases[lease] = None
    owner = sched_class.owner
    if sched_class.kind in ("actor", "workspace"):
        actor = lease.actor = state.actors[task.id]
        transition(actor, ActorState.STARTING)
        actor.lease = actor.last_lease = lease
        actor.started, owner = state.now, actor.owner
    gpus = tuple(index for index, _ in grant.gpus)
    actor_id = task.id if lease.actor else ""
    reason = _reason(state, task)
    state.outbox[node.id].append(
        m.Open(lease.id, owner.id, sched_class.kind, sched_class.request, cores, gpus, reason, actor_id)
    )
    return lease


def _reason(state: SchedulerState, task: Task) -> str:
    definition = task.definition
    reason = label(definition)
    submitter = state.processes.get(definition.submitter)
    if submitter and submitter.lease and (by := submitter.lease.actor or submitter.lease.current):
        reason += f", submitted by {label(by.definition)} (pid {submitter.lease.pid})"
    origin = definition.task_spec.origin
    return f"{reason}, from {origin}" if origin and origin != definition.task_spec.name else reason


def send(state: SchedulerState, lease: Lease, task: Task) -> None:
    definition, node = task.definition, lease.node
    outbox = state.outbox[node.id]
    if node not in definition.sent_to:
        definition.sent_to[node] = None
        outbox.append(definition.task_spec)
    if not lease.tasks:
        lease.progressed = state.now
    transition(task, SENT)
    task.lease, task.started = lease, state.now
    lease.tasks[task.id] = task
    inputs = _inputs(state, task) if task.deps else ()
    run = m.Run(lease.id, task.id, definition.task_spec.id, task.args, inputs, task.attempt, task.has_waited)
    if definition.task_spec.listing and state.now > task.since + _AT_ONCE:
        run.has_waited = True  # The notebook's folder may have changed since.
    if (stream := task.stream) and stream.produced:
        run.resume = m.Resume(None if task.loss else stream.produced, tuple(sorted(stream.lost)))
        if not task.loss:
            state.send(definition.owner.id, _resumption(task, stream.produced))
    outbox.append(run)


def _resumption(task: Task, delivered: int) -> m.Notice:
    return m.Notice(
        f"{capitalized(label(task.definition))} lost its worker and starts again, skipping its first "
        f"{plural(delivered, 'item')}. If it yields other items this time, as after an unseeded shuffle, its "
        "stream repeats some and misses others. With retries=0 it would fail instead."
    )


def _inputs(state: SchedulerState, task: Task) -> tuple[tuple[str, m.Value | None], ...]:
    inputs = []
    size = 0
    for dep in task.deps:
        value = state.entries[dep].value or (_HANDED_ON if task.missing else _BEING_RECOMPUTED)
        size += len(value.data)
        inputs.append((dep, value if size <= _INLINE_INPUTS or value is _HANDED_ON else None))
    return tuple(inputs)


def record(state: SchedulerState, lease: Lease, task: Task, seconds: float, has_error: bool) -> None:
    """Note an attempt that has stopped, in whatever way. In the panel, a run of like tasks is one span."""
    busy_span, now = lease.busy_span, state.now
    cancelled = task.state is CANCELLED or (has_error and task.interrupted)
    outcome = _CANCELLED if cancelled else _FAILED if has_error else _DONE
    task.seconds = seconds
    state.attempts.append((task, lease, task.attempt, now, seconds, outcome))
    state.attempt_count += 1
    summary = task.definition.summary
    if (
        not busy_span
        or busy_span.summary is not summary
        or busy_span.cancelled != cancelled
        or seconds > 0.1
        or now - busy_span.end > 0.2
    ):
        busy_span = BusySpan(lease.node.name, lease.pid, summary, now - seconds, now, cancelled=cancelled)
        lease.busy_span = busy_span
        state.busy_spans.append(busy_span)
    busy_span.end = now
    busy_span.count += 1
    if outcome is _FAILED:
        busy_span.failed = True


def recall(state: SchedulerState, lease: Lease) -> None:
    """Ask for the tasks that were sent ahead and have not started."""
    if len(lease.tasks) > 1 and not lease.recalling and not lease.actor:
        lease.recalling = True
        state.outbox[lease.node.id].append(m.Recall(lease.id))


def note_sent_ahead(state: SchedulerState, lease: Lease) -> None:
    sched_class = lease.sched_class
    if len(lease.tasks) > 1 and not lease.actor:
        sched_class.sent_ahead[lease] = state.sent_ahead[sched_class] = None
    elif lease in sched_class.sent_ahead:
        del sched_class.sent_ahead[lease]
        if not sched_class.sent_ahead:
            del state.sent_ahead[sched_class]


def blocked(state: SchedulerState, process: Process, message: m.Blocked) -> None:
    lease = process.lease
    if lease is None:
        return
    if message.ids and lease.tasks:
        if not lease.blocked:
            _lend(state, lease, +1)
        lease.blocked = message
        state.blocked[lease] = None
        recall(state, lease)
    else:
        resume(state, lease)


def note_activity(state: SchedulerState, process: Process, message: m.Activity) -> None:
    if process.lease:
        process.lease.activity = message.text[:500]
        process.lease.progressed = state.now


def resume(state: SchedulerState, lease: Lease) -> None:
    """A lender runs again at once. If its CPUs are in use, `free` goes below zero until they return."""
    if lease.blocked:
        lease.blocked = None
        del state.blocked[lease]
        _lend(state, lease, -1)


def _lend(state: SchedulerState, lease: Lease, sign: int) -> None:
    lease.capacity.adjust(lease.lendable, sign)
    if worker_limits.may_be_at_limit(lease.sched_class, len(lease.sched_class.leases)):
        state.wake_node(lease.node)
    elif sign > 0:
        state.wake(lease.capacity)


def close(state: SchedulerState, lease: Lease) -> None:
    """End a lease that runs nothing. Its worker stays, for the next one."""
    state.outbox[lease.node.id].append(m.Close(lease.id, unhurried=not (lease.cores or lease.grant.gpus)))
    release(state, lease)


def kill(state: SchedulerState, lease: Lease) -> None:
    """End a lease's worker. The resources stay granted until it has really gone."""
    if lease.state is LeaseState.OPEN:
        transition(lease, LeaseState.KILLING)
        state.outbox[lease.node.id].append(m.Close(lease.id, kill=True))


def release(state: SchedulerState, lease: Lease) -> None:
    resume(state, lease)
    node, sched_class = lease.node, lease.sched_class
    lease.tasks = {}
    if state.parked is lease:
        state.parked = None
    transition(lease, LeaseState.RELEASED)
    note_sent_ahead(state, lease)
    del state.leases[lease.id], sched_class.leases[lease], node.leases[lease]
    sched_class.used = node.busy_at = state.now
    if lease.process and lease.process.lease is lease:
        lease.process.lease = None
    lease.process = lease.actor = None
    lease.capacity.adjust(lease.grant, +1)
    state.wake(lease.capacity)
    if node.spec.max_workers or worker_limits.may_be_at_limit(sched_class, len(sched_class.leases) + 1):
        state.wake_node(node)
    if lease.capacity.is_bundle:
        group = state.groups[sched_class.request.group]
        del group.leases[lease]
        if group.state is not GroupState.READY:
            return_bundles(state, group)


def return_bundles(state: SchedulerState, group: Group) -> None:
    """Give a group's reservation back to its nodes, once nothing runs in it."""
    if group.leases:
        return
    for bundle, grant in group.bundles:
        node = bundle.node
        node.capacity.adjust(grant, +1)
        node.groups.pop(group, None)
        node.busy_at = state.now
        state.wake(node.capacity)
    group.bundles = []
    if group.state is GroupState.REMOVED:
        del state.groups[group.id]
        state.ended_groups.append(group)
    elif group.definition.sched_class:
        state.woken[group.definition.sched_class] = None
