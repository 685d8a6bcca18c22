"""The places in the cluster where values live: a node's object store, or a process that keeps them."""

import uuid
from typing import Any

from nbcluster.api import calls
from nbcluster.cells.messages import Result
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref, client_of, value_of
from nbcluster.errors import ClusterError, ClusterLostError, ObjectLostError, SerializationError
from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.protocol.states import Status
from nbcluster.values.pickling import Pickled


class WorkspaceProcess:
    def __init__(self, workspace: str, label: str = "") -> None:
        self.set_name(workspace, label)
        self.actor: Ref[Any] | None = None
        self.needs: set[str] = set()
        """The globals of all code that was defined in it, which values that never leave it may run."""
        self.ending = ""
        """Why it has gone, if that is known."""
        self.gpu_has_failed = False
        """It runs no more cells, and lives on only to hand over what it has on the host."""

    def set_name(self, workspace: str, label: str = "") -> None:
        self.title = f"workspace {workspace!r}{label and f' ({label})'}"
        self.its_cells = f"a cell that has `--workspace {workspace}`"

    @property
    def is_kept(self) -> bool:
        """Whether it is a plain worker that holds values for a while, and no workspace's."""
        return False

    def has_ended(self) -> bool:
        """Asks the head, unless that is known."""
        if self.actor and not self.ending:
            client = client_of(self.actor)
            if client.ended:
                self.ending = "Its cluster has been shut down or lost."
            elif (story := client.why(self.actor.id)).state in (Status.DEAD, Status.UNKNOWN):
                self.ending = story.text
        return bool(self.ending)

    def call(self, method: str, name: str, *args: Any) -> Ref[Any]:
        assert self.actor
        client = client_of(self.actor)
        origin = Origin(client.frontend.origin(client.id).tag, self.title)
        task_spec = calls.define(
            client, "call", name, Request(), origin, None, actor=self.actor, method=method
        )
        return client.submit(task_spec, name, *calls.arguments(name, args, {}))


class Location:
    """Values that share objects, and so stay, travel and are fetched together."""

    subject: Ref[Any] | None
    process: WorkspaceProcess | None = None
    backup: "Stored | None" = None
    """Where the values are once the process has ended."""
    unpicklable = ""

    def __init__(self, result: Result) -> None:
        self.key = uuid.uuid4().hex
        self.gpu, self.holders, self.spent = result.gpu, result.holders, result.spent
        self.mentions, self.size, self.attributes = result.mentions, result.size, result.attributes
        self.needs = {*result.mentions.names, *result.classes}
        """The names that must go wherever these values are used."""
        self.borrowed: dict[int, Any] = {}
        """The notebook's own objects that the values hold, by the numbers that their pickle has for them."""

    @property
    def where(self) -> str:
        raise NotImplementedError

    @property
    def borrowed_name(self) -> str:
        return f"<borrowed {self.key}>"

    def payload(self, names: list[str]) -> Ref[Pickled]:
        """A pickle that holds at least these."""
        raise NotImplementedError

    def is_lost(self) -> bool:
        """Asks the cluster, after which `loss` says why."""
        raise NotImplementedError

    def loss(self, name: str) -> ClusterError | None:
        """As far as is known without asking the cluster."""
        raise NotImplementedError

    def obstacle(self, name: str) -> ClusterError | None:
        """Why the value, although it exists, cannot leave."""
        return None


class Stored(Location):
    def __init__(self, result: Result, ref: Ref[Pickled], borrowed: dict[int, Any], node: str) -> None:
        super().__init__(result)
        self.ref = self.subject = ref
        self.borrowed = borrowed
        self._node, self._lost_because = node, ""

    @property
    def where(self) -> str:
        return f"in the cluster, on {self._node}{', for a GPU' if self.gpu else ''}"

    def payload(self, names: list[str]) -> Ref[Pickled]:
        return self.ref

    def is_lost(self) -> bool:
        client = client_of(self.ref)
        if not (self._lost_because or client.ended):
            client.wait([self.ref], 1, None)
            value = value_of(self.ref)
            if value and value.segment:
                self._lost_because = client.ask(m.Locate(value.segment)).lost
        return bool(self._lost_because or client.ended)

    def loss(self, name: str) -> ClusterError | None:
        if client_of(self.ref).ended:
            return ClusterLostError(
                f"`{name}` lived in a cluster that has ended. Run the cell that made it again."
            )
        return ObjectLostError(f"`{name}` is lost. {self._lost_because}") if self._lost_because else None


class InWorkspace(Location):
    """Live objects, which the process has under their names."""

    process: WorkspaceProcess

    def __init__(self, result: Result, process: WorkspaceProcess, backup: Stored | None = None) -> None:
        super().__init__(result)
        self.process, self.backup, self.unpicklable = process, backup, result.unpicklable
        self.subject = backup.ref if backup else process.actor

    @property
    def where(self) -> str:
        return f"in {self.process.title}{', on its GPU' if self.gpu else ''}"

    def payload(self, names: list[str]) -> Ref[Pickled]:
        return self.process.call("export", "fetching variables", names)

    def is_lost(self) -> bool:
        return self._is_cut_off() or self.process.has_ended()

    def _is_cut_off(self) -> bool:
        return self.process.gpu_has_failed and bool(self.gpu or self.unpicklable)

    def loss(self, name: str) -> ClusterError | None:
        why = "That process's GPU has failed." if self._is_cut_off() else self.process.ending
        if self.backup or not why:
            return None
        return ObjectLostError(
            f"`{name}` lived only in {self.process.title}, and is lost. {why} "
            "Run the cell that made it again."
        )

    def obstacle(self, name: str) -> ClusterError | None:
        if not self.unpicklable:
            return None
        return SerializationError(
            f"`{name}` cannot leave {self.process.title}, as it cannot be pickled: {self.unpicklable}. "
            f"Use it in {self.process.its_cells}."
        )
