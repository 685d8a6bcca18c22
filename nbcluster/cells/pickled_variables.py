"""Variables as one pickle, followed by the list of their objects, and loading them again."""

import gc
import io
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from nbcluster._imports import is_installed
from nbcluster.cells import foreign, pickler, views
from nbcluster.cells.analysis.mentions import Mentions
from nbcluster.cells.messages import is_variable
from nbcluster.cells.objects import referents
from nbcluster.cells.objects.graph import Earlier, Listing, ObjectGraph
from nbcluster.cells.objects.kinds import Kind, is_notebook_class, kind_of
from nbcluster.cells.objects.replica import Lenders, Replica, Selection
from nbcluster.cells.objects.sharing import Footprint
from nbcluster.cells.pickler import Borrowed, CellPickler, ModuleAttribute, Namespace
from nbcluster.process_state import local_modules
from nbcluster.values import arrays, culprit
from nbcluster.values.introspection import class_name, module_name
from nbcluster.values.pickling import Pickled, all_atoms

_MANY_OBJECTS = 20_000
_BOUND_TO_PROCESS = {
    "DistributedDataParallel": "it belongs to a process group",
    "GradientState": "it is Accelerate's state of this process",
    "TemporaryDirectory": "its folder is removed when the cell ends",
}
"""Results that can be pickled, but are of no use anywhere else."""


@dataclass(eq=False)
class PickledVariables:
    values: dict[str, Any]
    pickled: Pickled | None = None
    """None if pickling failed, or was only a trial."""
    error: Exception | None = None
    size: int = 0
    whole: bool = True
    """False if the trial stopped at its limit, so that the size is larger still."""
    gpu: bool = False
    graph: ObjectGraph | None = None
    """Given whenever `pickled` is."""
    listing: Listing = field(default_factory=lambda: Listing([]))
    borrowed: set[int] = field(default_factory=set)
    """The numbers of the lenders' objects that it holds."""
    classes: list[type] = field(default_factory=list)
    """The notebook's classes in it."""
    mentions: Mentions = field(default_factory=Mentions)

    @cached_property
    def footprint(self) -> Footprint:
        roots = set(map(id, self.values.values()))
        if self.graph:
            return Footprint(self.graph.objects, self.graph.inside, roots, self.size, self.graph.data)
        objects = referents.reachable(self.values.values())
        return Footprint(objects, {}, roots, sys.maxsize, objects.values())

    def why_unpicklable(self, namespace: Namespace) -> str:
        path, kind = culprit.find(self.values, lambda value: _Trial(namespace).add(value))
        return f"`{path}` is a {kind} ({type(self.error).__name__}: {self.error})"


class _TooLarge(Exception):
    pass


class _LimitedFile(io.BytesIO):
    limit = sys.maxsize

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise _TooLarge
        return super().write(data)


class _Trial(CellPickler):
    """Only weighs what would be slow to pickle: GPU memory, and arrays past the limit."""

    limit = sys.maxsize
    skipped = 0

    def reducer_override(self, obj: Any) -> Any:
        if reason := _BOUND_TO_PROCESS.get(class_name(type(obj))):
            raise TypeError(reason)
        if foreign.is_trainer(type(obj)):
            raise TypeError("it can train only in the process that made it")
        return super().reducer_override(obj)

    def reduce_contents(self, obj: Any) -> Any:
        on_gpu = arrays.is_on_gpu(obj)
        if on_gpu or kind_of(obj) in (Kind.ARRAY, Kind.TENSOR):
            size = arrays.size_of(obj)
            if on_gpu or size > self.limit:
                self.gpu |= on_gpu
                self.skipped += size or 1
                return tuple, ()
        return super().reduce_contents(obj)


class _Borrowing(CellPickler):
    """Apart from `CellPickler`, as `persistent_id` costs a call for every number in a list."""

    numbers: dict[int, int]
    borrowed: set[int]
    lenders: Lenders

    def view_of(self, obj: Any) -> views.View | None:
        return self.lenders.view_of(obj) or super().view_of(obj)

    def persistent_id(self, obj: Any) -> int | None:
        if id(obj) not in self.numbers:
            return None
        self.borrowed.add(self.numbers[id(obj)])
        return self.numbers[id(obj)]


class _BorrowingTrial(_Trial, _Borrowing):
    pass


@contextmanager
def collector_paused() -> Iterator[None]:
    """Each few hundred new containers would start a collection, which takes half the time of a load."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()  # With the next line, this moves them to the oldest generation unvisited.
                gc.unfreeze()
            gc.enable()


def as_sent(values: Mapping[str, Any], namespace: Namespace) -> dict[str, Any]:
    """What `from module import name` gave stays that module's, unless it is a local module's large value."""
    return {name: _as_sent(name, value, namespace) for name, value in sorted(values.items())}


def _as_sent(name: str, value: Any, namespace: Namespace) -> Any:
    if is_variable(name) and (place := local_modules.owner_of(value)):
        return ModuleAttribute(*place)
    maker = module_name(type(value))
    if (
        maker in ("builtins", "__main__")
        or kind_of(value) in (Kind.ARRAY, Kind.CLASS)
        or not is_variable(name)
    ):
        return value
    for owner, module in sys.modules.copy().items():
        attributes = vars(module) if type(module) is types.ModuleType else {}
        theirs = name
        if owner == maker:  # Under any name, as after `rc = plt.rcParams`.
            theirs = next((key for key, each in attributes.items() if each is value and key[0] != "_"), name)
        if attributes.get(theirs) is value and attributes is not namespace and is_installed(owner):
            return ModuleAttribute(owner, theirs)
    return value


def dump(
    values: Mapping[str, Any],
    namespace: Namespace,
    lenders: Lenders | None = None,
    trial_limit: int | None = None,
    graph: ObjectGraph | None = None,
) -> PickledVariables:
    """The objects of the `lenders` go by number. A failure to pickle is in the result, and is not raised.

    With `trial_limit` it does no more work than it takes to find that the pickle is larger than that, or
    holds GPU memory. The objects that it lists are those of `graph`, or else all that it does not borrow.
    """
    result = _dump(values, namespace, lenders, trial_limit, graph, _views_in(graph, lenders) if graph else {})
    if not graph and result.graph and (found := _views_in(result.graph, lenders)):
        return _dump(values, namespace, lenders, trial_limit, result.graph, found)
    return result


def _views_in(graph: ObjectGraph, lenders: Lenders | None) -> dict[int, views.View]:
    return views.among([each for each in graph.data if not (lenders and lenders.view_of(each))])


def _dump(
    values: Mapping[str, Any],
    namespace: Namespace,
    lenders: Lenders | None,
    trial_limit: int | None,
    graph: ObjectGraph | None,
    shared: dict[int, views.View],
) -> PickledVariables:
    result = PickledVariables(dict(sorted(values.items())))
    sent = as_sent(values, namespace)
    numbers = lenders.numbers if lenders and not all_atoms(sent.values()) else {}
    writer = _writer(namespace, numbers, trial_limit)
    writer.numbers, writer.borrowed, writer.lenders, writer.views = numbers, result.borrowed, lenders, shared
    try:
        with collector_paused():
            writer.add(sent)
            if lenders:
                borrowed = map(lenders.objects.__getitem__, result.borrowed)
                writer.classes += filter(is_notebook_class, borrowed)
            if not getattr(writer, "skipped", 0):
                result.graph = graph or ObjectGraph(list(sent.values()), namespace, numbers)
                result.listing = result.graph.listing()
                writer.add((*result.listing, list(writer.classes)))
    except _TooLarge:
        result.whole, result.graph = False, None
    except Exception as error:
        result.error, result.graph = error.with_traceback(None), None
    pickled = writer.result()
    result.pickled = pickled if result.graph else None
    result.size = max(pickled.size + getattr(writer, "skipped", 0), 0 if result.whole else writer.limit + 1)
    result.gpu, result.classes, result.mentions = writer.gpu, writer.classes, writer.mentions
    return result


def _writer(namespace: Namespace, numbers: dict[int, int], trial_limit: int | None) -> Any:
    if trial_limit is None:
        return (_Borrowing if numbers else CellPickler)(namespace)
    file = _LimitedFile()
    writer = (_BorrowingTrial if numbers else _Trial)(namespace, file)
    writer.limit = file.limit = trial_limit
    return writer


class LoadedVariables(NamedTuple):
    values: dict[str, Any]
    listing: Listing
    classes: list[type]


def load(pickled: Pickled, namespace: Namespace, borrowed: Borrowed = ()) -> LoadedVariables:
    with collector_paused():
        values, (objects, is_complete, classes) = pickler.load(pickled, namespace, borrowed, 2)
    foreign.note_loaded(objects)
    return LoadedVariables(values, Listing(objects, is_complete), classes)


def graph_of(values: Mapping[str, Any], namespace: Namespace, earlier: Earlier | None = None) -> ObjectGraph:
    with collector_paused():
        return ObjectGraph(list(as_sent(values, namespace).values()), namespace, start=earlier)


def replica_of(
    values: Mapping[str, Any],
    listing: Listing,
    namespace: Namespace,
    borrowed: Collection[Any] = (),
) -> Replica:
    """Of values as they are now, whose objects the other side has listed. The `borrowed` are left out."""
    with collector_paused():
        roots = [] if listing.is_complete else list(as_sent(values, namespace).values())
        stop_at = dict(zip(map(id, borrowed), borrowed, strict=True))
        return Replica(ObjectGraph(roots, namespace, stop_at, listing), namespace, listing.objects)


def selected_replica(
    values: Mapping[str, Any],
    selection: Selection,
    objects: Sequence[Any],
    namespace: Namespace,
    extended: Replica | None,
    patched: Collection[Any],
) -> Replica:
    """For the side that was sent a `Selection` of `objects`, and has applied patches to the `patched`."""
    listing = selection.pick(objects, extended)
    if not extended:
        return replica_of(values, listing, namespace)
    with collector_paused():
        roots = [*as_sent(values, namespace).values(), *selection.pick(objects).objects]
        graph = ObjectGraph(roots, namespace, start=Earlier(extended.graph, patched))
        return Replica(graph, namespace, listing.objects)
