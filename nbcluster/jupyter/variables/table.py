"""The one owner of the answer to "where is this variable's current value?".

It does no I/O and changes nothing outside itself: events go in, with the namespace to read, and instructions
come out.

Background cells end in any order, but the notebook must look as if all cells had run in the order in which
the user ran them. So each remote cell, and each rebinding by local code, gets a time on the table's clock,
and a cell's result replaces only a binding that is older than the cell.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from nbcluster.cells.messages import Retained, is_class_name
from nbcluster.cells.stand_ins import RemoteVariable
from nbcluster.errors import ObjectLostError
from nbcluster.jupyter.variables import events as e
from nbcluster.jupyter.variables.copies import Copy, WorkspaceContents
from nbcluster.jupyter.variables.locations import Location, WorkspaceProcess
from nbcluster.jupyter.variables.versions import (
    UNBOUND,
    Binding,
    Cell,
    State,
    Version,
    entries,
    latest,
    version_of,
    versions_in,
)
from nbcluster.values.introspection import class_name

Names = Mapping[str, Any]


class VariableTable:
    def __init__(self, fetch: Callable[[Version], Any]) -> None:
        """`fetch` is only handed on to stand-ins."""
        self._fetch = fetch
        self.cells: list[Cell] = []
        """Those that have not ended, oldest first."""
        self.stored_copies: list[Copy] = []
        self._workspaces: dict[WorkspaceProcess, WorkspaceContents] = {}
        self._versions: weakref.WeakSet[Version] = weakref.WeakSet()
        self._clock = 0
        self._times: dict[str, int] = {}
        self._ids: dict[str, int] = {}
        """While a background cell runs, the bindings as last seen. Ids keep no old value alive."""
        self._binds: list[e.Instruction] = []

    # Questions.

    @property
    def is_empty(self) -> bool:
        """Whether every variable is in the notebook, and only there."""
        return not (self.cells or self._versions or self.stored_copies or self._workspaces)

    def stand_in(self, version: Version) -> RemoteVariable:
        return RemoteVariable(version, self._fetch)

    def view(self, cell: Cell, namespace: Names) -> dict[str, Any]:
        """The namespace as the cell sees it."""
        view = dict(namespace)
        for name in {name for later in self.cells for name in later.pending} | cell.view.keys():
            view[name] = self._binding_for(cell, name, namespace).value
            if view[name] is UNBOUND:
                del view[name]
        return view

    def _binding_for(self, cell: Cell, name: str, namespace: Names) -> Binding:
        if name in cell.view:
            return cell.view[name]
        binding = Binding(namespace.get(name, UNBOUND), self._times.get(name, 0))
        while (producer := _producer(binding.value)) and producer.time >= cell.time and name in producer.view:
            binding = producer.view[name]
        return binding

    def awaited(self, name: str, value: Any, reader: Cell | None = None) -> Cell | None:
        """The cell to wait for before reading a name that is bound to this value."""
        for cell in reversed(self.cells):
            if reader is None or cell.time < reader.time:
                if _producer(value) is cell or (name in cell.changes and cell.view[name].value is value):
                    return cell
        return None

    def users_of(self, processes: Collection[WorkspaceProcess]) -> Iterator[Cell]:
        """The cells that run there, or have yet to take an input from there."""
        for cell in self.cells:
            inputs = (each for name in cell.inputs if not cell.is_planned for each in _candidates(cell, name))
            sources = (version.process for _, version in versions_in(dict(enumerate(inputs))))
            if any(process in processes for process in (*cell.processes, *sources)):
                yield cell

    def versions_at(self, location: Location) -> list[Version]:
        return [version for version in self._versions if version.location is location]

    def copies_in(self, process: WorkspaceProcess | None) -> list[Copy]:
        """With None, those in stores."""
        if process is None:
            return self.stored_copies
        return self._workspaces[process].copies if process in self._workspaces else []

    def locations(self, namespace: Names) -> set[Location]:
        """Of all values that the notebook can reach and does not have."""
        return {each.location for each in self._held(namespace) if each.location}

    def held_copies(self, process: WorkspaceProcess, locations: Collection[Location]) -> list[Copy]:
        """The workspace's copies whose objects its values at these locations may hold."""
        needed = {name for each in locations if each.process is process for name in each.needs}
        return [each for each in self.copies_in(process) if each.is_held(needed)]

    def all_copies(self) -> list[Copy]:
        return [each for process in (None, *self._workspaces) for each in self.copies_in(process)]

    def retained(self, process: WorkspaceProcess | None, view: Names, namespace: Names) -> Retained:
        """What a workspace's process, or else any worker, may keep for a cell with this view."""
        return self._retained(process, lambda name, value: view.get(name, UNBOUND) is value, namespace)

    def _retained(
        self, process: WorkspaceProcess | None, is_bound: Callable[[str, Any], bool], namespace: Names
    ) -> Retained:
        held = self._held(namespace)
        keys = [each.key for each in self.copies_in(process)]
        keys += {each.location.key for each in held if each.location and each.state is State.STORED}
        if process not in self._workspaces:
            return Retained([], keys)
        names = {name for name, value in self._workspaces[process].bindings.items() if is_bound(name, value)}
        return Retained(sorted(names | {each.name for each in held if each.process is process}), keys)

    def _held(self, namespace: Names) -> set[Version]:
        """Those that a name, the output history or a running cell holds."""
        if not self._versions:
            return set()
        views = ({name: each.value for name, each in cell.view.items()} for cell in self.cells)
        holders = (namespace, namespace.get("_oh", {}), *views)
        return {version for holder in holders for _, version in versions_in(holder)}

    # Events.

    def handle(self, event: e.Event, namespace: Names) -> list[e.Instruction]:
        namespace = dict(namespace)
        if self._has_detached_cells():
            self._notice_rebinding(namespace)
        instructions = self._dispatch(event, namespace)
        self._ids = _ids_of(namespace) if self._has_detached_cells() else {}
        if not self.cells:
            self._times = {}
        binds, self._binds = self._binds, []
        return [*binds, *instructions]

    def _has_detached_cells(self) -> bool:
        """Only then can local code run while a remote cell does."""
        return any(cell.in_background for cell in self.cells)

    def _bind(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        old = namespace.get(name, UNBOUND)
        if value is old:
            return
        self._binds.append(e.Bind(name, value, old))
        if value is UNBOUND:
            del namespace[name]
        else:
            namespace[name] = value

    def _notice_rebinding(self, namespace: Names) -> None:
        self._clock += 1
        for name, _ in self._ids.items() ^ _ids_of(namespace).items():
            self._times[name] = self._clock

    def _dispatch(self, event: e.Event, namespace: dict[str, Any]) -> list[e.Instruction]:
        """`namespace` is a copy, which `_bind` keeps up to date."""
        match event:
            case e.CellStarted(cell):
                cell.time = self._clock = self._clock + 1
                self.cells.append(cell)
            case e.CellForeseen(cell, inputs, changes):
                self._capture(cell, {*inputs, *changes}, namespace)
                cell.inputs, cell.changes = set(inputs), set(changes)
            case e.CellDetached(cell, assigns):
                self._detach(cell, assigns, namespace)
            case e.CellRouted(cell, process):
                cell.processes = frozenset([process] if process else ())
            case e.CellPlanned(cell):
                cell.is_planned = True
            case e.CellEnded():
                return self._end(event, namespace)
            case e.WorkspaceRan():
                self._note_workspace(event)
            case e.Fetched():
                return self._note_fetch(event, namespace)
            case e.Lost(location):
                self._note_losses(self.versions_at(location))
            case e.CopyStored(copy):
                self.stored_copies = [*self.stored_copies, copy]
            case e.CopiesOutdated(copies):
                self.stored_copies = [each for each in self.stored_copies if each not in copies]
            case e.OriginalsUnusable(copies):
                for copy in copies:
                    copy.origin = copy.origin and copy.origin.backup
            case e.KernelIdle(fetching):
                return self._tidy(fetching, namespace)
        return []

    def _capture(self, cell: Cell, names: Collection[str], namespace: Names) -> None:
        cell.view |= {name: self._binding_for(cell, name, namespace) for name in names}

    def _detach(self, cell: Cell, assigns: Collection[str], namespace: dict[str, Any]) -> None:
        self._capture(cell, assigns, namespace)
        cell.in_background = True
        for name in assigns:
            cell.pending[name] = Version(name, "a result", State.PENDING, producer=cell)
            self._bind(namespace, name, self.stand_in(cell.pending[name]))
            self._times[name] = cell.time

    def _end(self, event: e.CellEnded, namespace: dict[str, Any]) -> list[e.Instruction]:
        cell = event.cell
        self.cells.remove(cell)
        self._register(event.updates)
        if event.failed:
            cell.failed_to_assign = cell.pending.keys() - event.updates.keys()
        touched: set[Cell] = set()
        for name in cell.pending.keys() | event.updates.keys():
            touched.update(self._hand_over(cell, name, event.updates, namespace))
        self._keep_for_earlier(cell, event.successors)
        settled = {
            version: event.updates[name] if name in event.updates else cell.view[name].value
            for name, version in cell.pending.items()
        }
        cell.has_ended, cell.view, cell.pending = True, {}, {}
        replace = self._replace({**settled, **event.successors}, namespace)
        return [replace, *(e.Foresee(each) for each in self.cells if each in touched and not each.is_planned)]

    def _register(self, updates: Names) -> None:
        for _, version in versions_in(updates):
            self._versions.add(version)
            if version.process:
                self._contents(version.process).residents.add(version.name)

    def _hand_over(self, cell: Cell, name: str, updates: Names, namespace: dict[str, Any]) -> Iterator[Cell]:
        """To the notebook and to later cells, which are yielded. A name that it did not assign falls back."""
        new = Binding(updates[name], cell.time) if name in updates else cell.view[name]

        def gives_way(old: Binding) -> bool:
            return old.time <= cell.time if name in updates else _producer(old.value) is cell

        if gives_way(Binding(namespace.get(name, UNBOUND), self._times.get(name, 0))):
            self._bind(namespace, name, new.value)
            self._times[name] = new.time
        for later in self.cells:
            if later.time > cell.time and name in later.view and gives_way(later.view[name]):
                later.view[name] = new
                if name in cell.failed_to_assign:
                    later.missing[name] = cell.label
                yield later

    def _keep_for_earlier(self, cell: Cell, superseded: Collection[Version]) -> None:
        """An earlier cell must not see this one's changes, and a store still has the old value."""
        for earlier in (each for each in self.cells if each.time < cell.time and superseded):
            for name, (value, time) in earlier.view.items():
                old = version_of(value)
                if old and old in superseded and old.location and old.state is State.STORED:
                    same = Version.at(old.location, old.name, old.about)
                    self._versions.add(same)
                    earlier.view[name] = Binding(self.stand_in(same), time)

    def _replace(self, successors: Mapping[Version, Any], namespace: dict[str, Any]) -> e.Replace:
        """This is not a rebinding, so no name's time changes."""
        for version, successor in successors.items():
            if version.state not in (State.LOCAL, State.SUPERSEDED):  # Else a fetch or a cell was quicker.
                version.move(State.SUPERSEDED if version_of(successor) else State.LOCAL, successor)
        if successors:
            for name, _ in versions_in(namespace):
                self._bind(namespace, name, _follow(namespace[name]))
            for cell in self.cells:
                cell.view = {name: Binding(_follow(value), time) for name, (value, time) in cell.view.items()}
        return e.Replace(list(successors))

    def _contents(self, process: WorkspaceProcess) -> WorkspaceContents:
        return self._workspaces.setdefault(process, WorkspaceContents())

    def _note_workspace(self, event: e.WorkspaceRan) -> None:
        contents, untouched = self._contents(event.process), set(event.untouched)
        self._forget_residents(event.process, untouched)
        kept = {name: value for name, value in contents.bindings.items() if name in untouched}
        contents.bindings = {**kept, **event.bindings}
        contents.add(event.copies, event.replaced)
        contents.large_keys.update(event.stored_keys)
        for copy in contents.copies:
            copy.has_drifted |= copy.key in event.drifted

    def _forget_residents(self, process: WorkspaceProcess, kept: set[str]) -> None:
        self._contents(process).residents &= kept
        for version in [each for each in self._versions if each.process is process and each.name not in kept]:
            text = f"`{version.name}` is no longer in {process.title}: it was rebound or deleted."
            version.move(State.LOST, error=ObjectLostError(text))

    def _note_fetch(self, event: e.Fetched, namespace: dict[str, Any]) -> list[e.Instruction]:
        versions = [each for each in self.versions_at(event.location) if each.name in event.values]
        if event.copy and (process := event.location.process):
            contents = self._contents(process)
            contents.add([event.copy], event.replaced)
            contents.bindings.update(event.values)
            contents.residents.difference_update(event.values)
        elif event.copy and versions:
            self.stored_copies = [*self.stored_copies, event.copy]
        return [self._replace({each: event.values[each.name] for each in versions}, namespace)]

    def _note_losses(self, versions: list[Version]) -> None:
        for version in versions:
            if version.process and version.process.ending and version.location and version.location.backup:
                version.fall_back(version.location.backup)
            if version.location and (error := version.location.loss(version.name)):
                version.move(State.LOST, error=error)

    def _tidy(self, fetching: Collection[WorkspaceProcess], namespace: Names) -> list[e.Instruction]:
        """Let go of what belongs to names that have been rebound."""
        self._note_losses(list(self._versions))
        for process in [each for each in self._workspaces if each.ending]:
            for copy in self._workspaces.pop(process).copies:
                if copy.origin and copy.origin.process:
                    copy.origin = copy.origin.backup
                if copy.origin:
                    self.stored_copies = [*self.stored_copies, copy]
        locations = self.locations(namespace)
        is_bound = partial(self._is_bound, namespace, {each.borrowed_name for each in locations})
        self.stored_copies = [each for each in self.stored_copies if each.is_worth_keeping(is_bound)]
        releases: list[e.Instruction] = []
        for process, contents in self._workspaces.items():
            if process in fetching or any(self.users_of([process])):
                continue
            held = self.held_copies(process, locations)
            contents.copies = [
                each for each in contents.copies if each in held or each.is_worth_keeping(is_bound)
            ]
            retained = self._retained(process, is_bound, namespace)
            names, keys = set(retained.names), set(retained.keys)
            frees_much = bool(contents.residents - names or contents.large_keys - keys)
            if frees_much or contents.bindings.keys() - names:
                lost_a_name = bool(contents.residents - names or contents.bindings.keys() - names)
                releases.append(e.Release(process, retained, collect=frees_much and lost_a_name))
                self._forget_residents(process, names)
                contents.bindings = {name: each for name, each in contents.bindings.items() if name in names}
                contents.large_keys &= keys
        return releases

    def _is_bound(self, namespace: Names, borrowed_names: set[str], name: str, value: Any) -> bool:
        if is_class_name(name):
            name = class_name(value)
        bound = [namespace.get(name, UNBOUND)]
        bound += (cell.view[name].value for cell in self.cells if name in cell.view)
        return name in borrowed_names or any(it is value for each in bound for it in (each, *entries(each)))


def _ids_of(namespace: Names) -> dict[str, int]:
    return dict(zip(namespace, map(id, namespace.values()), strict=True))


def _producer(value: Any) -> Cell | None:
    version = version_of(value)
    return version.producer if version else None


def _candidates(cell: Cell, name: str) -> Iterator[Any]:
    """What it may get under this name: a pending result falls back to the old value if it is not assigned."""
    source: Cell | None = cell
    while source and name in source.view:
        yield source.view[name].value
        source = _producer(source.view[name].value)


def _follow(value: Any) -> Any:
    """A stand-in for a result that never came is left where it is, and raises when it is used."""
    successor = latest(value)
    return value if successor is UNBOUND else successor
