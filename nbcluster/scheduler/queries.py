"""Answering queries, and passing on what only a node can answer."""

from collections.abc import Callable
from typing import Any

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.states import NodeState
from nbcluster.protocol.views import NamedActor, Story
from nbcluster.scheduler.lifecycle import groups, objects, pools, tasks
from nbcluster.scheduler.policies import autoscaling
from nbcluster.scheduler.state.records import Process
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.views import listings, snapshot, trace
from nbcluster.scheduler.views.why import Explainer


def _find(state: SchedulerState, asker: Process, kind: m.Kind, name: str) -> NamedActor:
    actor = state.names.get((kind, name))
    if actor is None:
        known = listed(repr(other) for each, other in state.names if each == kind) or "none"
        raise LookupError(f"There is no {kind} called {name!r}. The named ones are: {known}.")
    # Held for the asker from now, as it may be killed before the asker's own hold arrives.
    objects.acquire(state, asker, m.Acquire(actor.id))
    return NamedActor(actor.id, actor.definition.task_spec.method)


def _follow_output(state: SchedulerState, asker: Process, actor_id: str, tag: str) -> None:
    actor = state.actors[actor_id]
    actor.listener = tag
    for each in actor.output:
        if not each.was_seen:
            state.send(asker.id, m.Output(tag, each.output.kind, each.output.text))
    actor.output.clear()
    actor.output_size = 0


def _group_work(state: SchedulerState, group_id: str) -> list[str]:
    """A group's unfinished tasks, and the calls on its actors."""
    group = state.groups.get(group_id)
    if group is None:
        return []
    found = list(group.tasks)
    for lease in group.leases:
        if actor := lease.actor:
            found += (
                *lease.tasks.values(),
                *actor.ready,
                *(t for line in actor.held_back.values() for t in line),
            )
    return [task.id for task in found if task.id in state.tasks]


def _holds_resources(state: SchedulerState, asker: Process, subject: str) -> bool:
    """Whether an ended actor, or a removed group's work, has yet to stop. The asker does not count."""
    actor, group = state.actors.get(subject), state.groups.get(subject)
    leases = [actor.lease] if actor and actor.lease else list(group.leases) if group else []
    return bool(leases) and asker.lease not in leases


def _cancel_matching(state: SchedulerState, asker: Process, subject: str) -> int:
    """Cancel the asker's work that has this id, name or origin; all of it if none is given.

    A group's id removes the group, which is the only way left once its variable has been rebound. A cell that
    has been interrupted is left to its notebook, which waits for its variables.
    """
    if (group := state.groups.get(subject)) and group.definition.owner is asker.owner:
        groups.remove(state, group, "it was cancelled")
        return 1
    to_cancel = [
        task
        for task in state.tasks.values()
        if task.definition.owner is asker.owner and task.definition.task_spec.kind in ("task", "cell", "call")
        if subject in ("", task.id, task.definition.task_spec.name, task.definition.task_spec.origin)
        if not (task.interrupted and task.definition.task_spec.kind == "cell")
    ]
    for task in reversed(to_cancel):
        tasks.cancel(state, task, "cancel")
    return len(to_cancel)


def _holds_up_work(state: SchedulerState, asker: Process) -> bool:
    if not any(state.first_queued(each) for each in list(state.waiting)):
        return False
    held = {each for each in asker.holds if each in state.actors or each in state.groups}
    for process in state.processes.values():
        if not process.node:
            held -= process.holds
    return bool(held)


def _occupants(state: SchedulerState, name: str) -> dict[str, list[str]]:
    nodes = [node for node in state.nodes.values() if name in (node.name, node.spec.pool)]
    if not nodes and name not in state.pools:
        known = listed(map(repr, (*state.pools, *state.nodes_by_name)), most=10) or "none"
        raise LookupError(f"There is no pool or node called {name!r}. There are: {known}.")
    return {node.name: pools.occupants(node) for node in nodes}


def _stores(state: SchedulerState, machine: str) -> list[m.Source]:
    return [
        m.Source(node.name, machine, node.spec.store_path)
        for node in state.nodes.values()
        if node.spec.machine == machine and node.state is not NodeState.DRAINING and not node.spec.pool
    ]


def _why(state: SchedulerState, asker: Process, subject: str) -> Story:
    explainer = Explainer(state, asker)
    return explainer.story(subject) if subject else explainer.everything()


ANSWERS: dict[type, Callable[[SchedulerState, Process, Any], object]] = {
    m.Ping: lambda state, asker, query: None,
    m.ListNodes: lambda state, asker, query: listings.nodes(state),
    m.ListTasks: lambda state, asker, query: listings.tasks(state, asker.owner),
    m.CountUnlisted: lambda state, asker, query: listings.count_unlisted(state, asker.owner),
    m.GetTrace: lambda state, asker, query: trace.trace(state),
    m.ListActors: lambda state, asker, query: listings.actors(state),
    m.ListGroups: lambda state, asker, query: listings.groups(state),
    m.ListPools: lambda state, asker, query: [pool.promise for pool in state.pools.values()],
    m.GetResources: lambda state, asker, query: listings.resources(state),
    m.GetSnapshot: lambda state, asker, query: snapshot.snapshot(state, asker, query.node_filter),
    m.Why: lambda state, asker, query: _why(state, asker, query.subject),
    m.DescribeActor: lambda state, asker, query: listings.actor_info(state.actors[query.actor]),
    m.DescribeGroup: lambda state, asker, query: listings.group_info(state.groups[query.group]),
    m.FindActor: lambda state, asker, query: _find(state, asker, "actor", query.name),
    m.FindWorkspace: lambda state, asker, query: _find(state, asker, "workspace", query.name),
    m.FollowOutput: lambda state, asker, query: _follow_output(state, asker, query.actor, query.tag),
    m.ListGroupWork: lambda state, asker, query: _group_work(state, query.group),
    m.HoldsResources: lambda state, asker, query: _holds_resources(state, asker, query.subject),
    m.HoldsUpWork: lambda state, asker, query: _holds_up_work(state, asker),
    m.CancelMatching: lambda state, asker, query: _cancel_matching(state, asker, query.subject),
    m.Locate: lambda state, asker, query: objects.locate(state, query.segment),
    m.ListStores: lambda state, asker, query: _stores(state, query.machine),
    m.ListOccupants: lambda state, asker, query: _occupants(state, query.name),
    m.GetDemand: lambda state, asker, query: autoscaling.demand(state, query.pool),
    m.RemovePool: lambda state, asker, query: pools.remove(state, query.pool),
}
"""By type of query: what gives its answer, or raises LookupError."""
FOR_A_NODE = (m.ListWorkers, m.ReadLog)
FOR_THE_HEAD = (m.Listen, m.StopCluster, m.Fetch, m.OpenFile)


def ask(state: SchedulerState, asker: Process, message: m.Ask) -> None:
    query = message.query
    if isinstance(query, FOR_THE_HEAD):
        state.outbox[m.HEAD].append(message)
        return
    if isinstance(query, FOR_A_NODE):
        _pass_on(state, query.node, message)
        return
    try:
        answer = m.Answer(message.id, m.encode(ANSWERS[type(query)](state, asker, query)))
    except LookupError as error:
        answer = m.Answer(message.id, error=str(error))
    state.send(asker.id, answer)


def read(state: SchedulerState, message: m.Read) -> None:
    if message.store == m.HEAD:
        state.outbox[m.HEAD].append(message)
    else:
        _pass_on(state, message.store, message)


def _pass_on(state: SchedulerState, name: str, message: m.Ask | m.Read) -> None:
    if node := state.nodes_by_name.get(name):
        state.forwarded[message.id] = node.id
        state.outbox[node.id].append(message)
    elif isinstance(message, m.Ask) and isinstance(message.query, m.ReadLog) and name in state.last_words:
        answer(state, m.Answer(message.id, m.encode(state.last_words[name])))
    else:
        known = listed(state.nodes_by_name) or "none"
        answer(
            state, m.Answer(message.id, error=f"There is no node called {name!r}. The nodes are: {known}.")
        )


def forward(state: SchedulerState, message: m.Forward) -> None:
    to = message.to
    work = state.actors.get(to) or state.tasks.get(to)
    if work and work.lease and work.lease.process:
        to = work.lease.process.id
    receiver = state.nodes.get(to) or state.nodes_by_name.get(to) or state.processes.get(to)
    if receiver is None:
        answer(state, m.Answer(message.id, error=m.PEER_GONE))
    else:
        state.forwarded[message.id] = receiver.id
        state.send(receiver.id, message)


def answer(state: SchedulerState, message: m.Answer) -> None:
    state.forwarded.pop(message.id, None)
    state.send(maker_of(message.id), message)
