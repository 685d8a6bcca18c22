"""Where a `RemoteVariable`'s value is, and fetching it from there."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbcluster import system
from nbcluster.api import calls, session
from nbcluster.cells import pickler
from nbcluster.cells.orders import Shipment
from nbcluster.cells.stand_ins import Home, RemoteVariable
from nbcluster.client import shipping
from nbcluster.client.client import Client
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref, client_of, value_of
from nbcluster.errors import (
    ActorDiedError,
    ClusterError,
    ClusterLostError,
    ObjectLostError,
    SerializationError,
)
from nbcluster.jupyter.destination import StatusLine
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed, show_size
from nbcluster.protocol.request import Request
from nbcluster.values import pickling
from nbcluster.values.pickling import Pickled

if TYPE_CHECKING:
    from nbcluster.jupyter.ledger import Ledger


def quoted(names: Any) -> str:
    return listed(f"`{name}`" for name in names)


@dataclass
class Synced:
    """A variable of which the notebook and a workspace had equal copies when `digest` was taken."""

    value: Any
    digest: bytes
    parts: set[int]


class WorkspaceProcess:
    def __init__(self, workspace: str, label: str) -> None:
        self.workspace = workspace
        self.title = f"workspace {workspace!r}{label and f' ({label})'}"
        self.actor: Ref[Any] | None = None
        self.synced: dict[str, Synced] = {}
        self.holds: set[str] = set()
        """Every name that it may have, as far as the notebook knows."""
        self.needs: set[str] = set()
        """The names that values which never leave it may use."""
        self.ending = ""

    def has_ended(self) -> bool:
        """Asks the head, unless that is known."""
        if self.actor and not self.ending:
            client = client_of(self.actor)
            if client.ended:
                self.ending = "Its cluster has been shut down or lost."
            elif (story := client.why(self.actor.id)).state in ("dead", "unknown"):
                self.ending = story.text
        return bool(self.ending)

    def call(self, method: str, name: str, *args: Any) -> Ref[Any]:
        assert self.actor
        client = client_of(self.actor)
        origin = Origin(client.frontend.origin(client.id).tag, self.title)
        template = calls.define(
            client, "call", name, Request(), origin, None, actor=self.actor, method=method
        )
        return client.submit(template, name, *calls.arguments(name, args, {}))


class Away(Home):
    """Values that share objects, and so stay, travel and are fetched together."""

    borrowed: list[Any]
    """The notebook's own objects that they hold."""

    def __init__(self, ledger: Ledger, client: Client, shipment: Shipment) -> None:
        super().__init__()
        self.client, self._ledger = client, ledger
        self.about, self.gpu, self.needs = shipment.about, shipment.gpu, set(shipment.needs)
        self.holders, self.spent = shipment.holders, shipment.spent
        self.borrowed = []

    def stand_in(self, name: str) -> RemoteVariable:
        return RemoteVariable(name, self, self.about[name])

    def payload(self, names: list[str]) -> Ref[Pickled]:
        """A pickle that holds at least these."""
        raise NotImplementedError

    def is_lost(self) -> bool:
        """Asks the cluster, after which `problem` says why."""
        raise NotImplementedError

    def fetch(self, name: str, limited: bool = True) -> Any:
        """Every stand-in for one of these values is replaced."""
        if problem := self.is_lost() and self.problem(name):
            raise problem
        names = list(dict.fromkeys([name, *self._ledger.names_bound_to(self)]))
        ref = self.payload(names)
        with StatusLine(self._ledger.front.here) as line:
            try:
                pickled = _download(ref, quoted(names), line, limited)
            except (ActorDiedError, ObjectLostError) as error:
                raise (self.is_lost() and self.problem(name)) or error from None
        try:
            (values,) = pickler.load(pickled, self._ledger.namespace, self.borrowed)
        except Exception as error:
            raise SerializationError(
                f"{quoted(names)} cannot be loaded in the notebook ({type(error).__name__}: {error}). "
                "Remote cells can still use it."
            ) from None
        self._ledger.fetched(self, values)
        return values[name]


def _download(ref: Ref[Pickled], what: str, line: StatusLine, limited: bool) -> Pickled:
    client = client_of(ref)
    while not client.wait([ref], 1, 1):
        if story := client.glance(ref.id):
            line.say(f"Fetching {what}. {client.frontend.tell(story)}")
    value = value_of(ref)
    assert value
    if value.error or not value.segment:
        return ref.result()
    place, limit = client.ask(m.Locate(value.segment)), session.current().config.fetch_limit
    far = place.sources and all(source.machine != system.machine_id() for source in place.sources)
    if limited and far and place.size > limit:
        raise ClusterError(
            f"{what} is {show_size(place.size)}, on another machine, and fetch_limit is {show_size(limit)}. "
            f"Put %%remote above this cell, or fetch it anyway with `%cluster fetch {what.split('`')[1]}`."
        )
    pickled: Pickled = pickling.loads(shipping.unpack(client, value, _progress(line, what, place.size)))
    return pickled


def _progress(line: StatusLine, what: str, size: int) -> Callable[..., None]:
    due = 0.0

    def show(done: int, *_: object) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 0.2
            line.say(f"Fetching {what}: {show_size(done)} of {show_size(size)}", done / size)

    return show


class Stored(Away):
    """In a node's object store."""

    def __init__(
        self, ledger: Ledger, shipment: Shipment, ref: Ref[Pickled], borrowed: list[Any], node: str
    ) -> None:
        super().__init__(ledger, client_of(ref), shipment)
        self.ref = self.subject = ref
        self.borrowed = borrowed
        self.where = f"in the cluster, on {node}{', for a GPU' * self.gpu}"
        self._loss = ""

    def payload(self, names: list[str]) -> Ref[Pickled]:
        return self.ref

    def is_lost(self) -> bool:
        if not (self._loss or self.client.ended):
            self.client.wait([self.ref], 1, None)
            value = value_of(self.ref)
            if value and value.segment:
                self._loss = self.client.ask(m.Locate(value.segment)).lost
        return bool(self._loss or self.client.ended)

    def problem(self, name: str) -> ClusterError | None:
        if self.client.ended:
            return ClusterLostError(
                f"`{name}` lived in a cluster that has ended. Run the cell that made it again."
            )
        return ObjectLostError(f"`{name}` is lost. {self._loss}") if self._loss else None


class Kept(Away):
    """Live objects in a workspace."""

    def __init__(self, ledger: Ledger, shipment: Shipment, process: WorkspaceProcess) -> None:
        assert process.actor
        super().__init__(ledger, client_of(process.actor), shipment)
        self.process, self.subject = process, process.actor
        self.unpicklable = shipment.unpicklable
        self.where = f"in {process.title}{', on its GPU' * self.gpu}"

    def payload(self, names: list[str]) -> Ref[Pickled]:
        if problem := self.problem(names[0]):
            raise problem
        return self.process.call("export", "fetching variables", names)

    def is_lost(self) -> bool:
        return self.process.has_ended()

    def problem(self, name: str) -> ClusterError | None:
        if ending := self.process.ending:
            return ObjectLostError(
                f"`{name}` lived only in {self.process.title}, and is lost. "
                f"{ending} Run the cell that made it again."
            )
        if self.unpicklable:
            return SerializationError(
                f"`{name}` cannot leave {self.process.title}, as it cannot be pickled: {self.unpicklable}. "
                f"Use it in a cell that has `--workspace {self.process.workspace}`."
            )
        return None
