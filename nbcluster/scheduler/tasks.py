"""A task's life: submitted, ready, finished, cancelled, taken back or lost."""

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import plural
from nbcluster.scheduler import leases, objects, queues
from nbcluster.scheduler.state import ENDED, Lease, Plan, Process, Stage, State, Tally, Task, capital, label

_TALLIES = 300


def define(state: State, process: Process, task_spec: m.TaskSpec) -> None:
    owner = process.owner
    depth = process.lease.sched_class.depth + 1 if process.lease else int(bool(process.node))
    key = (owner.id, task_spec.origin, task_spec.name, task_spec.kind)
    tally = state.tallies.get(key)
    if tally is None:
        tally = Tally(f"all-{state.next()}", owner, task_spec.name, task_spec.kind, task_spec.origin)
        state.tallies[key] = tally
    request = replace(task_spec.request, name="", if_exists="")
    caller = process.id if process.lease and process.lease.actor else task_spec.parent or process.id
    entry = objects.create(state, process, task_spec.id)
    state.plans[task_spec.id] = Plan(task_spec, entry, process.id, caller, owner, depth, tally, request)
    objects.hold(state, task_spec.refs)


def create(state: State, task_id: str, plan: Plan, args: m.Value, deps: tuple[str, ...]) -> Task:
    """Register a task. It comes out of `state.unblocked` when its inputs are there."""
    state.counter += 1
    task = state.tasks[task_id] = Task(task_id, plan, args, deps, state.counter, state.now)
    plan.entry.holds += 1
    tally = plan.tally
    if not tally.unsettled:
        key = (plan.owner.id, tally.origin, tally.name, tally.kind)
        tally = plan.tally = state.tallies.setdefault(key, tally)
    tally.unsettled += 1
    tally.latest = task
    if args.refs:
        objects.hold(state, args.refs)
    doomed = False
    for dep in deps:
        entry = state.entries.get(dep)
        if entry is None or entry.value is not None:
            doomed = doomed or entry is None or bool(entry.value and entry.value.error)
            continue
        task.missing += 1
        if entry.dependents is None:
            entry.dependents = []
        entry.dependents.append(task)
    if plan.depth and (parent := state.tasks.get(plan.task_spec.parent)):
        if parent.children is None:
            parent.children = set()
        parent.children.add(task_id)
    if plan.request.group and (group := state.groups.get(plan.request.group)):
        group.members[task] = None
    if doomed or not task.missing:
        state.unblocked.append(task)
    return task


def failed_input(state: State, task: Task) -> m.Value | None:
    for dep in task.deps:
        entry = state.entries.get(dep)
        if entry is None:
            return objects.UNKNOWN
        if entry.value is not None and entry.value.error:
            return entry.value
    return None


def requeue(state: State, task: Task) -> None:
    """Put back work that had been sent. A group may have been removed meanwhile."""
    group = state.groups.get(task.plan.request.group)
    if task.plan.request.group and (group is None or group.state == "removed"):
        objects.settle(state, task, m.failure(m.CANCELLED, "Its placement group was removed."))
    else:
        queues.enqueue(state, task, front=True)


def done(state: State, lease: Lease, task: Task, message: m.Done) -> None:
    del lease.tasks[task.id]
    seconds = task.seconds = message.seconds
    lease.progressed = lease.sched_class.moved = state.now
    if lease.blocked:
        leases.resume(state, lease)
    sched_class = lease.sched_class
    sched_class.seconds = (
        max(seconds, (sched_class.seconds + seconds) / 2) if sched_class.seconds < 0.05 else seconds
    )
    leases.record(state, lease, task, seconds, bool(message.value.note))
    state.touched[lease] = None
    if task.stage is Stage.SENT:
        objects.settle(state, task, message.value)


def cancel(state: State, task: Task, how: str, reason: str = "") -> None:
    """Cancel a task and all that it submitted. Running work holds its resources until it has stopped."""
    todo = [task]
    while todo:
        task = todo.pop()
        if task.stage in ENDED:
            continue
        lease = task.lease if task.stage is Stage.SENT else None
        running = bool(lease and lease.current is task)
        if lease and how == "unless running":
            return  # Even one that was sent ahead may have started by now.
        if lease and not lease.closing:
            state.outbox[lease.node.id].append(m.Interrupt(lease.id, task.id, kill=running and how == "kill"))
        children = (state.tasks.get(child) for child in sorted(task.children or ()))
        # An actor or a group is ended by its own rules, not by the task that made it.
        todo += [child for child in children if child and child.plan.task_spec.kind in ("task", "call")]
        if not (running and how == "interrupt"):
            text = f"{capital(label(task.plan))} was cancelled{reason and ': ' + reason}."
            objects.settle(state, task, m.failure(m.CANCELLED, text))
        else:
            task.note = "interrupted"
        how = "cancel"


def taken_back(state: State, lease: Lease, message: m.Returned) -> list[Task]:
    """The tasks that a node gave back and that are still wanted. They have not used a retry."""
    lease.recalling = False
    returned = [task for task_id in message.ids if (task := lease.tasks.pop(task_id, None))]
    leases.note_load(state, lease)
    if not lease.tasks:
        state.touched[lease] = None
    for task in returned:
        if task.stage is Stage.SENT and task.note:
            objects.settle(state, task, m.failure(m.CANCELLED, f"{capital(label(task.plan))} was cancelled."))
    return [task for task in returned if task.stage is Stage.SENT]


def lost(state: State, lease: Lease, error: str, reason: str, started: list[str]) -> None:
    """The worker of a lease has gone."""
    victims = list(lease.tasks.values())
    leases.release(state, lease)
    for task in reversed(victims):
        if task.stage is not Stage.SENT:
            continue
        if task.id not in started and not task.note:
            requeue(state, task)
            continue
        task.seconds = state.now - lease.progressed
        leases.record(state, lease, task, task.seconds, failed=True)
        request, doomed_at = task.plan.request, lease.sched_class.doomed_at
        hopeless = doomed_at is not None and doomed_at <= state.now
        if error == "WorkerLostError" and task.attempt < request.retries and not task.note and not hopeless:
            task.attempt += 1
            state.settled.append((task, m.Value()))  # Ends the groups that the lost attempt made.
            requeue(state, task)
            continue
        text = f"{capital(label(task.plan))} {reason}"
        if error == "WorkerLostError" and task.attempt:
            text += f" It was tried {plural(task.attempt + 1, 'time')}."
        objects.settle(state, task, m.failure(error, text))


def forget_old_tallies(state: State) -> None:
    if len(state.tallies) > _TALLIES:
        finished = sorted((t.changed, key) for key, t in state.tallies.items() if not t.unsettled)
        for _, key in finished[: len(state.tallies) - _TALLIES // 2]:
            del state.tallies[key]
