"""Making the request for one copy of a cell, with the payloads that its worker lacks."""

import linecache
import sys
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from nbcluster.cells.analysis.mentions import ANY_NAME, Mentions
from nbcluster.cells.inputs import quoted
from nbcluster.cells.messages import SMALL, CellRequest, Input
from nbcluster.cells.objects.kinds import is_code
from nbcluster.cells.objects.merging import MergeBase
from nbcluster.cells.objects.replica import Replica
from nbcluster.client.client import Client
from nbcluster.client.refs import Ref
from nbcluster.errors import ClusterError
from nbcluster.jupyter.execution import trainers
from nbcluster.jupyter.execution.collecting import Collector
from nbcluster.jupyter.execution.packing import Bundle
from nbcluster.jupyter.variables import events as e
from nbcluster.jupyter.variables.copies import Copy
from nbcluster.jupyter.variables.locations import Location, WorkspaceProcess
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import Cell, Version
from nbcluster.protocol.request import Request
from nbcluster.values import pickling
from nbcluster.values.pickling import Pickled

MOVE_AGAIN = (
    "Move it to the GPU again. After that, `optimizer.load_state_dict(optimizer.state_dict())` moves an "
    "optimizer's state."
)


@dataclass
class SentInput:
    """The notebook's side of an input. The cell's changes are written into these objects."""

    bundle: Bundle
    copy: Copy | None
    """What the cluster has of it once the request has arrived, if that is worth keeping."""
    base: MergeBase | None = None
    """Given if other code may change it before the cell ends."""


@dataclass
class Plan:
    request: CellRequest
    process: WorkspaceProcess | None
    payloads: list[Pickled | Ref[Pickled]] = field(default_factory=list)
    inputs: dict[str, SentInput] = field(default_factory=dict)
    """By key, in the request's order."""
    versions: dict[str, Version] = field(default_factory=dict)
    """The names that it reads whose values are in the cluster."""
    locations: list[Location] = field(default_factory=list)
    held_elsewhere: list[Version] = field(default_factory=list)
    is_rank: bool = False
    is_first: bool = False
    """It was made for any worker, and that one has become its `process` by keeping the cell's variables."""
    on_gpu: dict[str, int] = field(default_factory=dict)
    """By key, the sizes of the inputs that load on a GPU."""
    near: str = ""
    """The warm worker that it should run in."""

    def without(self, keys: Collection[str]) -> "Plan":
        """As the worker saw it, which could not load the inputs with these keys."""
        request = replace(self.request)
        request.inputs = [each for each in request.inputs if each.key not in keys]
        names = (name for key in keys for name in self.inputs[key].bundle.values)
        request.unusable = request.unusable | dict.fromkeys(names, ClusterError())
        inputs = {key: each for key, each in self.inputs.items() if key not in keys}
        return replace(self, request=request, inputs=inputs)

    def expect_other_writers(self) -> None:
        for each in self.inputs.values():
            each.base = each.base or MergeBase(each.bundle.graph)


class Planner:
    def __init__(self, variables: Variables, client: Client, plan: Plan, resources: Request) -> None:
        self._variables, self._client, self._plan, self._resources = variables, client, plan, resources

    def fill(self, cell: Cell, view: dict[str, Any]) -> None:
        """After this, changes to the notebook's variables do not reach the cell. Raises `NotReady`."""
        plan, request, variables = self._plan, self._plan.request, self._variables
        collector = self._collect(cell, view)
        trainers.check(collector, self._resources.wants_gpu, plan.is_rank, variables.frontend)
        latest_first = collector.packer.bundles[::-1]
        for bundle in sorted(latest_first, key=_loading_order):
            if not _origin_of(bundle):
                self._add_bundle(bundle, is_optional=collector.required.isdisjoint(bundle.values))
        for bundle in collector.packer.bundles:
            if origin := _origin_of(bundle):
                self._add_location(origin, {name: name for name in bundle.values})
        for location, versions in collector.absent.items():
            plan.versions |= versions
            self._add_location(location, {name: version.name for name, version in versions.items()})
        request.unusable, plan.held_elsewhere = collector.unusable, collector.held_elsewhere
        if ANY_NAME in collector.mentions.names:
            self._tell_of(collector.withheld)
        request.only_deleted = [name for name in cell.reads.deleted if name in view]
        request.modules = _submodules(collector.mentions)
        for filename in collector.mentions.files:
            request.sources.setdefault(filename, "".join(linecache.getlines(filename)))
        if request.retained:
            request.retained = variables.table.retained(plan.process, view, variables.namespace.copy())

    def _tell_of(self, withheld: set[str]) -> None:
        """A cell that only lists the variables would get no error from their stand-ins."""
        if news := sorted(withheld - self._variables.told_withheld):
            self._variables.told_withheld.update(news)
            self._variables.frontend.notice(
                f"This cell computes names, so it is sent every small variable, but not {quoted(news)}. "
                f"If it needs such a one, name it with --in, as in --in {news[0]}."
            )

    def _collect(self, cell: Cell, view: dict[str, Any]) -> Collector:
        variables, table = self._variables, self._variables.table
        while True:
            collector = Collector(variables, cell, dict(view), self._plan.process, self._resources.wants_gpu)
            collector.collect()
            bundles = collector.packer.bundles
            originals = [each.same_as for each in bundles if each.same_as and _origin_of(each)]
            lost = [each for each in originals if each.origin and variables.is_lost(each.origin)]
            if not lost:
                break
            variables.handle(e.OriginalsUnusable(lost))
        own = table.copies_in(self._plan.process) if self._plan.process else []
        passed_over = [each for each in table.all_copies() if each.gpu and each not in (*own, *originals)]
        for copy in passed_over:
            if any(copy.has(*pair) for bundle in bundles for pair in bundle.values.items()):
                variables.frontend.notice(
                    f"This cell gets the notebook's CPU copy of {quoted(sorted(copy.stay or copy.values))}, "
                    f"as the one on the GPU is out of date or gone. {MOVE_AGAIN}"
                )
                collector.packer.outdated.append(copy)
        if collector.packer.outdated:
            variables.handle(e.CopiesOutdated(collector.packer.outdated))
        return collector

    def _add_bundle(self, bundle: Bundle, is_optional: bool) -> None:
        plan, copy = self._plan, bundle.same_as
        payload: Pickled | Ref[Pickled] | None = copy.payload if copy else None
        on_gpu = copy.is_on_notebooks_gpu if copy else bool(bundle.dumped and bundle.dumped.gpu)
        if not copy:
            copy, payload = self._send(bundle)
        key = copy.key if copy else uuid.uuid4().hex
        given = Input(key, {name: name for name in bundle.values}, has_classes=bundle.has_classes)
        if payload is not None:
            given.payload = len(plan.payloads)
            plan.payloads.append(payload)
        if not bundle.same_as:
            given.updates, given.objects = [each.key for each in bundle.updates], bundle.selection
        given.is_optional = is_optional and not (bundle.updates or bundle.has_classes)
        given.stay = sorted(copy.stay) if copy else []
        given.reusable = (
            bool(copy and copy.payload) and not bundle.has_classes and self._may_stay_warm(on_gpu)
        )
        plan.request.inputs.append(given)
        plan.inputs[key] = SentInput(bundle, copy)
        if on_gpu:
            plan.on_gpu[key] = bundle.graph.weight

    def _may_stay_warm(self, on_gpu: bool) -> bool:
        """Memory that is reserved, or is a GPU's, goes to other work when the cell ends."""
        return bool(self._plan.process) or not (on_gpu or self._resources.memory)

    def _send(self, bundle: Bundle) -> tuple[Copy | None, Pickled | Ref[Pickled]]:
        assert bundle.dumped and bundle.dumped.pickled
        pickled, on_gpu, bundle.dumped = bundle.dumped.pickled, bundle.dumped.gpu, None
        is_large, in_workspace = pickled.size > SMALL, self._plan.process is not None
        copy = None
        if in_workspace and (is_large or bundle.objects):
            copy = self._copy_of(bundle, uuid.uuid4().hex)
        elif is_large and not bundle.holds_stand_ins:
            copy = self._copy_of(bundle, pickled.digest().hex())
            copy.is_on_notebooks_gpu = on_gpu
        if not is_large:
            return copy, Pickled(pickled.data, list(map(_private, pickled.buffers)), pickled.refs)
        ref = self._client.put(pickling.dumps(pickled), "a cell's input")
        if copy and not in_workspace:
            copy.payload = ref
            self._variables.handle(e.CopyStored(copy))
        return copy, ref

    def _copy_of(self, bundle: Bundle, key: str) -> Copy:
        replica = Replica(bundle.graph, self._variables.namespace, bundle.objects)
        copy = Copy(key, bundle.values, replica, bundle.mentions, list(dict.fromkeys(bundle.classes)))
        copy.take_over(bundle.updates)
        copy.has_drifted = bundle.holds_stand_ins
        return copy

    def _add_location(self, location: Location, names: dict[str, str]) -> None:
        plan = self._plan
        plan.locations.append(location)
        if location.process and location.process is plan.process:
            plan.request.residents |= names
            return
        given = Input(location.key, names, len(plan.payloads), in_notebook=False)
        given.borrowed = location.borrowed_name if location.borrowed else ""
        given.reusable = not (location.process or location.borrowed) and self._may_stay_warm(location.gpu)
        plan.request.inputs.append(given)
        if location.gpu:
            plan.on_gpu[location.key] = location.size
        plan.payloads.append(location.payload(list(dict.fromkeys(names.values()))))


def _loading_order(bundle: Bundle) -> int:
    """A `__setstate__` may use the notebook's globals, so plain data and code load before instances.

    Bundles of one rank load from the last found to the first, as what code needs is found after that code.
    """
    if not (bundle.classes or bundle.mentions.files):
        return 0
    if bundle.has_classes:  # Before any other pickle that has a copy of a class.
        return 1
    return 2 if all(map(is_code, bundle.values.values())) else 3


def _origin_of(bundle: Bundle) -> Location | None:
    """Looking at a fetched copy does not change what a remote cell gets."""
    return bundle.same_as.origin if bundle.same_as and not bundle.updates else None


def _private(buffer: memoryview) -> memoryview:
    return memoryview(bytes(buffer) if buffer.readonly else bytearray(buffer))


def _submodules(mentions: Mentions) -> list[str]:
    """Those that the notebook has imported and the code seems to use, as in `xml.dom.minidom.parse`."""
    found = sorted(mentions.modules)
    for package in found:
        found += (name for word in mentions.words if (name := f"{package}.{word}") in sys.modules)
    return found[len(mentions.modules) :]
