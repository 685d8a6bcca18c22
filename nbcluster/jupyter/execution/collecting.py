"""Following what a cell reads to all that must go with it: functions' globals, classes, absent values."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from nbcluster.cells.analysis.mentions import PANDAS_EXPRESSIONS, at_names
from nbcluster.cells.messages import class_name
from nbcluster.cells.objects import opaque, referents
from nbcluster.cells.objects.kinds import MUTABLE, Kind, kind_of
from nbcluster.errors import ClusterError
from nbcluster.jupyter.execution.packing import Bundle, Packer
from nbcluster.jupyter.variables import lookups
from nbcluster.jupyter.variables.locations import Location, WorkspaceProcess
from nbcluster.jupyter.variables.namespace import NotReady, Variables, not_assigned
from nbcluster.jupyter.variables.versions import UNBOUND, Cell, Version, latest, version_of, versions_in

_THE_SHELLS = ("get_ipython", "exit", "quit", "open", "__builtins__", "__builtin__")
_REPLACED_WHOLE = (Kind.TABLE, Kind.OPAQUE)
_MOST_LOOKED_AT = 20_000


class Collector:
    def __init__(
        self,
        variables: Variables,
        cell: Cell,
        view: dict[str, Any],
        process: WorkspaceProcess | None,
        for_gpu: bool,
    ) -> None:
        """`view` is the namespace as one copy of the cell sees it."""
        self._variables, self._cell, self._view, self._process = variables, cell, view, process
        table = variables.table
        own = table.copies_in(process)
        originals = [each for each in table.all_copies() if each.origin and not (process and each in own)]
        stored = originals if process else [*originals, *(each for each in own if each.payload)]
        self._locations = table.locations(variables.namespace.copy())
        self._held = table.held_copies(process, self._locations) if process else []
        self.packer = Packer(variables.namespace, view, stored, own if process else [], self._held, for_gpu)
        self._for_gpu = for_gpu
        self.absent: dict[Location, dict[str, Version]] = {}
        """The names whose values are in the cluster."""
        self.held_elsewhere: list[Version] = []
        """Those of them whose holders in another workspace would not see a change."""
        self.unusable: dict[str, ClusterError] = {}
        self.mentions = cell.reads.mentions()
        self.required: set[str] = set()
        """The names that the cell's code leads to for certain."""
        self.withheld: set[str] = set()
        """The large variables whose names it could compute."""
        self._seen: set[str] = set()
        self._extras: set[str] = set()
        """Names that are sent if they can be, although the cell may do without them."""

    def collect(self) -> None:
        """Raises `NotReady` if an earlier cell has yet to produce something."""
        self._follow(self._cell.reads.names, required=True)
        self.required = set(self._seen)
        self._follow_extras()
        self._follow_computed_names()
        self._add_held_copies()
        self._extras.update(self._sharers())
        self._follow_extras()
        self.withheld -= self._seen.union(
            *(each.values for each in self.packer.bundles), *self.absent.values()
        )
        self.unusable |= {name: _too_large(name) for name in self.withheld}

    def _add_held_copies(self) -> None:
        """A value in the workspace holds objects, whether or not the notebook's names still do."""
        if self._process:
            for copy in self._variables.table.held_copies(self._process, self.absent):
                for bundle in self.packer.add_copy(copy, self._seen):
                    self._extras.update(self._needed_by(bundle))

    def _follow_extras(self) -> None:
        while True:
            self._extras |= lookups.callbacks_globals(self._cell.reads, self._seen, self._view)
            self.mentions.names |= self._seen
            self._extras |= lookups.reach(self.mentions, self._view).named
            if not (names := self._extras - self._seen):
                return
            self._follow(names, required=False)

    def _follow_computed_names(self) -> None:
        others = lookups.reach(self.mentions, self._view).others - self._seen
        self._extras.update(filter(self._costs_little, others))
        self._follow_extras()
        self.withheld = others - self._seen

    def _costs_little(self, name: str) -> bool:
        value = latest(self._view[name])
        if version := version_of(value):
            is_here = version.process is not None and version.process is self._process
            return is_here or bool(version.producer or version.problem())
        return lookups.is_small(value, self._variables.namespace)

    def _follow(self, names: Iterable[str], required: bool) -> None:
        while todo := sorted(set(names) - self._seen):
            self._seen.update(todo)
            values = {name: self._view[name] for name in todo if self._is_sent_from_here(name, required)}
            bundles = self.packer.add(values, self._seen)
            for name in sorted(values.keys() & self.packer.problems.keys()):
                if required and name not in self._cell.reads.assigned:
                    raise self.packer.problems[name]
                self.unusable[name] = self.packer.problems[name]
            names = [name for bundle in bundles for name in self._needed_by(bundle)]

    def _is_sent_from_here(self, name: str, required: bool) -> bool:
        value = self._view.get(name, UNBOUND)
        if earlier := self._variables.table.awaited(name, value, self._cell):
            raise NotReady(earlier, name)
        if required and name in self._cell.missing:
            raise not_assigned(name, self._cell.missing[name])
        self._fetch_if_held(latest(value))
        if (value := latest(value)) is UNBOUND:
            return False
        self._view[name] = value
        if version := version_of(value):
            self._take_absent(name, version)
            return False
        return not (name in _THE_SHELLS and value is self._variables.frontend.shell.user_ns_hidden.get(name))

    def _fetch_if_held(self, value: Any) -> None:
        """A change reaches the value's holders in another workspace only through the notebook."""
        version = version_of(value)
        location = version and version.location
        if not (version and location and location.process) or location.process is self._process:
            return
        others = (
            each for each in self._locations if each.process is location.process and each is not location
        )
        if not version.problem() and any(version.name in each.needs for each in others):
            if not location.gpu:
                with contextlib.suppress(
                    ClusterError
                ):  # It is past `fetch_limit`, or only nodes can load it.
                    self._variables.fetch(version)
            if version.location:
                self.held_elsewhere.append(version)

    def _needed_by(self, bundle: Bundle) -> list[str]:
        self.mentions.add(bundle.mentions)
        names = list(bundle.mentions.names)
        if self.mentions.words & PANDAS_EXPRESSIONS:
            texts = (value for value in bundle.values.values() if type(value) is str)
            names += (name for text in texts for name in at_names(text))
        # A class is sent by itself, so that the worker has it as it is now, and changes to it come back.
        roots = set(map(id, bundle.values.values()))
        for cls in (cls for cls in bundle.classes if id(cls) not in roots):
            name = cls.__name__ if self._view.get(cls.__name__) is cls else class_name(cls)
            self._view[name] = cls
            names.append(name)
        if bundle.same_as and bundle.same_as.origin and not bundle.updates:
            self._take_needs(bundle.same_as.origin)
        return names

    def _take_absent(self, name: str, version: Version) -> None:
        is_here = self._process is not None and version.process is self._process
        if version.location and version.process and not is_here:
            self._variables.is_lost(version.location)
        location = version.location
        problem = None if is_here else version.problem()
        if problem or not location:
            problem = problem or ClusterError(f"`{name}` is {version.where}.")
            if name in self._cell.reads.needed:
                raise problem
            self.unusable[name] = problem
            return
        if location not in self.absent:
            versions = ((key, version_of(value)) for key, value in self._view.items())
            self.absent[location] = {
                key: each for key, each in versions if each and each.location is location and each.name == key
            }
            self._take_needs(location)
        self.absent[location][name] = version

    def _take_needs(self, location: Location) -> None:
        self.mentions.add(location.mentions)
        self._extras |= location.needs
        if location.process and location.process is self._process:
            self._extras |= location.process.needs
            self._extras.update(self._held_under_other_names() if location.unpicklable else ())
        if location.borrowed:
            self._view[location.borrowed_name] = location.borrowed
            self._extras.add(location.borrowed_name)

    def _held_under_other_names(self) -> Iterator[str]:
        """A backup is renewed by the cells that read its value, and any holder may change one of these."""
        needed = {name for each in self._locations if each.unpicklable for name in each.needs}
        for name, version in versions_in(self._view):
            if version.process is self._process and version.location and version.location.backup:
                if name not in needed:
                    yield name

    def _sharers(self) -> list[str]:
        """Names that the cell does not read, but that must change with those it does.

        They are the parts of opaque objects, which get all new parts when they change, and the holders of
        objects that cannot be written into. On a GPU they are also the holders of tensors that may move
        there, such as a model's optimizer. In a workspace they are the holders of objects that live on
        there, whatever becomes of the names that the cell reads.
        """
        graphs = [each.graph for each in self.packer.bundles if each.graph.count]
        tensors = {id(obj): obj for each in graphs if self._for_gpu for obj in each.by_content[Kind.TENSOR]}
        copies = (copy for each in self.packer.bundles for copy in each.updates)
        lasting = [each.replica.graph.objects for each in copies if each.stay or each in self._held]
        roots = (value for each in self.packer.bundles for value in each.values.values())
        replaced = {id(it): it for it in roots if kind_of(it) is Kind.OPAQUE and not opaque.is_patchable(it)}
        watched = [*lasting, *filter(None, (tensors, replaced))]
        found = []
        for name, value in self._view.items() if graphs or watched else ():
            if name in self._seen or name.startswith(("_", "<")) or name == "Out":
                continue
            is_inside = kind_of(value) in _REPLACED_WHOLE and any(
                id(value) in each.inside and id(value) not in each.objects for each in graphs
            )
            is_replaced = kind_of(value) is Kind.OPAQUE and not opaque.is_patchable(value)
            if (
                is_inside
                or (is_replaced and any(id(value) in each.objects for each in graphs))
                or (watched and _holds_any(value, watched))
            ):
                found.append(name)
        return found


def _too_large(name: str) -> ClusterError:
    return ClusterError(
        f"`{name}` is large and the cell does not name it, so it was not sent. Add --in {name}."
    )


def _holds_any(value: Any, watched: list[dict[int, Any]]) -> bool:
    held = referents.reachable([value], _MOST_LOOKED_AT)
    return any(kind_of(held[key]) in MUTABLE for each in watched for key in held.keys() & each.keys())
