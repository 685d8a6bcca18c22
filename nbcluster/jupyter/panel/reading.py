"""Asking how the cluster stands, without ever starting one or waiting long."""

from dataclasses import dataclass, replace
from typing import Literal

from nbcluster.api import notebook_cells, session
from nbcluster.client.client import Client
from nbcluster.errors import ClusterLostError
from nbcluster.protocol import messages as m
from nbcluster.protocol.states import Status
from nbcluster.protocol.views import Progress, Snapshot, Story, WorkView

PATIENCE = 3.0
_MOST_QUEUED = 8


@dataclass(frozen=True)
class Reading:
    state: Literal["live", "starting", "stopped", "slow", "disconnected", "failed"]
    message: str = ""
    title: str = "Cluster"
    snapshot: Snapshot | None = None
    client: Client | None = None


def read(node_filter: str = "") -> Reading:
    active = session.active
    if active is None:
        if session.starting:
            return Reading("starting", "The cluster is starting.")
        return Reading("stopped", "No cluster is running. The next remote cell or task starts one.")
    client = active.client
    title = f"Cluster {active.cluster_file.stem}" if active.cluster_file else "Private cluster"
    try:
        snapshot = client.ask(m.GetSnapshot(node_filter), PATIENCE)
    except TimeoutError:
        return Reading("slow", "The head is busy or out of reach. Still trying.", title, None, client)
    except ClusterLostError as error:
        return Reading("disconnected", str(error), title, None, client)
    return Reading("live", "", title, _with_queued_cells(snapshot), client)


def _with_queued_cells(snapshot: Snapshot) -> Snapshot:
    cells = notebook_cells.queued()
    if not cells:
        return snapshot
    rows = [_row(cell) for cell in reversed(cells[:_MOST_QUEUED])]
    return replace(
        snapshot,
        work=[*rows, *snapshot.work],
        progress=replace(snapshot.progress, waiting=snapshot.progress.waiting + len(cells)),
        more={**snapshot.more, "work": snapshot.more.get("work", 0) + len(cells) - len(rows)},
    )


def _row(cell: notebook_cells.NotebookCell) -> WorkView:
    why = Story(Status.WAITING, cell.reason)
    return WorkView(cell.label, cell.name, "cell", cell.label, Progress(waiting=1), "", None, why, "")
