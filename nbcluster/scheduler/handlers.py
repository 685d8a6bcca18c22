"""What the scheduler does with each kind of message, by who sent it."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.states import GroupState
from nbcluster.scheduler import queries
from nbcluster.scheduler.lifecycle import (
    actors,
    clients,
    consequences,
    copies,
    dispatch,
    groups,
    leases,
    nodes,
    objects,
    parking,
    pools,
    queues,
    small_values,
    streams,
    tasks,
    workers,
)
from nbcluster.scheduler.state.records import SUMMARY_PREFIX, BufferedOutput, Node, Process, Stream
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.validation import CHECKS, PeerError


def from_process(state: SchedulerState, process: Process, message: m.Message) -> None:
    handler = FROM_PROCESS.get(type(message))
    if handler is None:
        raise PeerError(f"a client's {type(message).__name__}")
    check = CHECKS.get(type(message))
    if check and (problem := check(state, message)):
        raise PeerError(problem)
    handler(state, process, message)


def from_node(state: SchedulerState, node: Node, message: m.Message) -> None:
    handler = FROM_NODE.get(type(message))
    if handler is None:
        raise PeerError(f"a node's {type(message).__name__}")
    check = CHECKS.get(type(message))
    if check and (problem := check(state, message)):
        raise PeerError(problem)
    handler(state, node, message)


def from_newcomer(state: SchedulerState, sender: str, message: m.Message) -> None:
    """A peer that the scheduler does not know can only join as a node."""
    if isinstance(message, m.Join):
        if problem := CHECKS[m.Join](state, message):
            raise PeerError(problem)
        nodes.node_joined(state, sender, message)
        for task_spec in message.workspaces if sender in state.nodes else ():
            _take_in(state, task_spec)


def _take_in(state: SchedulerState, workspace: m.TaskSpec) -> None:
    """A workspace from an earlier head is made as any detached one is, by a client that then leaves."""
    name = f"earlier{state.next()}"
    clients.client_joined(state, name)
    maker = state.processes[name]
    from_process(state, maker, replace(workspace, id=f"{name}-1"))
    from_process(state, maker, m.Submit(f"{name}-2", f"{name}-1", m.Value()))
    consequences.follow(state)
    clients.client_left(state, maker)


def from_head(state: SchedulerState, message: m.AnyMessage) -> None:
    if isinstance(message, m.Answer):
        queries.answer(state, message)
    elif isinstance(message, m.Read):
        queries.read(state, message)
    elif isinstance(message, m.Copied):
        copies.copied(state, m.HEAD, message)
    elif isinstance(message, m.Put):
        small_values.could_not_spill(state, message.id, message.value)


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
        if task_spec.streams:
            task.stream = Stream(task.id)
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
    elif definition := state.definitions.get(message.id):
        to_cancel = [it for it in state.tasks.values() if it.definition is definition and not it.loss]
    elif message.id.startswith(SUMMARY_PREFIX):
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
    consequences.follow(state)
    dispatch.dispatch(state)
    parking.close(state)
    queries.ask(state, process, message)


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
        nodes.add_on_join(state, process, message)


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
    process = node.processes.get(message.process)
    if process and not process.is_expelled:
        try:
            from_process(state, process, message.message)
        except PeerError as error:
            workers.expel(state, process, f"it sent {error}")


def _node_asks(state: SchedulerState, node: Node, message: m.Ask) -> None:
    if isinstance(message.query, m.Locate):
        answer = objects.locate(state, message.query.segment)
    elif isinstance(message.query, m.Ping):
        answer = None
    else:
        raise PeerError(f"a node's {type(message.query).__name__}")
    state.send(node.id, m.Answer(message.id, m.encode(answer)))


FROM_PROCESS: dict[type, Callable[[SchedulerState, Process, Any], None]] = {
    m.TaskSpec: tasks.define,
    m.Submit: _submit,
    m.OnJoin: _on_join,
    m.Put: objects.put,
    m.Announce: objects.announce,
    m.Acquire: objects.acquire,
    m.Release: objects.release,
    m.Watch: objects.watch,
    m.Yield: streams.yielded,
    m.Taken: streams.taken,
    m.BackUp: copies.back_up,
    m.Forked: clients.forked,
    m.Cancel: _cancel,
    m.End: _end,
    m.Blocked: leases.blocked,
    m.Keep: workers.keep,
    m.Warm: workers.warm,
    m.Cool: workers.cool,
    m.Ask: _ask,
    m.Promise: pools.promise,
    m.JobEnded: nodes.job_ended,
    m.Activity: leases.note_activity,
    m.Forward: lambda state, _, message: queries.forward(state, message),
    m.Answer: lambda state, _, message: queries.answer(state, message),
    m.Write: lambda state, _, message: state.send(m.HEAD, message),
    m.Drain: lambda state, _, message: pools.drain(state, message),
    m.Read: lambda state, _, message: queries.read(state, message),
}
FROM_NODE: dict[type, Callable[[SchedulerState, Node, Any], None]] = {
    m.Done: _done,
    m.Opened: workers.opened,
    m.Returned: _returned,
    m.Exited: workers.worker_exited,
    m.Output: _output,
    m.Relay: _relay,
    m.Usage: nodes.usage,
    m.Logged: nodes.logged,
    m.Ask: _node_asks,
    m.Forward: lambda state, _, message: queries.forward(state, message),
    m.Copied: lambda state, node, message: copies.copied(state, node.id, message),
    m.Notice: lambda state, _, message: state.broadcast(message),
    m.Drain: lambda state, _, message: pools.drain(state, message),
    m.Read: lambda state, _, message: queries.read(state, message),
    m.Answer: lambda state, _, message: queries.answer(state, message),
}
