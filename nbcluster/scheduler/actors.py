"""Actors and workspaces: names, ordered calls, restarts and ends."""

from collections import deque

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import plural
from nbcluster.scheduler import leases, objects, queues, tasks
from nbcluster.scheduler.state import (
    ENDED,
    NOTHING,
    Actor,
    Lease,
    Owner,
    Plan,
    Printed,
    Stage,
    State,
    Task,
    capital,
    headline,
    label,
)

CALLS_AHEAD = 2_000


def _name(plan: Plan) -> tuple[str, str] | None:
    """A workspace is known only to its own notebook, unless it is detached."""
    task_spec = plan.task_spec
    named = task_spec.request.name and (task_spec.kind == "actor" or task_spec.request.detached)
    return (task_spec.kind, task_spec.request.name) if named else None


def create(state: State, plan: Plan, message: m.Submit) -> None:
    request = plan.task_spec.request
    owner = Owner(message.id) if request.detached else plan.owner
    actor = state.actors[message.id] = Actor(message.id, plan, message.args, message.deps, owner)
    # A restart needs these again.
    objects.hold(state, (plan.task_spec.id, *message.args.refs))
    tasks.create(state, message.id, plan, message.args, message.deps)
    if name := _name(plan):
        if rival := state.names.get(name):
            own = rival.plan.owner is plan.owner
            if (request.if_exists or ("replace" if own else "error")) != "replace":
                end(state, actor, "was not made, as its name is taken.")
                state.ended_actors.pop()  # Its maker gets the other one, or an error: it never existed.
                return
            if queues.would_refuse(state, plan):
                return  # A mistake in the new request must not cost the old actor its state.
            end(state, rival, "was replaced by a new one of the same name.")
        state.names[name] = actor
        objects.hold(state, [actor.id])


def call(state: State, task: Task) -> None:
    """Note a new call's place in its caller's order."""
    actor = state.actors.get(task.plan.task_spec.actor)
    if actor is None:
        text = "The actor that this handle led to has ended, or belonged to another cluster."
        objects.settle(state, task, m.failure("ActorDiedError", text))
    elif actor.state == "dead":
        objects.settle(state, task, actor.death)
    elif task.missing or task.plan.caller in actor.held_back:
        actor.held_back.setdefault(task.plan.caller, deque()).append(task)


def call_ready(state: State, task: Task) -> None:
    actor = state.actors[task.plan.task_spec.actor]
    state.called[actor] = None
    task.stage = Stage.QUEUED
    if task.plan.caller not in actor.held_back:
        actor.ready.append(task)


def send_calls(state: State, actor: Actor) -> None:
    for caller, line in list(actor.held_back.items()):
        while line and line[0].stage is not Stage.NEEDS_INPUTS:
            actor.ready.append(line.popleft())
        if not line:
            del actor.held_back[caller]
    lease, ready = actor.lease, actor.ready
    if lease and actor.state == "alive":
        while ready and len(lease.tasks) < CALLS_AHEAD:
            task = ready.popleft()
            if task.stage is Stage.QUEUED:
                leases.send(state, lease, task)


def constructed(state: State, task: Task, value: m.Value) -> None:
    actor = state.actors.get(task.id)
    if actor is None or actor.state == "dead" or task.stage not in ENDED or task.id in state.tasks:
        return
    if value.error == m.RAISED:
        end(state, actor, f"could not be made. Its constructor raised {headline(value.note)}", cause=value)
    elif value.error and task.again:
        end(state, actor, f"could not be restarted. {value.note}")
    elif value.error:
        end(state, actor, f"could not be made. {value.note}", value.error)
    elif actor.state == "starting":
        actor.state = "alive"
        state.called[actor] = None
        if not actor.plan.request.restarts:
            _drop_arguments(state, actor)


def _drop_arguments(state: State, actor: Actor) -> None:
    objects.unhold(state, actor.args.refs)
    actor.args, actor.deps = NOTHING, ()


def lost(state: State, actor: Actor, lease: Lease, error: str, reason: str, started: list[str]) -> None:
    """The actor's process has gone. Calls that it had not started wait for the next one, if there is one."""
    victims = list(lease.tasks.values())
    leases.release(state, lease)
    actor.lease = None
    if actor.state == "dead":
        return
    request = actor.plan.request
    again = actor.restarts < request.restarts
    for task in reversed(victims):
        if task.stage is not Stage.SENT or task.id == actor.id:
            continue
        if task.id in started:
            if error in ("MemoryLimitError", "TimeLimitError"):
                objects.settle(state, task, m.failure(error, f"{capital(label(actor.plan))} {reason}"))
                continue
            if again and task.attempt >= request.retries:
                text = f"{capital(label(actor.plan))} {reason} It is being restarted, but this call is lost."
                objects.settle(state, task, m.failure("ActorDiedError", text))
                continue
            task.attempt += 1
        task.stage, task.lease = Stage.QUEUED, None
        actor.ready.appendleft(task)
    if not again:
        spent = f" It had used its {plural(actor.restarts, 'restart')}." if actor.restarts else ""
        end(state, actor, reason + spent)
        return
    actor.restarts += 1
    actor.state = "restarting"
    if (maker := state.tasks.get(actor.id)) is None:
        maker = tasks.create(state, actor.id, actor.plan, actor.args, actor.deps)
        maker.again = True
    maker.attempt = actor.restarts
    state.settled.append((maker, NOTHING))  # Ends the groups that the lost process made.
    tasks.requeue(state, maker)


def end(state: State, actor: Actor, reason: str, error: str = "", cause: m.Value = NOTHING) -> None:
    """`reason` continues a sentence that begins with the actor's name."""
    if actor.state == "dead":
        return
    actor.state = "dead"
    text = f"{capital(label(actor.plan))} {reason}"
    error = error if error in ("UnschedulableError", "DeadlockError") else "ActorDiedError"
    # Only a small cause is passed on: nothing holds a dead actor's segments.
    actor.death = m.Value(b"" if cause.refs else cause.data, error=error, note=text)
    calls = [*actor.ready, *(task for line in actor.held_back.values() for task in line)]
    if actor.lease:
        calls += actor.lease.tasks.values()
        leases.kill(state, actor.lease)
    if maker := state.tasks.get(actor.id):
        calls.append(maker)
    actor.ready.clear()
    actor.held_back.clear()
    actor.printed.clear()
    for task in calls:
        if task.stage not in ENDED:
            objects.settle(state, task, actor.death)
    _drop_arguments(state, actor)
    objects.unhold(state, [actor.plan.task_spec.id])
    name = _name(actor.plan)
    if name and state.names.get(name) is actor:
        del state.names[name]
        objects.unhold(state, [actor.id])
    state.ended_actors.append(actor)
    state.bereft.append(actor)


def unreferenced(state: State, actor: Actor) -> None:
    """No handle is left, and no call: each call holds its task spec, which holds the actor."""
    end(state, actor, "ended when its last handle was dropped.")
    del state.actors[actor.id]


def keep_output(actor: Actor, printed: Printed) -> None:
    """Keep the end of what a detached workspace prints, as its notebook may turn out to have gone."""
    actor.printed.append(printed)
    actor.printed_size += len(printed.output.text) + 100
    while actor.printed_size > 1_000_000 and len(actor.printed) > 1:
        actor.printed_size -= len(actor.printed.popleft().output.text) + 100
