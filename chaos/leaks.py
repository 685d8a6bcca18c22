"""What a cluster still has after its notebook has left. Each function lists what should not be there."""

import contextlib
import os
from pathlib import Path

import psutil

from nbcluster.head import snapshot, state_file
from nbcluster.scheduler import invariants
from tests.support.waiting import is_running, until

SPARE_DESCRIPTORS = 8
"""For what is opened at its first use and then kept, such as a connection to another node's store."""
_TABLES = (
    *("processes", "entries", "segments", "in_memory", "recipes", "pins", "definitions", "tasks", "actors"),
    *("names", "groups", "groups_by_creator", "leases", "sched_classes", "forwarded", "preparations"),
    *("waiting", "sent_ahead", "blocked", "draining", "copying"),
)


def _descriptors(process):
    found = []
    for fd in os.scandir(f"/proc/{process.pid}/fd"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(fd.path))
    return found


def stored_values(victim):
    """In memory or on disk, as the system sees it."""
    folders = [victim.lab.folder / "head-store", *(node.spill_dir for node in victim.nodes.values())]
    found = [str(path) for folder in folders for path in folder.glob("*/*")]
    for place, node in victim.nodes.items():
        found += [f"{place}: {target}" for target in _descriptors(node) if "memfd:" in target]
    return found


def shared_memory(victim):
    return os.listdir("/dev/shm") if victim.has_namespaces else []


def orphans(victim, kernel_pid):
    """The processes with this lab's environment that no node accounts for."""
    known = {kernel_pid, victim.head.pid, *(it.pid for it in (*victim.nodes.values(), *victim.workers()))}
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_ours = process.environ().get("TMPDIR") == victim.lab.env["TMPDIR"]
            if is_ours and process.pid not in known and is_running(process):
                found.append(f"{process.pid}: {' '.join(process.cmdline())[:200]}")
    return found


def descriptors(processes, before):
    """Both are by name."""
    return [
        f"{name} had {before[name]} descriptors, and has these: {sorted(now)}"
        for name, process in processes.items()
        if len(now := _descriptors(process)) > before[name] + SPARE_DESCRIPTORS
    ]


def head_tables(victim):
    """It restarts the head, as one that has just started has saved all that it knows."""
    victim.restart_head()
    until(lambda: victim.head_listens, 60)
    (path,) = Path(victim.lab.env["XDG_STATE_HOME"]).glob("nbcluster/heads/*.state")
    with path.open("rb") as file:
        _header, saved, *_ = state_file.records(file)
    state = snapshot.loads(saved).scheduler.state
    invariants.check(state)
    return [f"{name}: {list(table)[:5]!r:.1000}" for name in _TABLES if (table := getattr(state, name))]
