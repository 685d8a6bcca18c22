"""The state of the cluster: listings, `why` and `context`."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from nbcluster.api import notebook_cells, session
from nbcluster.api.tables import Listing, Text
from nbcluster.client.client import Client
from nbcluster.client.refs import Ref
from nbcluster.errors import ClusterError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import a_kind
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.states import Status
from nbcluster.protocol.views import ActorInfo, GroupInfo, NodeInfo, Resources, TaskInfo, WorkerInfo

T = TypeVar("T")
_MOST_EXPLAINED = 10
_NODE_PATIENCE = 5.0


def nodes() -> Listing[NodeInfo]:
    """Every node, and those lately lost: `name`, `alive`, `pid`, `cpus`, `cpu_ids`, `labels`, `gpus`."""
    return Listing(session.client().ask(m.ListNodes()), "nodes")


def tasks() -> Listing[TaskInfo]:
    """Your tasks, cells and actor calls (the last and the next 10,000), and anyone's that are running."""
    client = session.client()
    # Taken first, so that a cell which is submitted meanwhile is not missed.
    queued = [each.row for each in notebook_cells.queued()]
    rows = client.ask(m.ListTasks())
    sent = {row.origin for row in rows if row.kind == "cell" and maker_of(row.id) == client.id}
    rows += (row for row in queued if row.origin not in sent)
    return Listing(rows, "tasks", client.ask(m.CountUnlisted()))


def actors() -> Listing[ActorInfo]:
    """Every actor and workspace, and the last 200 that ended."""
    return Listing(session.client().ask(m.ListActors()), "actors")


def groups() -> Listing[GroupInfo]:
    """Every placement group, and the last 200 that were removed."""
    return Listing(session.client().ask(m.ListGroups()), "groups")


def resources() -> Resources:
    """What the cluster has: `nbc.resources().free["gpus"]`, or `.total`."""
    return session.client().ask(m.GetResources())


def ask_nodes(client: Client, query_for: Callable[[str], m.Query[T]], node: str = "") -> dict[str, T]:
    """One node's answer, or those of all that answer in time. The head may answer for a lost one."""
    names = [node] if node else [each.name for each in client.ask(m.ListNodes())]
    waits = {name: client.replies.ask(query_for(name)) for name in names}
    answers = {}
    for name, wait in waits.items():
        with contextlib.suppress(*(() if node else (TimeoutError, LookupError))):
            answers[name] = wait(_NODE_PATIENCE)
    return answers


def workers() -> Listing[WorkerInfo]:
    """Every worker process: `pid`, `node`, `state`, and the `reason` why it exists."""
    found = ask_nodes(session.client(), m.ListWorkers)
    rows = (
        WorkerInfo(p.pid, node, p.state, p.reason, p.cpu, p.memory) for node in found for p in found[node]
    )
    return Listing(rows, "workers")


def subject_of(thing: Any) -> str:
    if isinstance(thing, str):
        return thing
    if isinstance(thing, Ref | TaskInfo | ActorInfo | GroupInfo):
        return thing.id
    for attribute in ("_actor", "_ready", "_subject"):
        if isinstance(ref := getattr(thing, "__dict__", {}).get(attribute), Ref):
            return ref.id
    raise TypeError(f"why takes a Ref, an actor, a group, or the id or name of one, not {a_kind(thing)}.")


def why(thing: Any = None) -> str:
    """Say what something waits for, who holds that and what would free it; or how it ended.

    nbc.why(ref)        # also an actor, a group, a row of a listing, an id or a name
    nbc.why(refs)       # the first ten of a list
    nbc.why()           # whatever of yours waits
    """
    if isinstance(thing, list | tuple) and thing:
        return Text("\n".join(map(why, thing[:_MOST_EXPLAINED])))
    client, subject = session.client(), "" if thing is None else subject_of(thing)
    if subject and (cell := notebook_cells.find_queued(subject)):
        return Text(cell.story)
    lines = [] if subject else [each.story for each in notebook_cells.queued()[:_MOST_EXPLAINED]]
    story = client.why(subject)
    if story.state is not Status.UNKNOWN or not lines:
        lines.insert(0, client.frontend.tell(story))
    return Text("\n".join(lines))


@dataclass(frozen=True)
class Context:
    """Where the current work runs. `attempt` counts from 0, and so does `rank`."""

    node: str
    cpu_ids: list[int]
    gpu_ids: list[int]
    rank: int
    world_size: int
    attempt: int


find_context: Callable[[], Context] | None = None
"""Set in a worker."""


def context() -> Context:
    """Inside remote work: its `node`, `cpu_ids`, `gpu_ids`, `rank`, `world_size` and `attempt`."""
    if find_context is None:
        raise ClusterError("nbc.context() works only inside a task, an actor or a remote cell.")
    return find_context()
