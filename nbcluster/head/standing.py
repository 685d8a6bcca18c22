"""Starting a standing head: from where the last one stopped if it can, and else afresh."""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from platformdirs import user_state_path

from nbcluster import system
from nbcluster.errors import ClusterError
from nbcluster.head import snapshot, state_file
from nbcluster.head.core import Core, HeadState
from nbcluster.head.server import Head, new_store_path
from nbcluster.head.state_file import Header, StateFile
from nbcluster.protocol.amounts import plural, show_duration
from nbcluster.protocol.settings import HeadSettings
from nbcluster.transport import cluster_file
from nbcluster.transport.cluster_file import ClusterFile
from nbcluster.transport.hub import Connections
from nbcluster.transport.keys import new_keys
from nbcluster.transport.uplink import HEAD_SILENCE


def open_standing(settings: HeadSettings, name: str, listen: str) -> tuple[Head, ClusterFile, str]:
    """A head that listens, its cluster file, and a sentence about the last head, if there was one.

    An existing cluster file keeps its keys and its port.
    """
    path = Path(settings.cluster_file)
    before = cluster_file.read(path) if path.exists() else None
    address = _address(path, before, listen)
    keys = before.keys if before else new_keys()
    saved = _claim_state_file(path)
    header = Header(cluster=_digest(keys.server.encode()), code=_code_digest(), boot=system.boot_id())
    # The port stays closed meanwhile, which is what keeps nodes waiting.
    state, past = _restore(saved, header)
    if state is None:
        state = HeadState(Connections(settings.grace, can_restart=True), now=time.monotonic())
        header.store = new_store_path(settings)
    state.connections.grace = settings.grace
    head = Head(settings, state, header.store, keys, StateFile(saved, header))
    try:
        file = head.listen(address, name or (before.name if before else path.stem))
        for other in state.more_ports:
            with contextlib.suppress(OSError):  # The nodes that use it will be lost, and no others.
                head.listen(other)
        cluster_file.write(path, file)
    except BaseException:
        head.close()
        raise
    return head, file, past


def _address(path: Path, before: ClusterFile | None, listen: str) -> str:
    address = cluster_file.listen_address(listen or "127.0.0.1")
    if before is None:
        return address
    earlier = cluster_file.listen_address(before.listen or before.address)
    if _answers(before.address):
        raise ClusterError(
            f"The port of cluster {before.name}, {before.address}, is in use. If that is its head, "
            f"`nbcluster stop {path}` ends it. If not, delete that file to start afresh."
        )
    if not listen:
        return earlier
    return f"{address[:-1]}{cluster_file.host_and_port(earlier)[1]}" if address.endswith(":0") else address


def _answers(address: str) -> bool:
    try:
        socket.create_connection(cluster_file.host_and_port(address), timeout=1).close()
    except OSError:
        return False
    return True


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _code_digest() -> str:
    package = Path(system.__file__).parent
    folders = ("head", "protocol", "scheduler", "transport")
    files = sorted(file for folder in folders for file in (package / folder).rglob("*.py"))
    return _digest(b"".join([str(sys.version_info[:2]).encode(), *map(Path.read_bytes, files)]))


def _claim_state_file(cluster: Path) -> Path:
    """Its path. No other head can use it until this process has ended."""
    folder = user_state_path("nbcluster") / "heads"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    path = folder / f"{_digest(os.fsencode(cluster.resolve()))}.state"
    lock = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ClusterError(f"Another head is running or starting from {cluster}. End it first.") from None
    return path


def _restore(path: Path, ours: Header) -> tuple[HeadState | None, str]:
    """`ours` gets the earlier head's store."""
    if not path.exists():
        return None, ""
    try:
        with path.open("rb") as file:
            records = state_file.records(file)
            theirs = msgspec.json.decode(next(records, b""), type=Header)
            ours.store = theirs.store
            _check(theirs, ours)
            state = _replay(records)
        if (away := time.monotonic() - state.now) > state.connections.grace + HEAD_SILENCE:
            raise ValueError(f"that head ended {show_duration(away)} ago, and its nodes have stopped waiting")
    except Exception as error:
        if Path(ours.store).name.startswith("nbcluster-spill-"):
            shutil.rmtree(ours.store, ignore_errors=True)
        return None, f"Starting afresh. The last head's state cannot be used: {error}."
    nodes = plural(len(state.scheduler.node_ids), "node")
    return state, f"Going on where the last head stopped, with {nodes}."


def _check(theirs: Header, ours: Header) -> None:
    if theirs.version != ours.version:
        raise ValueError(f"it has format {theirs.version}, and this nbcluster reads {ours.version}")
    if theirs.cluster != ours.cluster:
        raise ValueError("the cluster file has other keys now")
    if theirs.code != ours.code:
        raise ValueError("another release of nbcluster or of Python wrote it")
    if theirs.boot != ours.boot:
        raise ValueError("it was written on another machine, or before this one last started")


def _replay(records: Iterator[bytes]) -> HeadState:
    core = Core(snapshot.loads(next(records, b"")))
    logging.disable()  # All of it was logged the first time.
    try:
        for record in records:
            core.take(state_file.decode_step(record))
    finally:
        logging.disable(logging.NOTSET)
        core.hub.close()
    core.hub.start_waiting_anew()
    return core.state
