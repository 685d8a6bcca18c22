"""Workspaces, as the notebook sees them: named processes that keep variables and state between cells."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from nbcluster.api import actors, detached, pooling, session
from nbcluster.api.groups import PlacementGroup
from nbcluster.api.tables import Listing
from nbcluster.cells.analysis.reads import Reads
from nbcluster.cells.messages import Outcome
from nbcluster.errors import ClusterError
from nbcluster.jupyter.execution import layouts
from nbcluster.jupyter.execution.layouts import CellOptions, Key, Layout
from nbcluster.jupyter.execution.state import OwnState
from nbcluster.jupyter.variables.kept import KeptProcess
from nbcluster.jupyter.variables.locations import WorkspaceProcess
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import versions_in
from nbcluster.launch import left_running
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed, show_duration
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
        self.files: tuple[str, ...] | None = None
        """The latest choice of files, which holds for its cells until another is made."""
        self.started = False
        self.has_run = False
        """Whether a cell has ever run under this name. One that could not even start is forgotten."""
        self.was_killed = False
        """A cell's code runs on in it, so it only hands over its values."""
        self.workers: set[str] = set()
        self.names_read: set[str] = set()
        """By its cells and their functions, any of which may be a widget's callback."""
        self._gang: PlacementGroup | None = None

    def start(self, requests: dict[Key, Request], gang: PlacementGroup | None) -> None:
        interface = json.dumps({"request": msgspec.to_builtins(self.layout.request)})
        self._gang = gang
        for key, request in requests.items():
            request = replace(request, name=self.name, detached=self.detached, if_exists="error")
            request = replace(request, outlives_head=self.detached and not session.current().cluster_file)
            actor = actors.start(self.client, "workspace", self.name, request, interface, cell.Workspace)
            self.processes[key].actor = actor
        self.started = True
        if self.detached and not session.current().cluster_file:
            self.client.frontend.notice(
                f"Once this cell is running, workspace {self.name!r} outlives this kernel, and "
                f"`%cluster attach {self.name}` finds it. Its machine is given back after "
                f"{show_duration(detached.idle_time(self.client))} with no notebook and no running cell."
            )

    def note_run(self, reads: Reads, outcomes: Iterable[Outcome]) -> None:
        self.has_run = True
        self.names_read |= reads.names | reads.later
        for process in self.processes.values():
            process.needs |= reads.later
        for outcome in outcomes:
            self.workers.add(outcome.worker)
            self.was_killed |= outcome.was_killed

    def ending(self) -> str:
        """Why it is gone; empty while all its processes live."""
        if self.client.ended:
            return "Its cluster has been shut down or lost."
        if self.was_killed:
            return f"Workspace {self.name!r} was killed."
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
    ends: str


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
        if self._is_elsewhere(options, old):
            raise ValueError(
                f"A detached workspace called {name!r} exists already. Use `%cluster attach {name}`."
            )
        if old and old.started:
            self._variables.frontend.notice(f"{old.ending()} Starting workspace {name!r} again.")
            self._rescue_and_end(old)
        if old and layout == _NOTHING_ASKED:
            layout = old.layout
        is_detached = options.detached or bool(old and old.detached)
        if is_detached and not session.current().cluster_file:
            if not detached.idle_time(session.client()):
                raise ValueError(
                    "--detached needs a machine that outlives this kernel. Add one with `%cluster add ssh` "
                    "or `%cluster add slurm`, or use a standing cluster, with %cluster connect."
                )
        workspace = self.by_name[name] = Workspace(name, layout, is_detached)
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

    def with_worker(self, worker: str) -> Workspace | None:
        """The one whose only process is this worker."""
        known = list(self.by_name.values())
        return next((each for each in known if worker in each.workers and None in each.processes), None)

    def _is_elsewhere(self, options: CellOptions, old: Workspace | None) -> bool:
        """Whether the cell means a detached workspace other than the one that this kernel had."""
        name, client = options.workspace, session.client()
        own = {each.actor.id for each in old.processes.values() if each.actor} if old else set()
        if found := detached.in_cluster(client).get(name):
            return found.id not in own
        machine = detached.machine_of(name)
        if machine is None or not (options.detached or machine.folder == client.origin().root):
            return False
        # The record of a machine that is in the cluster may be a moment behind.
        return all((it.pool, it.name) != (machine.pool, machine.node) for it in pooling.live_nodes(client))

    def adopt(self, name: str) -> Workspace:
        """A detached workspace that another kernel started. Output that it kept is replayed here."""
        client, machine = session.client(), detached.machine_of(name)
        if machine:
            detached.bring_back(name, machine)
        elif name not in (names := detached.names(client)):
            raise ValueError(
                f"There is no workspace called {name!r}. The detached ones are: {listed(names) or 'none'}."
            )
        actor, interface = actors.find(client, "workspace", name)
        workspace = Workspace(name, Layout(msgspec.convert(json.loads(interface)["request"], Request)), True)
        workspace.processes[None].actor = actor
        workspace.started = workspace.has_run = True
        client.ask(m.FollowOutput(actor.id, client.frontend.origin(client.id).tag))
        detached.collect_files(client, actor.id, machine)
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
            if not (
                detached.machine_of(name)
                or (session.active and name in detached.in_cluster(session.client()))
            ):
                raise ValueError(
                    f"There is no workspace called {name!r}. There are: {listed(self.by_name) or 'none'}."
                )
            if not discard:
                raise ClusterError(
                    f"Workspace {name!r} holds variables that this kernel has not seen. Run "
                    f"`%cluster attach {name}` first, or `%cluster close {name} --discard`."
                )
            try:
                workspace = self.adopt(name)
            except detached.OutOfReach as error:
                return self._variables.frontend.notice(f"{error}\n{detached.forget(name)}")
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
        if workspace.detached:
            detached.wait_until_unlisted(workspace.client, name)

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
        machines = {name: machine for machine in left_running.listing() for name in machine.workspaces}
        rows = [
            WorkspaceInfo(
                it.name, it.state, it.node or "", it.gpu_ids, it.simulated, it.request, it.detached,
                listed(keeps.get(it.id, ())),
                detached.lifetime(machines.pop(it.name, None) if it.detached else None),
            )
            for it in ([] if session.why_absent() else session.client().ask(m.ListActors()))
            if it.id in own or (it.kind == "workspace" and it.detached and it.state != ActorState.DEAD)
        ]  # fmt: skip
        rows += (
            WorkspaceInfo(
                name, "left running", machine.node, [], False, "", True, "", detached.lifetime(machine)
            )
            for name, machine in machines.items()
        )
        return Listing(rows, "workspaces")
