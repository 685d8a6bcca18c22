"""Where the copies of a cell run: one anywhere, one on each node or GPU, or a gang of ranks."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from nbcluster.api import groups
from nbcluster.api.each_node import places
from nbcluster.api.functions import RemoteFunction
from nbcluster.api.groups import PlacementGroup
from nbcluster.client.client import Client
from nbcluster.errors import UnschedulableError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import RUN_ID, Request

Key = str | int | None
"""A node's name, `node:gpu`, a rank, or None for a cell that runs once."""


@dataclass(frozen=True)
class Layout:
    """How many copies run, and what each asks for."""

    request: Request
    each: str = ""
    ranks: int = 0
    ranks_per_node: int = 0


@dataclass(frozen=True)
class CellOptions:
    layout: Layout
    name: str = ""
    also_in: Sequence[str] = ()
    out: Sequence[str] = ()
    no_out: bool = False
    workspace: str = ""
    background: bool = False
    detached: bool = False
    files: tuple[str, ...] | None = None
    profile: bool = False


def label(key: Key) -> str:
    return f"rank {key}" if isinstance(key, int) else key or ""


def requests(client: Client, layout: Layout) -> dict[Key, Request]:
    """Each copy's request. Those of ranks are complete only after `seat_ranks`."""
    request = layout.request
    if not layout.each:
        return dict.fromkeys(range(layout.ranks) or [None], request)
    found: dict[Any, Request] = places(client, request, layout.each)
    if not found:
        raise UnschedulableError(
            f"--each {layout.each} has nowhere to run: no live {'GPU' if layout.each == 'gpu' else 'node'} "
            "matches. `%cluster nodes` shows what there is."
        )
    return found


def _bundle_for(rank: Request) -> Request:
    """Without `cpus` it pins no core, so that a node's ranks share all that no other work has pinned.

    A rank with a GPU then reserves no CPU either, as a node may have been given fewer CPUs than GPUs.
    """
    cpus = rank.cpus or (0 if rank.wants_gpu else UNIT)
    bundle = Request(
        cpus, rank.gpus, (), rank.gpu_memory, rank.memory, rank.resources, rank.node, rank.labels
    )
    return replace(bundle, unpinned=not rank.cpus)


def reserve_gang(layout: Layout, name: str) -> PlacementGroup:
    each = layout.request
    bundles, per_node = (_bundle_for(each),) * layout.ranks, layout.ranks_per_node
    return groups.reserve(
        Request(name=name, priority=each.priority, bundles=bundles, strategy="pack", per_node=per_node)
    )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def seat_ranks(client: Client, layout: Layout, gang: PlacementGroup) -> dict[Key, Request]:
    """Each rank's bundle and torchrun's variables, for a gang that is ready."""
    info = gang._info()
    by_node: dict[str, list[int]] = {}
    for bundle, node in enumerate(info.nodes):
        by_node.setdefault(node, []).append(bundle)
    hosts = {node.name: node.host for node in client.ask(m.ListNodes()) if node.name in by_node}
    master = info.nodes[0]
    options = {"node": master, "cpus": 0, "files": False, "name": "finding a port for ranks"}
    find_port = RemoteFunction(free_port, options)
    shared: dict[str, Any] = {
        "WORLD_SIZE": layout.ranks,
        "MASTER_ADDR": hosts[master] if len(set(hosts.values())) > 1 else "127.0.0.1",
        "MASTER_PORT": find_port.remote().result(),
        "GROUP_WORLD_SIZE": len(by_node),
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": layout.ranks,
        RUN_ID: gang.id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    seats: dict[Key, Request] = {}
    for node_rank, bundles in enumerate(by_node.values()):
        # Each rank's first GPU comes first, so that `cuda:LOCAL_RANK` is its own.
        granted = [info.gpu_ids[bundle] for bundle in bundles]
        visible = dict.fromkeys([*(ids[0] for ids in granted if ids), *(n for ids in granted for n in ids)])
        for local_rank, bundle in enumerate(bundles):
            env = shared | {"RANK": len(seats), "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": len(bundles)}
            env |= {"GROUP_RANK": node_rank, "ROLE_RANK": len(seats)}
            seats[len(seats)] = replace(
                layout.request,
                group=gang.id,
                bundle=bundle,
                env=tuple((key, str(value)) for key, value in (env | dict(layout.request.env)).items()),
                visible_gpus=tuple(visible),
                single_use=True,
            )
    return seats
