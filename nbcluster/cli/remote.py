"""`nbcluster status` and `nbcluster stop`: the commands that connect to a running cluster."""

import contextlib
import json
import time
from argparse import Namespace

import msgspec

from nbcluster import system
from nbcluster.api.tables import Listing
from nbcluster.client.connection import Connection
from nbcluster.client.frontend import Frontend
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT, plural, show_resource
from nbcluster.protocol.settings import Parent
from nbcluster.protocol.states import ActorState
from nbcluster.transport import cluster_file

_PATIENCE = 6.0


def _connect(file: cluster_file.ClusterFile) -> contextlib.closing[Connection]:
    return contextlib.closing(Connection(file.address, file.keys, Frontend(), _PATIENCE))


def status(arguments: Namespace) -> None:
    file = cluster_file.read(arguments.cluster)
    with _connect(file) as client:
        nodes = client.ask(m.ListNodes())
        resources = client.ask(m.GetResources())
        pools = client.ask(m.ListPools())
        actors = [actor for actor in client.ask(m.ListActors()) if actor.state != ActorState.DEAD]
    if arguments.json:
        report = {
            "name": file.name,
            "address": file.address,
            "nodes": nodes,
            "resources": resources,
            "pools": [{"name": pool.pool, "status": pool.status, "failure": pool.failure} for pool in pools],
            "actors": actors,
        }
        print(json.dumps(msgspec.to_builtins(report), indent=2))
        return
    print(f"Cluster {file.name} at {file.address} has {plural(sum(node.alive for node in nodes), 'node')}.")
    for name, total in resources.total.items():
        if total:
            free, whole = (round(n if name == "memory" else n * UNIT) for n in (resources.free[name], total))
            simulated = name == "gpus" and any(
                gpu.simulated for node in nodes if node.alive for gpu in node.gpus
            )
            print(f"  {show_resource(name, whole)}{' (simulated)' * simulated}: {free / whole:.0%} free")
    for pool in pools:
        print(f"Pool {pool.pool}: {pool.status}.", *[f"Last failure: {pool.failure}"] * bool(pool.failure))
    for rows in (Listing(nodes, "nodes"), Listing(actors, "actors")):
        if rows:
            print(f"\n{rows!r}")


def stop(arguments: Namespace) -> None:
    file = cluster_file.read(arguments.cluster)
    with _connect(file) as client:
        process = client.ask(m.StopCluster())
    if process.machine == system.machine_id():
        head, deadline = Parent.of(process.pid), time.monotonic() + 30
        while head.lives() and time.monotonic() < deadline:  # So that the next command finds its port free.
            time.sleep(0.02)
    print(f"Cluster {file.name} has stopped.")
