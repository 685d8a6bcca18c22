"""This process's one cluster: starting it, connecting to it and letting it go."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbcluster import system
from nbcluster.api import config
from nbcluster.client import refs
from nbcluster.client.client import Client
from nbcluster.client.frontend import Frontend
from nbcluster.errors import ClusterError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import plural
from nbcluster.protocol.request import as_keyword, parse_options
from nbcluster.protocol.settings import GRACE, NodeSettings, Parent

if TYPE_CHECKING:
    from nbcluster.client.peers import Peers
    from nbcluster.transport.cluster_file import ClusterFile

START_TIMEOUT = 120.0
CONNECT_TIMEOUT = 8.0


@dataclass
class Session:
    client: Client
    config: config.Config
    settings: dict[str, Any] = field(default_factory=dict)
    """What `init` was given."""
    cluster_file: Path | None = None
    """A standing cluster's; None for an embedded one."""
    endings: list[Callable[[], None]] = field(default_factory=list)
    """Called at shutdown, last first."""
    head: ClusterFile | tuple[str, Parent] | None = None
    """How a pool finds the head: a standing cluster's file, or a private head's address and process."""
    is_parents: bool = False
    """This process is a forked child that has joined its parent's cluster."""


frontend = Frontend()
"""The notebook's layer replaces it."""
active: Session | None = None
starting = False
"""True while a cluster is being started or connected to."""
_lock = threading.RLock()


def client() -> Client:
    """The current client. The first use starts a cluster, or connects to the one that is configured."""
    session = active
    return session.client if session and not session.client.ended else current().client


def current() -> Session:
    with _lock:
        _rejoin()
        if active and active.client.ended:
            frontend.notice(
                f"{active.client.lost} {'Connecting' if active.cluster_file else 'Starting'} again."
            )
            _again(active)
        if active is None:
            named = _configured()
            _connect(named) if named else _start({})
        assert active
        return active


def _configured() -> str | None:
    return os.environ.get("NBCLUSTER_CLUSTER") or config.load().cluster


def why_absent() -> str:
    """Empty unless `client()` would have to start a private cluster. Looking is no reason to start one."""
    _rejoin()
    session = active
    if session is None:
        return "" if _configured() else "No cluster is running."
    return session.client.lost if session.client.ended and not session.cluster_file else ""


def _again(before: Session) -> None:
    """While a standing cluster cannot be reached, its work must not go to a private one."""
    global active
    _end()
    try:
        _connect(before.cluster_file) if before.cluster_file else _start(before.settings)
    except BaseException:
        active = active or replace(before, endings=[])
        raise


def adopt(session: Session) -> None:
    global active
    active = session
    refs.current[:] = [session.client]
    refs.rejoin.clear()
    session.client.max_queued = session.config.max_queued
    session.client.backup_limit = session.config.backup_limit
    if peers := peers_of(session.client):
        peers.files_limit, peers.fetch_limit = session.config.files_limit, session.config.fetch_limit
        peers.mirrors = session.config.mirror


def peers_of(client: Client) -> Peers | None:
    """A worker has none."""
    return getattr(client, "peers", None)


def init(
    *,
    cpus: float | None = None,
    cpu_ids: int | str | Iterable[int] | None = None,
    gpu_ids: int | str | Iterable[int] | None = None,
    memory: int | str | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    max_workers: int | None = None,
    local_nodes: int | None = None,
    simulate_gpus: int | None = None,
    pin_kernel: bool | None = None,
    store_memory: int | str | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    idle_timeout: float | str | None = None,
    **mistakes: Any,
) -> None:
    """Start a private cluster on this machine. Optional: the first use starts one with the defaults.

        nbc.init(cpus=3)                          # every process of the cluster stays on three cores
        nbc.init(local_nodes=3, simulate_gpus=2)  # three nodes, with pretend GPUs if there are no real ones

    cpus, memory, resources, labels, max_workers: what each node offers.
    cpu_ids, gpu_ids: use only these cores and GPUs. Without `cpu_ids`, the least used cores are taken.
    local_nodes: how many nodes to run here; 0 on a login node.
    pin_kernel: confine this process to the cluster's cores too.
    store_memory, spill_dir: how much memory large values may fill, and where the rest go.
    idle_timeout: how long an idle worker is kept.

    Calling it again with the same settings does nothing.
    """
    options = {name: value for name, value in locals().items() if name != "mistakes"}
    start({**options, **mistakes})


def start(options: Mapping[str, Any], spell: Callable[[str], str] = as_keyword) -> None:
    settings = parse_options(options, config.INIT_OPTIONS, spell)
    with _lock:
        if active and (active.client.ended or (settings and active.is_parents)):
            _end()
        if active is None:
            _start(settings) if settings else current()
        elif settings and (active.cluster_file or active.client.in_worker or _effective(active, settings)):
            raise ClusterError(
                "A cluster is running already, with other settings. To restart it, run nbc.shutdown() "
                "(or %cluster stop) first; that ends its actors and Refs."
            )


def _effective(session: Session, settings: dict[str, Any]) -> bool:
    """Whether these settings would have started a different cluster."""
    defaults = {"local_nodes": 1, "pin_kernel": False, "simulate_gpus": 0, **session.config.init}
    return {**defaults, **settings} != {**defaults, **session.settings}


@contextmanager
def _while_starting() -> Iterator[None]:
    global starting
    starting = True
    try:
        yield
    finally:
        starting = False


@_while_starting()
def _start(settings: dict[str, Any]) -> None:
    from nbcluster.launch.local import LocalCluster

    loaded = config.load()
    plans = config.plan_pools(loaded)
    merged = {**loaded.init, **settings}
    nodes, pin_kernel = merged.pop("local_nodes", 1), merged.pop("pin_kernel", False)
    local = LocalCluster(NodeSettings(**merged), nodes, GRACE)
    endings = [local.stop]
    try:
        from nbcluster.client.connection import Connection  # Imported while the head and nodes start.

        check = [local.check_start]
        connection = Connection(local.address, None, frontend, START_TIMEOUT, lambda: check[0]())
        check[0] = local.check_head
        endings.append(connection.close)
        deadline = time.monotonic() + START_TIMEOUT
        while len(connection.ask(m.ListNodes())) < nodes:
            local.check_start()
            if time.monotonic() > deadline:
                raise ClusterError(f"The cluster's nodes did not start within {START_TIMEOUT:g} s.")
            time.sleep(0.005)
    except BaseException:
        for ending in reversed(endings):
            ending()
        raise
    if pin_kernel:
        before = system.allowed_cores()
        system.pin(os.getpid(), local.cores)
        endings.append(lambda: system.pin(os.getpid(), before))
    session = Session(connection, loaded, settings, endings=endings, head=(local.address, local.head))
    adopt(session)
    if plans:
        from nbcluster.api import pooling

        pooling.start_configured(session, plans)


def connect(cluster: str | os.PathLike[str]) -> None:
    """Use a standing cluster, by its name or by the path of its cluster file.

    nbc.connect("lab")
    """
    from nbcluster.transport import cluster_file

    path = cluster_file.locate(cluster).absolute()
    with _lock:
        if active and active.client.lost:
            _again(active) if active.cluster_file == path else _end()
        elif active and active.is_parents and active.cluster_file != path:
            _end()
        if active is None:
            _connect(path)
        elif active.cluster_file != path:
            raise ClusterError(
                "This process has a cluster already. Run nbc.shutdown() (or %cluster stop) first."
            )


@_while_starting()
def _connect(cluster: str | Path) -> None:
    from nbcluster.client.connection import Connection
    from nbcluster.transport import cluster_file

    loaded, file = config.load(), cluster_file.read(cluster)
    connection = Connection(file.address, file.keys, frontend, CONNECT_TIMEOUT)
    path = cluster_file.locate(cluster).absolute()
    adopt(Session(connection, loaded, cluster_file=path, endings=[connection.close], head=file))
    if warning := cluster_file.exposure(path):
        frontend.notice(warning)


def shutdown(*, discard: bool = False) -> None:
    """End the private cluster, or leave a standing one. Its Refs and actors end with it.

    In a notebook, variables that live only in the cluster are fetched first, and in any program so are
    files. If one cannot be, nothing is shut down unless `discard=True`.
    """
    if active and active.client.in_worker and not active.is_parents:
        raise ClusterError("Work that runs in a cluster cannot shut it down. Do that from the notebook.")
    if active and not (active.client.lost or active.is_parents):
        if not discard and (peers := peers_of(active.client)):
            peers.collect_all()
        frontend.before_shutdown(discard)
    _end()


def _end() -> None:
    global active
    with _lock:
        session, active = active, None
        refs.current.clear()
        refs.rejoin.clear()
        for ending in reversed(session.endings) if session else ():
            ending()


def _at_exit() -> None:
    client = active.client if active else None
    if client and type(client.frontend) is Frontend and not client.lost:
        if count := client.holds.count_unread():
            frontend.notice(
                f"This program ends with {plural(count, 'piece')} of work unfinished. Only calls on "
                "detached actors go on; nbc.get waits for the rest."
            )
        if (peers := peers_of(client)) and peers.has_mirrors and peers.staying.files:
            frontend.notice("Large files are still on nodes. nbc.shutdown() would have fetched them.")
    _end()


def _before_fork() -> None:
    """The child's messages take another way, and must not overtake those that made its Refs."""
    if active and not active.client.lost:
        with suppress(TimeoutError, ClusterError):
            active.client.ask(m.Ping(), timeout=2)


def _forked() -> None:
    """Its parent's connection has no thread here. Most children never need one of their own."""
    global active, _lock
    _lock = threading.RLock()
    if parent := active:
        if not parent.client.ended:
            refs.rejoin[:] = [partial(_join_parents, parent)]
        parent.client.disown()
        active = None
        refs.current.clear()


def _rejoin() -> None:
    for rejoin in refs.rejoin.copy():
        rejoin()


def _join_parents(parent: Session) -> None:
    """If that cluster has ended since the fork, the child is a program like any other."""
    from nbcluster.client.forked import ForkedConnection

    with _lock:
        if not refs.rejoin:
            return  # Another thread has done it.
        try:
            connection = ForkedConnection(parent.client, CONNECT_TIMEOUT)
        except (OSError, ClusterError) as error:
            parent.client.lost = f"This forked process cannot reach its parent's cluster. {error}"
            refs.rejoin.clear()
        else:
            adopt(replace(parent, client=connection, endings=[connection.close], is_parents=True))


atexit.register(_at_exit)
os.register_at_fork(before=_before_fork, after_in_child=_forked)
