"""Finding detached workspaces on machines that an earlier kernel left running."""

import time
from typing import NoReturn

from nbcluster.api import pooling, session
from nbcluster.api.functions import RemoteFunction
from nbcluster.client.client import Client
from nbcluster.errors import ClusterError
from nbcluster.launch import left_running
from nbcluster.launch.left_running import Machine
from nbcluster.launch.pool_detached import SPEAKS
from nbcluster.launch.pool_options import plan_pool
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_duration
from nbcluster.protocol.request import as_keyword
from nbcluster.protocol.states import ActorState
from nbcluster.protocol.views import ActorInfo

_PATIENCE = 90.0


class OutOfReach(ClusterError):
    """The machine of a detached workspace does not answer."""


def in_cluster(client: Client) -> dict[str, ActorInfo]:
    found = (it for it in client.ask(m.ListActors()) if it.kind == "workspace" and it.detached)
    return {each.name: each for each in found if each.state != ActorState.DEAD}


def machine_of(workspace: str) -> Machine | None:
    return next((each for each in left_running.listing() if workspace in each.workspaces), None)


def names(client: Client) -> list[str]:
    return sorted({*in_cluster(client), *(name for it in left_running.listing() for name in it.workspaces)})


def wait_until_unlisted(client: Client, workspace: str) -> None:
    """Its pool corrects the record a moment after the workspace has ended."""
    deadline = time.monotonic() + 3
    while not client.lost and machine_of(workspace) and time.monotonic() < deadline:
        time.sleep(0.02)


def idle_time(client: Client) -> float:
    """The least for which a pool's node would keep an idle detached workspace. 0 if none would."""
    return min(filter(None, (pool.detached_idle for pool in pooling.by_name(client).values())), default=0.0)


def lifetime(machine: Machine | None) -> str:
    return f"after {show_duration(machine.idle)} with no notebook and no running cell" if machine else ""


def collect_files(client: Client, actor: str, machine: Machine | None) -> None:
    """Take what a workspace has written without a notebook, and from now on what it writes."""
    node, peers = client.ask(m.DescribeActor(actor)).node, session.peers_of(client)
    if node and peers and (folder := machine.folder if machine else peers.origin().root):
        peers.collect([], [(node, folder)])


def bring_back(workspace: str, machine: Machine) -> None:
    """Wait until the workspace is in this kernel's cluster."""
    current = session.current()
    client = current.client
    if workspace in in_cluster(client):
        return
    if machine.speaks != SPEAKS:
        raise ClusterError(
            f"Workspace {workspace!r} runs on {machine.node} with Python {machine.speaks[1]} and wire "
            f"version {machine.speaks[0]}. Attach with that Python and that release of nbcluster."
        )
    pools = pooling.by_name(client)
    if claim := left_running.claim(machine):
        claim.close()
        name = machine.pool if machine.pool not in pools else f"{machine.pool[:30]}-{machine.mailbox[-8:]}"
        options = {**machine.options, "name": name, "nodes": 1}
        plan = plan_pool(machine.kind, options, as_keyword, name, resumes=machine.mailbox)
        process = pooling.spawn(current, plan)
        try:
            pooling.await_start(current, plan, process)
        except ClusterError as error:
            if machine_of(workspace):
                raise OutOfReach(
                    f"{machine.node}, which has workspace {workspace!r}, was not reached. {error}"
                ) from None
    elif (name := machine.pool) not in pools:
        raise ClusterError(f"Another kernel is using workspace {workspace!r}. Shut that kernel down first.")
    deadline = time.monotonic() + _PATIENCE
    for say in pooling.poll(client):
        if workspace in in_cluster(client):
            return
        if machine_of(workspace) is None:
            _report_end(client, workspace, machine, name)
        pool = pooling.by_name(client).get(name)
        news = f"Pool {name}: {pool.failure or pool.status}" if pool else f"Pool {name} has ended"
        if time.monotonic() > deadline or pool is None:
            raise OutOfReach(f"{machine.node}, which has workspace {workspace!r}, was not reached. {news}")
        say(f"Looking for workspace {workspace!r} on {machine.node}. {news}.")


def forget(workspace: str) -> str:
    """Give up looking for its machine. Returns what becomes of that."""
    machine = machine_of(workspace)
    if machine:
        left_running.remove(machine)
    return f"It is no longer listed. If it still runs, it ends {lifetime(machine)}."


def _report_end(client: Client, workspace: str, machine: Machine, pool: str) -> NoReturn:
    """An SSH host has a new node by now, which still has the mirror."""
    nodes = [node.name for node in pooling.live_nodes(client) if node.pool == pool]
    for node in nodes:
        RemoteFunction(
            int, {"node": node, "cpus": 0, "files": False, "name": "collecting files"}
        ).remote().result()
    raise ClusterError(
        f"Workspace {workspace!r} has ended: it was idle for {show_duration(machine.idle)}, or its "
        f"process or its machine stopped. {'The files that it wrote are here.' if nodes else ''}".strip()
    )
