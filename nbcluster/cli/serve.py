"""`nbcluster head` and `nbcluster node`: the commands that keep running."""

import contextlib
import logging
import os
import re
import shlex
import socket
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nbcluster.errors import ClusterError
from nbcluster.node import journal
from nbcluster.protocol.amounts import parse_duration, parse_text, show_duration
from nbcluster.protocol.request import as_flag, parse_options
from nbcluster.protocol.settings import GRACE, NODE_OPTIONS, HeadSettings, NodeSettings
from nbcluster.transport import cluster_file

log = logging.getLogger("nbcluster")


def _announcer(daemon: bool) -> Callable[[str], None]:
    """A function that says the process is ready, and with `daemon` lets the command return.

    Until then a daemon shares the command's terminal and its fate, so a failure to start is reported
    as it is in the foreground. Call this before any thread or socket exists.
    """
    if not daemon:
        return lambda text: print(text, flush=True)
    heard, told = os.pipe()
    if child := os.fork():
        os.close(told)
        os._exit(0 if os.read(heard, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) & 0xFF or 1)
    os.close(heard)

    def announce(text: str) -> None:
        print(text, flush=True)
        os.setsid()
        with open(os.devnull, "r+b") as nowhere:
            for fd in (0, 1, 2):
                os.dup2(nowhere.fileno(), fd)
        sys.excepthook = lambda *error: log.error("failed", exc_info=error)
        os.write(told, b"+")
        os.close(told)

    return announce


def head(arguments: Namespace) -> None:
    from nbcluster.api import config
    from nbcluster.head.standing import open_standing

    name = arguments.name or ("" if arguments.cluster_file else "default")
    if name and not re.fullmatch(r"\w[\w.-]{0,59}(?<!\.json)", name):
        raise ValueError(f"--name must be letters, digits, dots and dashes, not {name!r}.")
    path = cluster_file.locate(Path(arguments.cluster_file)) if arguments.cluster_file else None
    path = (path or cluster_file.path_of(name)).absolute()
    grace = parse_duration("--grace", arguments.grace or GRACE)
    settings = HeadSettings(cluster_file=str(path), grace=grace, spill_dir=arguments.spill_dir or "")
    plans = config.plan_pools(config.load())
    announce = _announcer(arguments.daemon)
    server, file, past = open_standing(settings, name, arguments.listen or "")
    with contextlib.ExitStack() as pools, contextlib.closing(server):
        log_path = journal.path_for(f"head-{file.name}")
        journal.start(log_path, logging.INFO)
        if past:
            log.info("%s", past)
        for plan in (plan for plan in plans if not server.has_pool(plan.name)):
            from nbcluster.launch.pool_process import PoolProcess, PoolSettings

            # Like a node, a pool waits for a head that has ended to be started again.
            pool = PoolProcess(PoolSettings(plan, file, ()))
            pools.callback(pool.stop)
            threading.Thread(target=_log_failure, args=(pool.started,), daemon=True).start()
        how = str(path) if arguments.cluster_file else file.name
        ready = (
            f"The head of cluster {file.name} listens at {file.address} (process {os.getpid()}).\n"
            f"Cluster file: {path}\n"
            "  Whoever has this file can run code on the cluster.\n"
            f"Log: {log_path}\n"
            f"Add a machine with `nbcluster node {shlex.quote(how)}`; use it with nbc.connect({how!r})."
        )
        server.run(lambda: announce(ready))
        if server.may_restart:
            pools.pop_all()
            log.info(
                "Nodes go on working for %s, and nothing is lost if this head is started again by then. "
                "To end a cluster at once, use `nbcluster stop` while its head runs.",
                show_duration(grace),
            )


def _log_failure(started: Callable[[float | None], bool]) -> None:
    try:
        started(None)
    except ClusterError as error:
        log.error("%s", error)


def _node_settings(arguments: Namespace) -> NodeSettings:
    """An engine gives most of them as JSON, and as flags those that only its script can find out."""
    given = parse_options(
        {option: getattr(arguments, option) for option in NODE_OPTIONS}, NODE_OPTIONS, as_flag
    )
    if arguments.name is not None:
        given["name"] = parse_text("--name", arguments.name)
    if (arguments.ends_at or "").isdecimal():
        given["ends_at"] = float(arguments.ends_at)
    settings = replace(msgspec.json.decode(arguments.settings or "{}", type=NodeSettings), **given)
    try:
        return replace(settings, host=_own_address(arguments.host) if arguments.host else "")
    except OSError as error:
        if settings.pool:
            return settings  # An engine's guess. Without it, values go through the head.
        raise ValueError(f"--host must be an address of this machine: {error.strerror}.") from None


def _own_address(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as probe:
        probe.bind(address)
    return str(address[0])


def node(arguments: Namespace) -> None:
    from nbcluster.node.service import Service

    settings = _node_settings(arguments)
    piped = arguments.cluster == "-"
    if piped:
        read = sys.stdin.buffer.readline if settings.pool else sys.stdin.buffer.read
        file = cluster_file.parse(read(cluster_file.SIZE_LIMIT), "Standard input")
    else:
        file = cluster_file.read(arguments.cluster)
        if warning := cluster_file.exposure(arguments.cluster):
            print(warning, file=sys.stderr)
    everywhere = file.listen.removeprefix("tcp://").rpartition(":")[0] in cluster_file.EVERYWHERE
    if (
        everywhere
        and not settings.host
        and cluster_file.host_and_port(file.address)[0] == socket.gethostname()
    ):
        settings = replace(settings, host=socket.gethostname())  # Others find it as they find the head.
    announce = _announcer(arguments.daemon)
    service = Service(settings, file.address, file.keys)
    if piped and settings.pool:
        threading.Thread(target=_stop_with_input, args=(service.let_go,), daemon=True).start()
    with contextlib.ExitStack() as cleanup:
        if settings.pool:
            # Pools make nodes without number, and the engine keeps what goes wrong.
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nbcluster-log-"))
            log_path = journal.path_for("node", folder)
        else:
            log_path = journal.path_for(f"{file.name}-{service.settings.name}")
        journal.start(log_path, logging.WARNING if settings.pool or arguments.daemon else logging.INFO)

        def joined() -> None:
            text = f"Node {service.settings.name} has joined cluster {file.name} (process {os.getpid()})."
            announce(text if settings.pool else f"{text}\nLog: {log_path}")

        reason = service.run(joined)
    with contextlib.suppress(BrokenPipeError):
        print(f"Node {service.settings.name} has stopped: {reason}.", flush=True)


def _stop_with_input(stop: Callable[[str], None]) -> None:
    while os.read(0, 4096):
        pass
    stop("its pool has let it go")
