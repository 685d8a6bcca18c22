"""Workspaces, as the notebook sees them: named processes that keep variables and state between cells."""

import json
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from nbcluster.api import actors, session
from nbcluster.api.groups import PlacementGroup
from nbcluster.api.tables import Listing
from nbcluster.errors import ClusterError
from nbcluster.jupyter import copies, fetching
from nbcluster.jupyter.copies import Key
from nbcluster.jupyter.homes import Kept, WorkspaceProcess
from nbcluster.jupyter.job import view_for
from nbcluster.jupyter.ledger import Ledger, stand_ins
from nbcluster.jupyter.options import CellOptions, Layout
from nbcluster.jupyter.packing import held_by
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed
from nbcluster.protocol.request import Request, describe
from nbcluster.worker import cell

_NOTHING_ASKED = Layout(Request())


class Workspace:
    def __init__(self, name: str, layout: Layout, detached: bool) -> None:
        self.name, self.layout, self.detached = name, layout, detached
        self.client = session.client()
        self.requests = copies.requests(self.client, layout)
        self.processes = {key: WorkspaceProcess(name, copies.label(key)) for key in self.requests}
        self.started = False
        self.has_run = False
        """Whether a cell has ever run under this name. One that could not even start is forgotten."""
        self._gang: PlacementGroup | None = None

    def start(self, requests: dict[Key, Request], gang: PlacementGroup | None) -> None:
        interface = json.dumps({"request": msgspec.to_builtins(self.layout.request)})
        self._gang = gang
        for key, request in requests.items():
            request = replace(request, name=self.name, detached=self.detached, if_exists="error")
            actor = actors.start(self.client, "workspace", self.name, request, interface, cell.Workspace)
            self.processes[key].actor = actor
        self.started = True

    def ending(self) -> str:
        """Why it is gone; empty while all its processes live."""
        if self.client.ended:
            return "Its cluster has been shut down or lost."
        return next((each.ending for each in self.processes.values() if each.has_ended()), "")

    def end(self) -> None:
        for process in self.processes.values():
            process.ending = process.ending or "That workspace was closed."
            process.synced.clear()
            if process.actor:
                actors.end(process.actor, "was closed.")
        if self._gang:
            self._gang.remove()

    def describe(self) -> str:
        layout = self.layout
        many = f"{layout.ranks} ranks of " if layout.ranks else f"each {layout.each}, " if layout.each else ""
        return many + describe(layout.request)


@dataclass(frozen=True)
class WorkspaceInfo:
    name: str
    state: str
    node: str
    gpu_ids: list[int]
    simulated: bool
    request: str
    detached: bool
    keeps: str


class Workspaces:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.by_name: dict[str, Workspace] = {}

    def for_cell(self, options: CellOptions) -> Workspace:
        """The one that a cell names. A new one has no processes until its first cell is submitted."""
        name, layout = options.workspace, options.layout
        old = self.by_name.get(name)
        if old and (old.started or self.is_busy(old)) and not old.ending():
            if layout not in (_NOTHING_ASKED, old.layout) or options.detached > old.detached:
                raise ValueError(
                    f"Workspace {name!r} was started with another request ({old.describe()}). Leave the "
                    f"request out, or run `%cluster close {name}` first."
                )
            return old
        if old and old.started:
            self._ledger.front.notice(f"{old.ending()} Starting workspace {name!r} again.")
            self._rescue_and_end(old)
        if old and layout == _NOTHING_ASKED:
            layout = old.layout
        detached = options.detached or bool(old and old.detached)
        if detached and not session.current().cluster_file:
            raise ValueError(
                "--detached needs a standing cluster, as this one ends with the kernel. "
                "Start one with `nbcluster head`, and use %cluster connect."
            )
        if session.current().cluster_file and name in self._detached():
            raise ValueError(
                f"A detached workspace called {name!r} exists already. Use `%cluster attach {name}`."
            )
        workspace = self.by_name[name] = Workspace(name, layout, detached)
        workspace.has_run = bool(old and old.has_run)
        return workspace

    def _rescue_and_end(self, workspace: Workspace) -> None:
        """One of its processes has died. The others must go too, but not their variables."""
        try:
            self._fetch_from(workspace)
        except ClusterError as error:
            raise ClusterError(
                f"Workspace {workspace.name!r} has lost a process, and what the others hold cannot be saved. "
                f"{error} `%cluster close {workspace.name} --discard` gives it up."
            ) from None
        workspace.end()

    def is_busy(self, workspace: Workspace) -> bool:
        return any(each.needs(workspace) for each in self._ledger.background)

    def _detached(self) -> list[str]:
        known = session.client().ask(m.ListActors())
        return [
            each.name for each in known if each.kind == "workspace" and each.detached and each.state != "dead"
        ]

    def adopt(self, name: str) -> Workspace:
        """A detached workspace that another kernel started. Output that it kept is replayed here."""
        client = session.client()
        actor, interface = actors.find(client, "workspace", name)
        workspace = Workspace(name, Layout(msgspec.convert(json.loads(interface)["request"], Request)), True)
        workspace.processes[None].actor = actor
        workspace.started = workspace.has_run = True
        client.ask(m.FollowOutput(actor.id, client.frontend.origin(client.id).tag))
        return workspace

    def _fetch_from(self, workspace: Workspace) -> None:
        processes = workspace.processes.values()
        fetching.rescue(self._ledger, lambda home: isinstance(home, Kept) and home.process in processes)

    def close(self, name: str, discard: bool) -> None:
        workspace = self.by_name.get(name)
        if workspace is None:
            if not (session.active and name in self._detached()):
                raise ValueError(
                    f"There is no workspace called {name!r}. There are: {listed(self.by_name) or 'none'}."
                )
            if not discard:
                raise ClusterError(
                    f"Workspace {name!r} holds variables that this kernel has not seen. Run "
                    f"`%cluster attach {name}` first, or `%cluster close {name} --discard`."
                )
            workspace = self.adopt(name)
        elif not discard:
            try:
                if self.is_busy(workspace):
                    raise ClusterError("A background cell is still using it.")
                self._fetch_from(workspace)
            except ClusterError as error:
                raise ClusterError(
                    f"Workspace {name!r} was not closed. "
                    f"{error} `%cluster close {name} --discard` closes it anyway."
                ) from None
        workspace.end()
        self.by_name.pop(name, None)

    def prune(self) -> None:
        """Free what workspaces hold for names that have been rebound."""
        namespace = self._ledger.namespace
        for workspace in list(self.by_name.values()):
            if workspace.client.lost or self.is_busy(workspace):
                continue
            if not workspace.has_run and (not workspace.started or workspace.ending()):
                self.close(workspace.name, discard=True)
                continue
            for key, process in workspace.processes.items():
                held = held_by(process, self._ledger, view_for(namespace, key, list(workspace.processes)))
                # A collection is slow, but nothing else frees a model that is part of a cycle.
                collect = bool(process.holds - held - process.synced.keys())
                process.synced = {name: each for name, each in process.synced.items() if name in held}
                if process.actor and not (process.ending or process.holds <= held):
                    process.holds = held
                    process.call("retain", "freeing variables", sorted(held), collect)

    def listing(self) -> Listing[WorkspaceInfo]:
        keeps: dict[str, list[str]] = {}
        for name, each in stand_ins(self._ledger.namespace):
            if isinstance(each._home, Kept) and each._home.process.actor and not name.startswith("_"):
                keeps.setdefault(each._home.process.actor.id, []).append(name)
        own = {p.actor.id for each in self.by_name.values() for p in each.processes.values() if p.actor}
        rows = [
            WorkspaceInfo(
                it.name, it.state, it.node or "", it.gpu_ids, it.simulated, it.request, it.detached,
                listed(keeps.get(it.id, ())),
            )
            for it in session.client().ask(m.ListActors())
            if it.id in own or (it.kind == "workspace" and it.detached and it.state != "dead")
        ]  # fmt: skip
        return Listing(rows, "workspaces")


current: list[Workspaces] = []
"""This kernel's, once the extension is loaded."""


def close(name: str, discard: bool = False) -> None:
    """End a workspace, after fetching what lives only there."""
    if not current:
        raise ClusterError(f"Run `%load_ext nbcluster`, and then `%cluster close {name}`.")
    current[0].close(name, discard)
