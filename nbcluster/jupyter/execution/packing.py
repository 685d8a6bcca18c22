"""Sorting a cell's inputs into bundles that share objects, and pickling no more of them than has changed."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from nbcluster.cells import pickled_variables, views
from nbcluster.cells.analysis.mentions import Mentions
from nbcluster.cells.messages import PATCHES, is_variable
from nbcluster.cells.objects import sharing
from nbcluster.cells.objects.graph import Earlier, ObjectGraph
from nbcluster.cells.objects.kinds import Kind, is_notebook_class
from nbcluster.cells.objects.patches import Patch
from nbcluster.cells.objects.replica import Diff, Lenders, Selection
from nbcluster.cells.pickled_variables import PickledVariables
from nbcluster.cells.pickler import Namespace
from nbcluster.cells.stand_ins import RemoteVariable
from nbcluster.errors import ClusterError, SerializationError
from nbcluster.jupyter.variables.copies import Copy


@dataclass(eq=False)
class Bundle:
    values: dict[str, Any]
    graph: ObjectGraph
    same_as: Copy | None = None
    """The cluster's copy, if that is up to date, so that nothing is pickled."""
    updates: list[Copy] = field(default_factory=list)
    """The workspace's copies that have some of these objects already."""
    growth: tuple[Lenders, Diff] | None = None
    """Given if it updates one copy, all of whose objects it still has."""
    dumped: PickledVariables | None = None
    objects: list[Any] = field(default_factory=list)
    """Those that both sides know by number."""
    selection: Selection = field(default_factory=Selection)
    """Where those are in the copies that it updates, and in its pickle."""
    mentions: Mentions = field(default_factory=Mentions)
    classes: list[type] = field(default_factory=list)

    @cached_property
    def footprint(self) -> sharing.Footprint:
        return sharing.footprint(self.graph, self.values.values())

    @property
    def has_classes(self) -> bool:
        return any(map(is_notebook_class, self.values.values()))

    @property
    def holds_stand_ins(self) -> bool:
        """Their values are in the pickle, but changes to those cannot be seen."""
        return any(
            type(obj) is RemoteVariable
            for obj in chain(self.graph.values.values(), self.graph.inside.values())
        )

    def labels(self) -> Iterator[Hashable]:
        yield from self.updates
        if self.has_classes:  # A class's pickle has its bases, so all of them must load as one.
            yield type


class _Unpicklable(Exception):
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


class Packer:
    def __init__(
        self,
        namespace: Namespace,
        view: Mapping[str, Any],
        stored: list[Copy],
        in_workspace: list[Copy],
        held: list[Copy],
        for_gpu: bool,
    ) -> None:
        """Copies in a workspace can be patched. The `stored` ones serve only as they are.

        The objects of the `held` ones may live on in the workspace when no name has them any more.
        """
        self._namespace, self._view, self._for_gpu = namespace, view, for_gpu
        self._stored, self._in_workspace, self._held = stored, in_workspace, held
        self.bundles: list[Bundle] = []
        self.problems: dict[str, ClusterError] = {}
        """The names that cannot be sent."""
        self.outdated: list[Copy] = []

    def add_copy(self, copy: Copy, wanted: Collection[str]) -> list[Bundle]:
        """Bring one of the workspace's copies up to date, even if it has lost all its names."""
        if any(copy in each.updates for each in self.bundles):
            return []
        return self.add(self._bound(copy), wanted, copy)

    def add(self, values: dict[str, Any], wanted: Collection[str], copy: Copy | None = None) -> list[Bundle]:
        """Returns the bundles that are new. `wanted` has all the names that the cell is known to need."""
        while True:
            old, values = (
                self.bundles,
                {key: each for key, each in values.items() if key not in self.problems},
            )
            try:
                self.bundles = self._regroup(values, wanted, copy)
                return [each for each in self.bundles if each not in old]
            except _Unpicklable as failure:
                if not self._blame(failure.values):
                    raise failure.__cause__ or failure from None

    def _regroup(self, values: dict[str, Any], wanted: Collection[str], copy: Copy | None) -> list[Bundle]:
        bundles = [*self.bundles, self._start_from(copy)] if copy else list(self.bundles)
        covered = {name for each in bundles for name in each.values}
        for name, value in values.items():
            if name not in covered:
                bundles.append(self._start(name, value, wanted))
                covered.update(bundles[-1].values)
        groups = sharing.groups(bundles, lambda each: each.footprint, labels=Bundle.labels)
        bundles = [group[0] if len(group) == 1 else self._join(group) for group in groups]
        for each in bundles:
            if not (each.same_as or each.dumped):
                self._dump(each)
        return bundles

    def _start(self, name: str, value: Any, wanted: Collection[str]) -> Bundle:
        for copy in self._in_workspace:
            if copy.has(name, value):
                return self._start_from(copy)
        for copy in self._stored:
            if copy.has(name, value) and copy not in self.outdated and self._suits(copy, wanted):
                if copy.is_current():
                    return _as_it_is(copy, self._bound(copy), [])
                self.outdated.append(copy)
        return self._walk({name: value}, [])

    def _start_from(self, copy: Copy) -> Bundle:
        bound = self._bound(copy)
        if copy.has_drifted or len(bound) < len(copy.values):
            return self._walk(bound, [copy])
        lenders = Lenders({copy.key: copy.replica.objects})
        diff = copy.replica.diff(lenders)
        if not diff:
            return _as_it_is(copy, bound, [copy])
        if not copy.replica.has_only_grown(diff):
            return self._walk(bound, [copy])
        bundle = self._walk(bound, [copy], Earlier(copy.replica.graph, diff.patched.values()))
        if bundle.updates == [copy]:
            bundle.growth = lenders, diff
        return bundle

    def _suits(self, copy: Copy, wanted: Collection[str]) -> bool:
        """One with more than the cell needs could cost far more than a new pickle.

        A cell on a GPU needs every holder of its tensors, so there the extra names would be sent anyway.
        """
        extra = (name for name in copy.values if is_variable(name) and name not in copy.mentions.names)
        is_whole = len(self._bound(copy)) == len(copy.values)
        needs_holders = self._for_gpu and bool(copy.replica.graph.by_content[Kind.TENSOR])
        return bool(copy.origin) or (is_whole and (needs_holders or all(name in wanted for name in extra)))

    def _bound(self, copy: Copy) -> dict[str, Any]:
        return {
            name: value
            for name, value in copy.values.items()
            if not is_variable(name) or self._view.get(name, copy) is value
            if name not in self.problems
        }

    def _join(self, group: list[Bundle]) -> Bundle:
        values = {name: value for each in group for name, value in each.values.items()}
        for each in group:
            if each.same_as and not each.updates and len(each.values) == len(values):
                return each
        return self._walk(values, list(dict.fromkeys(copy for each in group for copy in each.updates)))

    def _walk(self, values: dict[str, Any], updates: list[Copy], earlier: Earlier | None = None) -> Bundle:
        """It takes in every copy in the workspace with which these values share an object."""
        while True:
            try:
                bundle = Bundle(
                    values, pickled_variables.graph_of(values, self._namespace, earlier), updates=updates
                )
            except Exception as error:  # A `__getstate__` has refused, or the value is nested too deeply.
                raise _Unpicklable(values) from error
            others = (copy for copy in self._in_workspace if copy not in updates)
            shared = [copy for copy in others if bundle.footprint.shares_with(copy.footprint)]
            if not shared:
                return bundle
            values = {name: value for copy in shared for name, value in self._bound(copy).items()} | values
            updates = updates + shared

    def _dump(self, bundle: Bundle) -> None:
        if bundle.updates:
            dumped = self._dump_update(bundle, self._held)
            if dumped.error and self._held:  # The fault may be in an object that the notebook has let go of.
                dumped = self._dump_update(bundle, [])
        else:
            dumped = pickled_variables.dump(bundle.values, self._namespace, graph=bundle.graph)
            bundle.objects = dumped.listing.objects
        if dumped.error:
            raise _Unpicklable(bundle.values) from dumped.error
        bundle.dumped = dumped
        bundle.mentions = Mentions.union([dumped.mentions, *(copy.mentions for copy in bundle.updates)])
        bundle.classes = [*dumped.classes, *(cls for copy in bundle.updates for cls in copy.classes)]

    def _dump_update(self, bundle: Bundle, held: list[Copy]) -> PickledVariables:
        copies = bundle.updates
        known = [obj for copy in copies for obj in copy.replica.graph.data]
        ids = set(map(id, known))
        # The workspace's copy of a slice cannot become part of its base, so both are sent anew.
        slices = views.outgrown(known, [obj for obj in bundle.graph.data if id(obj) not in ids])
        if slices:
            bundle.growth = None
        if bundle.growth:
            lenders, diffs = bundle.growth[0], [bundle.growth[1]]
        else:
            lenders = Lenders({copy.key: copy.replica.objects for copy in copies})
            diffs = [copy.replica.diff(lenders, copy.has_drifted, slices) for copy in copies]
        patches: dict[int, Patch] = {}
        for copy, diff in zip(copies, diffs, strict=True):
            lenders.withdraw(diff.replaced)
            lenders.unreliable |= diff.moved
            if copy not in held:
                diff.keep_within(bundle.graph.objects | views.anchors_for(bundle.graph.data, diff.patched))
            try:
                patches |= {id(patch.target): patch for patch in copy.replica.patches(diff)}
            except Exception as error:
                raise _Unpicklable(bundle.values) from error
        dumped = pickled_variables.dump(
            {**bundle.values, PATCHES: [*patches.values()]}, self._namespace, lenders
        )
        new, extended = dumped.listing.objects, copies[0].replica if bundle.growth else None
        if extended:
            bundle.selection = lenders.select_more(bundle.graph, new, copies[0].key)
        else:
            bundle.selection = lenders.select(bundle.graph, new)
        bundle.objects = bundle.selection.pick(lenders.objects + new, extended).objects
        bundle.growth = None
        return dumped

    def _blame(self, values: dict[str, Any]) -> bool:
        """Find which of the names cannot be pickled. False if each of them can."""
        found = {}
        for name, value in values.items():
            alone = pickled_variables.dump({name: value}, self._namespace)
            if isinstance(alone.error, ClusterError):
                found[name] = alone.error
            elif alone.error:
                found[name] = SerializationError(
                    f"`{name}` cannot be sent to the cluster, as it cannot be pickled: "
                    f"{alone.why_unpicklable(self._namespace)}. Make that object in the remote cell; "
                    "with --workspace NAME it lasts between cells."
                )
        is_news = not found.keys() <= self.problems.keys()
        self.problems |= found
        return is_news


def _as_it_is(copy: Copy, values: dict[str, Any], updates: list[Copy]) -> Bundle:
    replica = copy.replica
    return Bundle(
        values,
        replica.graph,
        copy,
        updates,
        objects=replica.objects,
        mentions=copy.mentions,
        classes=copy.classes,
    )
