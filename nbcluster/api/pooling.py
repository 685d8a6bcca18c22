"""Starting a pool's process, and waiting for its nodes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from nbcluster.client.client import EXPLAIN_AFTER, Client
from nbcluster.errors import ClusterError
from nbcluster.launch.pool_options import PoolPlan
from nbcluster.launch.pool_process import PoolProcess, PoolSettings
from nbcluster.protocol import messages as m
from nbcluster.protocol.settings import Parent
from nbcluster.protocol.views import NodeInfo

if TYPE_CHECKING:
    from nbcluster.api.session import Session


def start_configured(current: Session, plans: Sequence[PoolPlan]) -> None:
    """One configuration may serve a laptop and a login node, so a pool that fails stops nothing else."""
    for plan, process in [(plan, spawn(current, plan)) for plan in plans]:
        try:
            await_start(current, plan, process)
        except ClusterError as error:
            current.client.frontend.notice(str(error))


def spawn(current: Session, plan: PoolPlan) -> PoolProcess:
    if current.head is None:
        raise ClusterError("Work that runs in a cluster cannot add nodes to it. Do that from the notebook.")
    own = Parent.of(current.client.pid)
    if isinstance(current.head, tuple):
        process = PoolProcess(PoolSettings(plan, current.head[0], (own, current.head[1])))
    else:
        process = PoolProcess(PoolSettings(plan, current.head, (own,)))
    # It ends last, when this process holds no values that would have to be moved off its nodes.
    current.endings.insert(0, process.stop)
    return process


def await_start(current: Session, plan: PoolPlan, process: PoolProcess) -> None:
    client = current.client
    try:
        for say in poll(client):
            if process.started(0.05):
                break
            say(f"Pool {plan.name} is starting.")
        if not plan.engine.ALLOCATES:
            for say in poll(client):
                pool = by_name(client).get(plan.name)
                if pool is None or not pool.coming:
                    break
                say(statuses([pool]))
            if plan.first and not any(node.pool == plan.name for node in live_nodes(client)):
                raise ClusterError(
                    f"Pool {plan.name} got no node: {pool.failure if pool else 'it has ended'}"
                )
    except BaseException:
        process.stop()
        raise


def poll(client: Client) -> Iterator[Callable[[str], None]]:
    """The turns of a polling loop, each with a way to say what it waits for once that takes long."""
    began = time.monotonic()
    with client.frontend.waiting_line() as say:
        while True:
            waited = time.monotonic() - began
            yield say if waited > EXPLAIN_AFTER else lambda text: None
            time.sleep(min(0.5, 0.02 + waited / 20))


def by_name(client: Client) -> dict[str, m.Promise]:
    return {pool.pool: pool for pool in client.ask(m.ListPools())}


def live_nodes(client: Client) -> list[NodeInfo]:
    return [node for node in client.ask(m.ListNodes()) if node.alive]


def statuses(pools: Sequence[m.Promise]) -> str:
    return " ".join(f"Pool {pool.pool}: {pool.status}." for pool in pools)
