"""Adding machines to the cluster, and giving them back."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

from nbcluster.api import config, pooling, session
from nbcluster.api.results import seconds
from nbcluster.errors import ClusterError
from nbcluster.launch.pool import AT_ONCE, POOL_REMOVED
from nbcluster.launch.pool_options import plan_pool
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed, parse_count, parse_text, plural
from nbcluster.protocol.request import as_keyword, parse_switch
from nbcluster.protocol.states import NodeState

_SINGULAR_FLAGS = {"label": "labels", "resource": "resources"}


def add_nodes(kind: str, **options: Any) -> str:
    """Add a pool of nodes from `"ssh"`, `"slurm"`, `"kubernetes"` or `"ray"`, and return its name.

        nbc.add_nodes("ssh", hosts=["gpu-a", "gpu-b"])
        nbc.add_nodes("slurm", nodes=2, gpus=4, time="2h")
        nbc.add_nodes("slurm", gpus=1, time="1h", max_nodes=4, idle="5m")  # only while work waits
        nbc.add_nodes("kubernetes", gpus=1, max_nodes=4)
        nbc.add_nodes("ray", address="auto", nodes=2, cpus=8)

    Every pool: name, nodes, min_nodes, max_nodes, idle, listen; and cpus, memory, resources, labels
    and the other settings of a node, as in `nbc.init`.
    ssh: hosts, python, setup, ssh_args, detached_idle.
    slurm: gpus, time, partition, account, python, setup, sbatch_args, shared_dir, detached_idle.
    kubernetes: gpus, image, namespace, context, node_selector, tolerations, pod_template, python, setup,
    detached_idle.
    ray: gpus, address.

    Without `python` or `setup`, a host that lacks this nbcluster gets an environment with the notebook's
    packages. It returns once the hosts have joined, or once any other engine has taken the request;
    `wait_for_nodes` waits for the rest. The pool's jobs end with this process, unless they have detached
    workspaces. `kind` may also name a pool in the configuration.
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
    taken = pooling.by_name(current.client)
    names = (kind.lower() + f"-{n}" * (n > 1) for n in itertools.count(1))
    plan = plan_pool(kind, options, spell, next(name for name in names if name not in taken))
    if plan.name in taken:
        raise ClusterError(
            f"A pool called {plan.name!r} is in the cluster already. Remove it, or use another name."
        )
    pooling.await_start(current, plan, pooling.spawn(current, plan))
    return plan.name


def wait_for_nodes(count: int, timeout: float | str | None = None) -> None:
    """Wait until the cluster has `count` nodes that are ready, counting those on this machine.

        nbc.wait_for_nodes(2, timeout=600)

    Raises TimeoutError, or ClusterError with the engine's message if the jobs that it waits for fail.
    """
    count, limit = parse_count("count", count), seconds(timeout)
    client = session.client()
    deadline = float("inf") if limit is None else time.monotonic() + limit
    for say in pooling.poll(client):
        # In this order, a node that joins meanwhile is counted twice rather than missed.
        pools = list(pooling.by_name(client).values())
        states = [node.state for node in pooling.live_nodes(client)]
        ready = states.count(NodeState.READY)
        if ready >= count:
            return
        expected = len(states) - states.count(NodeState.DRAINING) + sum(pool.coming for pool in pools)
        have = f"The cluster has {ready} of {plural(count, 'node')}."
        if expected < count and (failed := [pool for pool in pools if pool.failure]):
            raise ClusterError(" ".join([have, *(f"Pool {pool.pool}: {pool.failure}" for pool in failed)]))
        coming = pooling.statuses(pools) or "No pool is adding any; `nbcluster node` or add_nodes would."
        news = f"{have} {coming}"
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
    if whole := name in pooling.by_name(client):
        client.ask(m.RemovePool(name))
    leaving = [node for node in pooling.live_nodes(client) if name == (node.pool if whole else node.name)]
    reason = POOL_REMOVED if whole else "it was removed"
    for node in leaving:
        client.send(m.Drain(node.name, reason, AT_ONCE if force else 0, shrinks_pool=not whole))
    processes = {(node.name, node.pid) for node in leaving}
    for say in pooling.poll(client):
        left = [node.name for node in pooling.live_nodes(client) if (node.name, node.pid) in processes]
        if not left and not (whole and name in pooling.by_name(client)):
            return
        say(f"Moving values off {listed(left)}." if left else f"Pool {name} is ending its jobs.")
