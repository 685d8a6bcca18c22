"""Workspaces, as the notebook sees them: named processes that keep variables and state between cells."""

import json
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from nbcluster.api import actors, session
from nbcluster.api.groups import PlacementGroup
from nbcluster.api.tables import Listing
from nbcluster.errors import ClusterError
from nbcluster.jupyter.execution import layouts
from nbcluster.jupyter.execution.layouts import CellOptions, Key, Layout
from nbcluster.jupyter.execution.state import OwnState
from nbcluster.jupyter.variables.kept import KeptProcess
from nbcluster.jupyter.variables.locations import WorkspaceProcess
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import versions_in
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed
from nbcluster.protocol.request import Request, describe
from nbcluster.protocol.states import ActorState
from nbcluster.worker import cell

_NOTHING_ASKED = Layout(Request())


class Workspace:
    def __init__(self, name: str, layout: Layout, detached: bool) -> None:
        self.name, self.layout, self.detached = name, layout, detached
        self.client = session.client()
        self.requests = layouts.requests(self.client, layout)
        self.processes = {key: WorkspaceProcess(name, layouts.label(key)) for key in self.requests}
        self.own_state = OwnState()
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

    def note_run(self, globals_of_new_code: set[str]) -> None:
        self.has_run = True
        for process in self.processes.values():
            process.needs |= globals_of_new_code

    def ending(self) -> str:
        """Why it is gone; empty while all its processes live."""
        if self.client.ended:
            return "Its cluster has been shut down or lost."
        if any(each.gpu_has_failed for each in self.processes.values()):
            return f"The GPU of workspace {self.name!r} has failed."
        return next((each.ending for each in self.processes.values() if each.has_ended()), "")

    def end(self) -> None:
        for process in self.processes.values():
            process.ending = process.ending or "That workspace was closed."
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
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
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
            self._variables.frontend.notice(f"{old.ending()} Starting workspace {name!r} again.")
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
        with self._variables.lock:
            return any(self._variables.table.users_of(workspace.processes.values()))

    def _detached(self) -> list[str]:
        known = session.client().ask(m.ListActors())
        return [
            each.name
            for each in known
            if each.kind == "workspace" and each.detached and each.state != ActorState.DEAD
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

    def take_over(self, name: str, process: KeptProcess) -> Workspace:
        """A new workspace, in a worker that has values already."""
        if (old := self.by_name.get(name)) and not old.ending():
            raise ValueError(
                f"There is a workspace called {name!r} already. Run `%cluster close {name}` first."
            )
        workspace = self.by_name[name] = Workspace(name, Layout(process.request), False)
        workspace.processes, workspace.has_run = {None: process}, True
        with self._variables.atomically():
            workspace.start({None: process.request_for(process.request)}, None)
            process.set_name(name)
        assert process.actor
        process.actor.result()
        return workspace

    def _fetch_from(self, workspace: Workspace) -> None:
        processes = workspace.processes.values()
        self._variables.rescue(lambda location: location.process in processes)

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

    def forget_unstarted(self) -> None:
        for workspace in list(self.by_name.values()):
            if not (workspace.has_run or workspace.client.lost or self.is_busy(workspace)):
                if not workspace.started or workspace.ending():
                    self.close(workspace.name, discard=True)

    def leave(self) -> None:
        """This kernel's use of the cluster is ending."""
        for workspace in self.by_name.values():
            for process in workspace.processes.values():
                process.ending = (
                    f"This kernel has left its cluster; `%cluster attach {workspace.name}` brings it back."
                    if workspace.detached
                    else "Its cluster was stopped."
                )
        self.by_name.clear()

    def listing(self) -> Listing[WorkspaceInfo]:
        keeps: dict[str, list[str]] = {}
        for name, version in versions_in(self._variables.namespace):
            if version.process and version.process.actor and not name.startswith("_"):
                keeps.setdefault(version.process.actor.id, []).append(name)
        own = {p.actor.id for each in self.by_name.values() for p in each.processes.values() if p.actor}
        rows = [
            WorkspaceInfo(
                it.name, it.state, it.node or "", it.gpu_ids, it.simulated, it.request, it.detached,
                listed(keeps.get(it.id, ())),
            )
            for it in session.client().ask(m.ListActors())
            if it.id in own or (it.kind == "workspace" and it.detached and it.state != ActorState.DEAD)
        ]  # fmt: skip
        return Listing(rows, "workspaces")
