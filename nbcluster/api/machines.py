"""Adding machines to the cluster, and giving them back."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nbcluster.api import config, session
from nbcluster.api.results import seconds
from nbcluster.client.client import EXPLAIN_AFTER, Client
from nbcluster.errors import ClusterError
from nbcluster.launch.pool import AT_ONCE, POOL_REMOVED
from nbcluster.launch.pool_options import PoolPlan, plan_pool
from nbcluster.launch.pool_process import PoolProcess, PoolSettings
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed, parse_count, parse_text, plural
from nbcluster.protocol.request import as_keyword, parse_switch
from nbcluster.protocol.settings import Parent
from nbcluster.protocol.states import NodeState
from nbcluster.protocol.views import NodeInfo

_SINGULAR_FLAGS = {"label": "labels", "resource": "resources"}


def add_nodes(kind: str, **options: Any) -> str:
    """Add a pool of nodes from `"ssh"`, `"slurm"` or `"ray"`, and return its name.

        nbc.add_nodes("ssh", hosts=["gpu-a", "gpu-b"], python="~/env/bin/python")
        nbc.add_nodes("slurm", nodes=2, gpus=4, time="2h")
        nbc.add_nodes("slurm", gpus=1, time="1h", max_nodes=4, idle="5m")  # only while work waits
        nbc.add_nodes("ray", address="auto", nodes=2, cpus=8)

    Every pool: name, nodes, min_nodes, max_nodes, idle, listen; and cpus, memory, resources, labels
    and the other settings of a node, as in `nbc.init`.
    ssh: hosts, python, setup, ssh_args.
    slurm: gpus, time, partition, account, python, setup, sbatch_args, shared_dir.
    ray: gpus, address.

    It returns once the hosts have joined, or once Slurm or Ray has taken the request; `wait_for_nodes`
    waits for the rest. The pool's jobs end with this process. `kind` may also name a pool in the
    configuration.
    """
    return add(kind, options)


def add(kind: str, options: Mapping[str, Any], spell: Callable[[str], str] = as_keyword) -> str:
    if spell is not as_keyword:
        options = {_SINGULAR_FLAGS.get(key, key): value for key, value in options.items()}
    loaded = session.active.config if session.active else config.load()
    if configured := loaded.pools.get(parse_text("kind", kind)):
        options = {"name": kind, **configured, **options}
        kind = options.pop("kind")
    plan_pool(kind, options, spell, kind)  # A mistake starts no cluster.
    current = session.current()
    taken = _pools(current.client)
    names = (kind.lower() + f"-{n}" * (n > 1) for n in itertools.count(1))
    plan = plan_pool(kind, options, spell, next(name for name in names if name not in taken))
    if plan.name in taken:
        raise ClusterError(
            f"A pool called {plan.name!r} is in the cluster already. Remove it, or use another name."
        )
    _await_start(current, plan, _spawn(current, plan))
    return plan.name


def start_configured(plans: Sequence[PoolPlan]) -> None:
    """One configuration may serve a laptop and a login node, so a pool that fails stops nothing else."""
    current = session.current()
    for plan, process in [(plan, _spawn(current, plan)) for plan in plans]:
        try:
            _await_start(current, plan, process)
        except ClusterError as error:
            current.client.frontend.notice(str(error))


def _spawn(current: session.Session, plan: PoolPlan) -> PoolProcess:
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


def _await_start(current: session.Session, plan: PoolPlan, process: PoolProcess) -> None:
    client = current.client
    try:
        for say in _poll(client):
            if process.started(0.05):
                break
            say(f"Pool {plan.name} is starting.")
        if not plan.engine.ALLOCATES:
            for say in _poll(client):
                pool = _pools(client).get(plan.name)
                if pool is None or not pool.coming:
                    break
                say(_statuses([pool]))
            if plan.first and not any(node.pool == plan.name for node in _nodes(client)):
                raise ClusterError(
                    f"Pool {plan.name} got no node: {pool.failure if pool else 'it has ended'}"
                )
    except BaseException:
        process.stop()
        raise


def _poll(client: Client) -> Iterator[Callable[[str], None]]:
    """The turns of a polling loop, each with a way to say what it waits for once that takes long."""
    began = time.monotonic()
    with client.frontend.waiting_line() as say:
        while True:
            waited = time.monotonic() - began
            yield say if waited > EXPLAIN_AFTER else lambda text: None
            time.sleep(min(0.5, 0.02 + waited / 20))


def _pools(client: Client) -> dict[str, m.Promise]:
    return {pool.pool: pool for pool in client.ask(m.ListPools())}


def _nodes(client: Client) -> list[NodeInfo]:
    return [node for node in client.ask(m.ListNodes()) if node.alive]


def _statuses(pools: Sequence[m.Promise]) -> str:
    return " ".join(f"Pool {pool.pool}: {pool.status}." for pool in pools)


def wait_for_nodes(count: int, timeout: float | str | None = None) -> None:
    """Wait until the cluster has `count` nodes that are ready, counting those on this machine.

        nbc.wait_for_nodes(2, timeout=600)

    Raises TimeoutError, or ClusterError with the engine's message if the jobs that it waits for fail.
    """
    count, limit = parse_count("count", count), seconds(timeout)
    client = session.client()
    deadline = float("inf") if limit is None else time.monotonic() + limit
    for say in _poll(client):
        # In this order, a node that joins meanwhile is counted twice rather than missed.
        pools = list(_pools(client).values())
        states = [node.state for node in _nodes(client)]
        ready = states.count(NodeState.READY)
        if ready >= count:
            return
        expected = len(states) - states.count(NodeState.DRAINING) + sum(pool.coming for pool in pools)
        have = f"The cluster has {ready} of {plural(count, 'node')}."
        if expected < count and (failed := [pool for pool in pools if pool.failure]):
            raise ClusterError(" ".join([have, *(f"Pool {pool.pool}: {pool.failure}" for pool in failed)]))
        news = f"{have} {_statuses(pools) or 'No pool is adding any; `nbcluster node` or add_nodes would.'}"
        if time.monotonic() >= deadline:
            raise TimeoutError(f"Waited for {limit:g} s. {news}")
        say(news)


def remove_nodes(name: str, *, force: bool = False) -> None:
    """Give back a whole pool, or one node, by its name. Values that only they have are moved first.

        nbc.remove_nodes("slurm")

    It refuses while work runs there. With `force=True` that work ends as if its node were lost.
    """
    remove(name, force)


def remove(name: str, force: bool = False, spell: Callable[[str], str] = as_keyword) -> None:
    name, force = parse_text("name", getattr(name, "name", name)), parse_switch("force", force)
    client = session.client()
    try:
        occupants = client.ask(m.ListOccupants(name))
    except LookupError as error:
        raise ValueError(str(error)) from None
    if (work := [each for node in occupants.values() for each in node]) and not force:
        flag = "force=True" if spell is as_keyword else spell("force")
        raise ClusterError(f"{name} still has {listed(work)}. End that work, or lose it with {flag}.")
    if whole := name in _pools(client):
        client.ask(m.RemovePool(name))
    leaving = [node for node in _nodes(client) if name == (node.pool if whole else node.name)]
    reason = POOL_REMOVED if whole else "it was removed"
    for node in leaving:
        client.send(m.Drain(node.name, reason, AT_ONCE if force else 0, shrinks_pool=not whole))
    processes = {(node.name, node.pid) for node in leaving}
    for say in _poll(client):
        left = [node.name for node in _nodes(client) if (node.name, node.pid) in processes]
        if not left and not (whole and name in _pools(client)):
            return
        say(f"Moving values off {listed(left)}." if left else f"Pool {name} is ending its jobs.")
