"""The scheduler's entry point: events go in through `handle`, and messages come out of `commands`.

How it works. Ready work joins the queue of its *scheduling class* (owner, depth and request). `dispatch`
grants the head of a queue a *lease*: named cores and GPUs on a node, and a worker. A lease runs one task
after another, or one actor. Whatever gives resources back wakes the classes that found that place full.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.states import GroupState
from nbcluster.scheduler import (
    actors,
    deadlock,
    dispatch,
    groups,
    leases,
    members,
    objects,
    pools,
    questions,
    queues,
    starvation,
    tasks,
    worker_limits,
)
from nbcluster.scheduler.state import BufferedOutput, Node, Process, SchedulerState, Task
from nbcluster.scheduler.transitions import ENDED, TaskState
from nbcluster.scheduler.vetting import CHECKS

TICK = 0.1
"""How often to call `tick` while the scheduler is `busy`."""


class PeerError(Exception):
    """A peer sent a message that it has no business sending."""


@dataclass
class ClientJoined:
    pass


@dataclass
class PeerLeft:
    reason: str
    may_return: bool = False


class Scheduler:
    def __init__(self) -> None:
        self.state = SchedulerState()
        self._swept = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.state.tasks or self.state.draining)

    def handle(self, sender: str, event: ClientJoined | PeerLeft | Sequence[m.Message], now: float) -> None:
        state = self.state
        state.now = now
        process, node = state.processes.get(sender), state.nodes.get(sender)
        if isinstance(event, ClientJoined):
            members.client_joined(state, sender)
        elif isinstance(event, PeerLeft):
            if node:
                members.node_left(state, node, event.reason, event.may_return)
            elif process:
                members.client_left(state, process)
        elif process:
            process.heard = now
            for message in event:
                _from_process(state, process, message)
                if state.unblocked or state.settled or state.newly_dead:
                    _follow_consequences(state)
        elif node:
            for message in event:
                handler = _FROM_NODE.get(type(message))
                if handler is None:
                    raise PeerError(f"a node's {type(message).__name__}")
                if type(message) in CHECKS:
                    _validate(state, message)
                handler(state, node, message)
                if state.unblocked or state.settled or state.newly_dead:
                    _follow_consequences(state)
        else:
            for message in event:
                if isinstance(message, m.Join):
                    _validate(state, message)
                    members.node_joined(state, sender, message)
        _follow_consequences(state)

    def tick(self, now: float) -> None:
        state = self.state
        state.now = now
        dispatch.tick(state)
        pools.tick(state)
        if now - self._swept >= 0.5:
            self._swept = now
            queues.tick(state)
            _follow_consequences(state)
            worker_limits.tick(state)
            starvation.tick(state)
            deadlock.tick(state)
            tasks.forget_old_summaries(state)
            _follow_consequences(state)

    def commands(self) -> dict[str, list[m.Message]]:
        """Place what can be placed, and return the messages to send, by receiver."""
        state = self.state
        _place(state)
        commands = dict(state.outbox)
        state.outbox.clear()
        return commands


def _place(state: SchedulerState) -> None:
    if state.reservation:
        starvation.drop_if_served(state)
    while state.changed_leases or state.woken or state.changed_actors:
        dispatch.dispatch(state)
        _follow_consequences(state)


def _follow_consequences(state: SchedulerState) -> None:
    while True:
        if state.settled:
            _settled(state, *state.settled.pop())
        elif state.newly_dead:
            actor = state.newly_dead.pop()
            groups.creator_ended(state, actor.id)
            if actor.definition.request.detached:
                members.owner_ended(state, actor.owner)
        elif state.unblocked:
            _unblocked(state, state.unblocked.popleft())
        elif state.unreferenced:
            object_id = state.unreferenced.pop()
            entry = state.entries.get(object_id)
            if entry and not entry.ref_count:
                objects.free(state, object_id, entry)
                if object_id in state.actors:
                    actors.unreferenced(state, state.actors[object_id])
        else:
            return


def _unblocked(state: SchedulerState, task: Task) -> None:
    if task.state is not TaskState.NEEDS_INPUTS:
        return
    task_spec = task.definition.task_spec
    if task.deps and (error := tasks.failed_input(state, task)):
        objects.settle(state, task, error)
    elif task_spec.actor:
        actors.call_ready(state, task)
    else:
        queues.enqueue(state, task)


def _settled(state: SchedulerState, task: Task, value: m.Value) -> None:
    """A task has ended, or one attempt at it has."""
    task_spec = task.definition.task_spec
    if task.state not in ENDED or task_spec.kind not in ("actor", "workspace"):
        groups.creator_ended(state, task.id)
    if task.state not in ENDED:
        return
    if (parent := state.tasks.get(task_spec.parent)) and parent.children:
        parent.children.discard(task.id)
    if group := state.groups.get(task_spec.request.group):
        group.tasks.pop(task, None)
    if task_spec.kind in ("actor", "workspace"):
        actors.constructed(state, task, value)
    elif task_spec.kind == "group":
        groups.made(state, task, value)
    elif task.id in state.preparations:
        members.prepared(state, task, value)


def _from_process(state: SchedulerState, process: Process, message: m.Message) -> None:
    handler = _FROM_PROCESS.get(type(message))
    if handler is None:
        raise PeerError(f"a client's {type(message).__name__}")
    if isinstance(message, _MAKING) and (
        message.id in state.entries or message.id in state.tasks or message.id in state.groups
    ):
        raise PeerError("an id that is in use")
    if type(message) in CHECKS:
        _validate(state, message)
    handler(state, process, message)


def _validate(state: SchedulerState, message: m.Message) -> None:
    if objection := CHECKS[type(message)](state, message):
        raise PeerError(objection)


def _submit(state: SchedulerState, process: Process, message: m.Submit) -> None:
    definition = state.definitions.get(message.task_spec)
    if definition is None or (message.deps and not set(message.deps).issubset(message.args.refs)):
        raise PeerError("a submission without its task spec or its inputs")
    objects.create(state, process, message.id)
    task_spec = definition.task_spec
    kind = task_spec.kind
    if kind == "group":
        groups.create(state, process, definition, message.id)
    elif kind == "actor" or kind == "workspace":
        actors.create(state, definition, message)
    else:
        task = tasks.create(state, message.id, definition, message.args, message.deps)
        if task_spec.actor:
            actors.call(state, task)
            return
    if not definition.owner.alive or definition.request.group or message.deps:
        _refuse_if_hopeless(state, message.id)


def _refuse_if_hopeless(state: SchedulerState, task_id: str) -> None:
    """Fail at once what would otherwise fail only when its inputs came, or never."""
    task = state.tasks.get(task_id)
    if task is None:
        return
    definition = task.definition
    group = state.groups.get(definition.request.group)
    if definition.request.group and (group is None or group.state is GroupState.REMOVED):
        text = "Its placement group has been removed. Make a new one."
        objects.settle(state, task, m.failure("UnschedulableError", text))
    elif not definition.owner.alive and not state.tasks.get(definition.task_spec.parent):
        tasks.cancel(state, task, "cancel", "the notebook or program that it belongs to has ended")
    elif task.missing and (sched_class := queues.sched_class_of(state, definition)).fails_at is not None:
        queues.refuse(state, task, sched_class)


def _cancel(state: SchedulerState, process: Process, message: m.Cancel) -> None:
    if task := state.tasks.get(message.id):
        to_cancel = [task]
    elif message.id.startswith("all-"):
        to_cancel = [
            t
            for t in state.tasks.values()
            if t.definition.summary.id == message.id and t.definition.owner is process.owner
        ]
    else:
        return
    for task in reversed(to_cancel):
        tasks.cancel(state, task, message.how)


def _ask(state: SchedulerState, process: Process, message: m.Ask) -> None:
    """An answer must not depend on whether earlier messages came in the same batch."""
    _follow_consequences(state)
    _place(state)
    questions.ask(state, process, message)


def _end(state: SchedulerState, process: Process, message: m.End) -> None:
    if actor := state.actors.get(message.id):
        actors.end(state, actor, message.reason)
    elif group := state.groups.get(message.id):
        groups.remove(state, group, message.reason)


def _on_join(state: SchedulerState, process: Process, message: m.OnJoin) -> None:
    definition = state.definitions.get(message.task_spec)
    if definition is None or definition.task_spec.kind != "task" or definition.request.group:
        raise PeerError("an on_join without its task spec")
    if definition.owner is not process.owner or not set(message.deps).issubset(message.args.refs):
        raise PeerError("an on_join with another's task spec, or without its inputs")
    if definition.owner.alive:  # Else nothing would ever remove it.
        members.add_on_join(state, process, message)


def _done(state: SchedulerState, node: Node, message: m.Done) -> None:
    lease = state.leases.get(message.lease)
    if lease and lease.node is node and (task := lease.tasks.get(message.id)):
        tasks.done(state, lease, task, message)


def _returned(state: SchedulerState, node: Node, message: m.Returned) -> None:
    lease = state.leases.get(message.lease)
    if lease and lease.node is node and not lease.actor:
        for task in reversed(tasks.taken_back(state, lease, message)):
            tasks.requeue(state, task)


def _output(state: SchedulerState, node: Node, message: m.Output) -> None:
    reader = maker_of(message.tag)
    state.send(reader, message)
    if (actor := state.actors.get(message.actor)) and actor.definition.request.detached:
        listener = maker_of(actor.listener)
        if listener != reader and listener in state.processes:
            state.send(listener, m.Output(actor.listener, message.kind, message.text))
            reader = listener
        actors.keep_output(actor, BufferedOutput(message, state.now, state.processes.get(reader)))


def _relay(state: SchedulerState, node: Node, message: m.Relay) -> None:
    if process := node.processes.get(message.process):
        _from_process(state, process, message.message)


def _node_asks(state: SchedulerState, node: Node, message: m.Ask) -> None:
    if isinstance(message.query, m.Locate):
        answer = objects.locate(state, message.query.segment)
    elif isinstance(message.query, m.Ping):
        answer = None
    else:
        raise PeerError(f"a node's {type(message.query).__name__}")
    state.send(node.id, m.Answer(message.id, m.encode(answer)))


_MAKING = (m.Submit, m.TaskSpec, m.Put, m.Announce)
_FROM_PROCESS: dict[type, Callable[[SchedulerState, Process, Any], None]] = {
    m.TaskSpec: tasks.define,
    m.Submit: _submit,
    m.OnJoin: _on_join,
    m.Put: objects.put,
    m.Announce: objects.announce,
    m.Acquire: objects.acquire,
    m.Release: objects.release,
    m.Watch: objects.watch,
    m.Cancel: _cancel,
    m.End: _end,
    m.Blocked: leases.blocked,
    m.Ask: _ask,
    m.Promise: pools.promise,
    m.Write: lambda state, _, message: state.send(m.HEAD, message),
    m.Drain: lambda state, _, message: pools.drain(state, message),
    m.Read: lambda state, _, message: questions.read(state, message),
}
_FROM_NODE: dict[type, Callable[[SchedulerState, Node, Any], None]] = {
    m.Done: _done,
    m.Opened: members.opened,
    m.Returned: _returned,
    m.Exited: members.worker_exited,
    m.Output: _output,
    m.Relay: _relay,
    m.Usage: members.usage,
    m.Ask: _node_asks,
    m.Copied: lambda state, node, message: objects.copied(state, node.id, message),
    m.Notice: lambda state, _, message: state.broadcast(message),
    m.Drain: lambda state, _, message: pools.drain(state, message),
    m.Read: lambda state, _, message: questions.read(state, message),
    m.Answer: lambda state, _, message: questions.answer(state, message),
}
