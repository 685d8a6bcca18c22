"""Actors and workspaces: names, ordered calls, restarts and ends."""

from collections import deque

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import plural
from nbcluster.protocol.states import ActorState
from nbcluster.scheduler.lifecycle import leases, objects, queues, tasks
from nbcluster.scheduler.state.records import (
    NOTHING,
    Actor,
    BufferedOutput,
    Lease,
    Owner,
    Task,
    TaskDefinition,
)
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    ENDED,
    NEEDS_INPUTS,
    QUEUED,
    SENT,
    transition,
)
from nbcluster.scheduler.state.wording import capitalized, headline, label

CALLS_AHEAD = 2_000
_AHEAD_SECONDS = 0.02


def _name(definition: TaskDefinition) -> tuple[str, str] | None:
    """A workspace is known only to its own notebook, unless it is detached."""
    task_spec = definition.task_spec
    named = task_spec.request.name and (task_spec.kind == "actor" or task_spec.request.detached)
    return (task_spec.kind, task_spec.request.name) if named else None


def create(state: SchedulerState, definition: TaskDefinition, message: m.Submit) -> None:
    request = definition.task_spec.request
    owner = Owner(message.id) if request.detached else definition.owner
    actor = state.actors[message.id] = Actor(message.id, definition, message.args, message.deps, owner)
    # A restart needs these again.
    objects.add_refs(state, (definition.task_spec.id, *message.args.refs))
    tasks.create(state, message.id, definition, message.args, message.deps)
    if name := _name(definition):
        if rival := state.names.get(name):
            own = rival.definition.owner is definition.owner
            if (request.if_exists or ("replace" if own else "error")) != "replace":
                end(state, actor, "was not made, as its name is taken.")
                state.ended_actors.pop()  # Its maker gets the other one, or an error: it never existed.
                return
            if queues.would_refuse(state, definition):
                return  # A mistake in the new request must not cost the old actor its state.
            end(state, rival, "was replaced by a new one of the same name.")
        state.names[name] = actor
        objects.add_refs(state, [actor.id])


def call(state: SchedulerState, task: Task) -> None:
    """Note a new call's place in its caller's order."""
    actor = state.actors.get(task.definition.task_spec.actor)
    if actor is None:
        text = "The actor that this handle led to has ended, or belonged to another cluster."
        objects.settle(state, task, m.failure("ActorDiedError", text))
    elif actor.state is ActorState.DEAD:
        objects.settle(state, task, actor.death)
    elif task.missing or task.definition.caller in actor.held_back:
        actor.held_back.setdefault(task.definition.caller, deque()).append(task)


def call_ready(state: SchedulerState, task: Task) -> None:
    actor = state.actors[task.definition.task_spec.actor]
    state.changed_actors[actor] = None
    transition(task, QUEUED)
    if task.definition.caller not in actor.held_back:
        actor.ready.append(task)


def _admit_held_back(actor: Actor) -> None:
    """Each caller's calls become ready in order, up to the first that still lacks an input."""
    for caller, line in list(actor.held_back.items()):
        while line and line[0].state is not NEEDS_INPUTS:
            actor.ready.append(line.popleft())
        if not line:
            del actor.held_back[caller]


def send_calls(state: SchedulerState, actor: Actor) -> None:
    if actor.held_back:
        _admit_held_back(actor)
    lease, ready = actor.lease, actor.ready
    if ready and lease and actor.state is ActorState.ALIVE:
        most = _most_calls(lease)
        while ready and len(lease.tasks) < most:
            task = ready.popleft()
            if task.state is QUEUED:
                leases.send(state, lease, task)


def _most_calls(lease: Lease) -> int:
    """A call on a node that is lost may have run. So an actor that could restart is sent little ahead."""
    if not lease.sched_class.request.restarts:
        return CALLS_AHEAD
    return min(CALLS_AHEAD, lease.at_once + int(_AHEAD_SECONDS / (lease.sched_class.seconds + 1e-5)))


def constructed(state: SchedulerState, task: Task, value: m.Value) -> None:
    actor = state.actors.get(task.id)
    if actor is None or actor.state is ActorState.DEAD or task.state not in ENDED or task.id in state.tasks:
        return
    if value.error == m.RAISED:
        creation_failed(state, actor, f"Its constructor raised {headline(value.note)}", cause=value)
    elif value.error and task.is_restart:
        end(state, actor, f"could not be restarted. {value.note}", "ActorDiedError")
    elif value.error:
        creation_failed(state, actor, value.note, value.error)
    elif actor.state is ActorState.STARTING:
        transition(actor, ActorState.ALIVE)
        if actor.lease:
            actor.lease.sched_class.seconds = 1.0  # The constructor's time says nothing of the calls'.
        state.changed_actors[actor] = None
        if not actor.definition.request.restarts:
            _drop_arguments(state, actor)


def creation_failed(
    state: SchedulerState, actor: Actor, why: str, error: str = "", cause: m.Value = NOTHING
) -> None:
    if error not in ("UnschedulableError", "DeadlockError"):
        error = m.ACTOR_NOT_MADE
    end(state, actor, f"could not be made. {why}", error, cause)


def _drop_arguments(state: SchedulerState, actor: Actor) -> None:
    objects.remove_refs(state, actor.args.refs)
    actor.args, actor.deps = NOTHING, ()


def lost(
    state: SchedulerState, actor: Actor, lease: Lease, error: str, reason: str, started: list[str]
) -> None:
    """The actor's process has gone. Calls that it had not started wait for the next one, if there is one."""
    victims = list(lease.tasks.values())
    leases.release(state, lease)
    actor.lease = None
    if actor.state is ActorState.DEAD:
        return
    request = actor.definition.request
    again = actor.restarts < request.restarts
    for task in reversed(victims):
        if task.state is not SENT or task.id == actor.id:
            continue
        if task.id in started:
            if error in ("MemoryLimitError", "TimeLimitError"):
                objects.settle(
                    state, task, m.failure(error, f"{capitalized(label(actor.definition))} {reason}")
                )
                continue
            retries = task.definition.request.call_retries
            if again and task.attempt >= (request.retries if retries is None else retries):
                who = capitalized(label(actor.definition))
                text = f"{who} {reason} It is being restarted, but this call is lost, and may have run."
                objects.settle(state, task, m.failure("ActorDiedError", text))
                continue
            task.attempt += 1
        transition(task, QUEUED)
        if again or task.id not in started:  # Else it fails below, and its row says where it ran.
            task.lease = None
        actor.ready.appendleft(task)
    if not again:
        spent = f" It had used its {plural(actor.restarts, 'restart')}." if actor.restarts else ""
        end(state, actor, reason + spent, "ActorDiedError")
        return
    actor.restarts += 1
    transition(actor, ActorState.RESTARTING)
    if (creation := state.tasks.get(actor.id)) is None:
        creation = tasks.create(state, actor.id, actor.definition, actor.args, actor.deps)
        creation.is_restart = True
    creation.attempt = actor.restarts
    state.settled.append((creation, NOTHING))  # Ends the groups that the lost process made.
    tasks.requeue(state, creation)


def end(
    state: SchedulerState, actor: Actor, reason: str, error: str = m.ACTOR_ENDED, cause: m.Value = NOTHING
) -> None:
    """`reason` continues a sentence that begins with the actor's name."""
    if actor.state is ActorState.DEAD:
        return
    # One that was never made has its constructor's failure to show. Closing an idle workspace is routine.
    was_made = actor.state is ActorState.ALIVE or actor.restarts > 0
    is_idle_workspace = (
        actor.definition.task_spec.kind == "workspace" and actor.lease and not actor.lease.tasks
    )
    actor.was_cut_short, actor.ended = was_made and not is_idle_workspace, state.now
    transition(actor, ActorState.DEAD)
    text = f"{capitalized(label(actor.definition))} {reason}"
    # Only a small cause is passed on: nothing holds a dead actor's segments.
    actor.death = m.Value(b"" if cause.refs else cause.data, error=error, note=text)
    calls = list(actor.ready)
    for line in actor.held_back.values():
        calls += line
    if actor.lease:
        calls += actor.lease.tasks.values()
        leases.kill(state, actor.lease)
    if creation := state.tasks.get(actor.id):
        calls.append(creation)
    actor.ready.clear()
    actor.held_back.clear()
    actor.output.clear()
    for task in calls:
        if task.state not in ENDED:
            objects.settle(state, task, actor.death)
    _drop_arguments(state, actor)
    objects.remove_refs(state, [actor.definition.task_spec.id])
    name = _name(actor.definition)
    if name and state.names.get(name) is actor:
        del state.names[name]
        objects.remove_refs(state, [actor.id])
    state.ended_actors.append(actor)
    state.newly_dead.append(actor)


def unreferenced(state: SchedulerState, actor: Actor) -> None:
    """No handle is left, and no call: each call holds its task spec, which holds the actor."""
    if actor.state is not ActorState.DEAD:
        end(state, actor, "ended when its last handle was dropped.")
        actor.was_cut_short = False
    del state.actors[actor.id]


def keep_output(actor: Actor, printed: BufferedOutput) -> None:
    """Keep the end of what a detached workspace prints, as its notebook may turn out to have gone."""
    actor.output.append(printed)
    actor.output_size += len(printed.output.text) + 100
    while actor.output_size > 1_000_000 and len(actor.output) > 1:
        actor.output_size -= len(actor.output.popleft().output.text) + 100
