"""Asking how the cluster stands, without ever starting one or waiting long."""

from dataclasses import dataclass
from typing import Literal

from nbcluster.api import session
from nbcluster.client.client import Client
from nbcluster.errors import ClusterLostError
from nbcluster.protocol import messages as m
from nbcluster.protocol.views import Snapshot

PATIENCE = 3.0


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
        return Reading("live", "", title, client.ask(m.GetSnapshot(node_filter), PATIENCE), client)
    except TimeoutError:
        return Reading("slow", "The head is busy or out of reach. Still trying.", title, None, client)
    except ClusterLostError as error:
        return Reading("disconnected", str(error), title, None, client)
