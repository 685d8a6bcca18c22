"""Answering `Ask`, and passing on what only a node can answer."""

from collections.abc import Callable

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.views import NamedActor
from nbcluster.scheduler import groups, listings, objects, pools, snapshot, tasks
from nbcluster.scheduler.state import Process, State
from nbcluster.scheduler.why import Explainer


def _named(kind: str) -> Callable[[State, Process, str], NamedActor]:
    def find(state: State, asker: Process, name: str) -> NamedActor:
        actor = state.names.get((kind, name))
        if actor is None:
            known = listed(repr(other) for each, other in state.names if each == kind) or "none"
            raise LookupError(f"There is no {kind} called {name!r}. The named ones are: {known}.")
        # Held for the asker from now, as it may be killed before the asker's own hold arrives.
        objects.acquire(state, asker, m.Acquire(actor.id))
        return NamedActor(actor.id, actor.plan.task_spec.method)

    return find


def _listen_to(state: State, asker: Process, subject: str) -> None:
    actor_id, _, tag = subject.partition(" ")
    actor = state.actors[actor_id]
    actor.listener = tag
    for each in actor.printed:
        if not each.was_seen:
            state.tell(asker.id, m.Output(tag, each.output.kind, each.output.text))
    actor.printed.clear()
    actor.printed_size = 0


def _members(state: State, asker: Process, group_id: str) -> list[str]:
    """A group's unfinished tasks, and the calls on its actors."""
    group = state.groups.get(group_id)
    if group is None:
        return []
    found = list(group.members)
    for lease in group.leases:
        if actor := lease.actor:
            found += (
                *lease.tasks.values(),
                *actor.ready,
                *(t for line in actor.held_back.values() for t in line),
            )
    return [task.id for task in found if task.id in state.tasks]


def _holds_resources(state: State, asker: Process, subject: str) -> bool:
    """Whether an ended actor, or a removed group's work, has yet to stop. The asker does not count."""
    actor, group = state.actors.get(subject), state.groups.get(subject)
    leases = [actor.lease] if actor and actor.lease else list(group.leases) if group else []
    return bool(leases) and asker.lease not in leases


def _cancel_named(state: State, asker: Process, subject: str) -> int:
    """Cancel the asker's work that has this id, name or origin; all of it if none is given.

    A group's id removes the group, which is the only way left once its variable has been rebound.
    """
    if (group := state.groups.get(subject)) and group.plan.owner is asker.owner:
        groups.remove(state, group, "it was cancelled")
        return 1
    doomed = [
        task
        for task in state.tasks.values()
        if task.plan.owner is asker.owner and task.plan.task_spec.kind in ("task", "cell", "call")
        if subject in ("", task.id, task.plan.task_spec.name, task.plan.task_spec.origin)
    ]
    for task in reversed(doomed):
        tasks.cancel(state, task, "cancel")
    return len(doomed)


def _pool_or_node(state: State, asker: Process, name: str) -> dict[str, list[str]]:
    nodes = [node for node in state.nodes.values() if name in (node.name, node.spec.pool)]
    if not nodes and name not in state.pools:
        known = listed(map(repr, (*state.pools, *state.nodes_by_name)), most=10) or "none"
        raise LookupError(f"There is no pool or node called {name!r}. There are: {known}.")
    return {node.name: pools.occupants(node) for node in nodes}


_TOPICS: dict[str, Callable[[State, Process, str], object]] = {
    "nodes": lambda state, asker, _: listings.nodes(state),
    "resources": lambda state, asker, _: listings.resources(state),
    "tasks": lambda state, asker, _: listings.tasks(state, asker.owner),
    "actors": lambda state, asker, _: listings.actors(state),
    "groups": lambda state, asker, _: listings.groups(state),
    "actor info": lambda state, asker, actor: listings.actor_info(state.actors[actor]),
    "group info": lambda state, asker, group: listings.group_info(state.groups[group]),
    "cancel": _cancel_named,
    "nothing": lambda state, asker, _: None,
    "holds resources": _holds_resources,
    "why": lambda state, asker, it: (
        Explainer(state, asker).story(it) if it else Explainer(state, asker).everything()
    ),
    "snapshot": snapshot.snapshot,
    "locate": lambda state, asker, segment: objects.locate(state, segment),
    "actor": _named("actor"),
    "workspace": _named("workspace"),
    "listen to": _listen_to,
    "members": _members,
    "occupants": _pool_or_node,
    "pools": lambda state, asker, _: [pool.promise for pool in state.pools.values()],
    "demand": lambda state, asker, pool: pools.demand(state, pool),
    "remove pool": lambda state, asker, pool: pools.remove(state, pool),
    "stores": lambda state, asker, machine: [
        m.Source(node.name, machine, node.spec.store_path)
        for node in state.nodes.values()
        if node.spec.machine == machine and node.state != "draining" and not node.spec.pool
    ],
}
_FOR_A_NODE = ("workers", "logs")
_FOR_THE_HEAD = ("listen", "stop")


def ask(state: State, asker: Process, message: m.Ask) -> None:
    if message.topic in _FOR_THE_HEAD:
        state.outbox[m.HEAD].append(message)
        return
    if message.topic in _FOR_A_NODE:
        _pass_on(state, message.subject, message)
        return
    try:
        answer = m.Answer(message.id, m.encode(_TOPICS[message.topic](state, asker, message.subject)))
    except LookupError as error:
        answer = m.Answer(message.id, error=str(error))
    state.tell(asker.id, answer)


def read(state: State, message: m.Read) -> None:
    if message.store == m.HEAD:
        state.outbox[m.HEAD].append(message)
    else:
        _pass_on(state, message.store, message)


def _pass_on(state: State, name: str, message: m.Ask | m.Read) -> None:
    if node := state.nodes_by_name.get(name):
        state.outbox[node.id].append(message)
    else:
        known = listed(state.nodes_by_name) or "none"
        answer(
            state, m.Answer(message.id, error=f"There is no node called {name!r}. The nodes are: {known}.")
        )


def answer(state: State, message: m.Answer) -> None:
    state.tell(maker_of(message.id), message)
