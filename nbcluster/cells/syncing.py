"""A workspace's side of handing variables to the notebook, after which both have a replica of them."""

import uuid
from itertools import chain
from typing import Any, NamedTuple

from nbcluster.cells import pickled_variables
from nbcluster.cells.changes import InputChanges
from nbcluster.cells.inputs import InputCache, LoadedInput
from nbcluster.cells.messages import SMALL, Export, NewReplica, changes_name, is_variable
from nbcluster.cells.objects import sharing
from nbcluster.cells.objects.graph import Earlier
from nbcluster.cells.objects.kinds import is_code, is_notebook_class
from nbcluster.cells.objects.replica import Lenders, Replica, Selection
from nbcluster.cells.pickled_variables import PickledVariables
from nbcluster.cells.pickler import Namespace
from nbcluster.cells.scope import CellScope


class _Part(NamedTuple):
    """An input, or a result that comes back."""

    values: dict[str, Any]
    inputs: list[str]
    """The keys of the inputs that it is, or shares objects with."""
    changes: InputChanges | None = None
    pickled: PickledVariables | None = None

    @property
    def is_outdated(self) -> bool:
        return bool(self.changes and (self.changes.has_changed or not self.changes.is_whole))


def after_cell(
    scope: CellScope,
    changes: list[InputChanges],
    returned: list[PickledVariables],
    lenders: Lenders,
    keeps_any: bool,
    is_first: bool,
) -> list[NewReplica]:
    """`keeps_any` tells whether the cell has values that stay here, which may hold any of the others.

    With `is_first` the notebook did not expect this process to keep anything, so it has no replicas yet.
    """
    parts = [_Part(each.still_bound, [each.given.key], changes=each) for each in changes]
    for result in returned:
        patched = [each.given.key for each in changes if changes_name(each.given.key) in result.values]
        values = {name: value for name, value in result.values.items() if is_variable(name)}
        shared = lenders.keys_of(result.borrowed, ignore=is_code)
        parts.append(_Part(values, [*patched, *shared], pickled=result))
    replicas = []
    for group in sharing.by_label(parts, lambda part: part.inputs):
        keys = list(dict.fromkeys(key for part in group for key in part.inputs))
        has_results = any(part.pickled and _is_worth_keeping(part.pickled) for part in group)
        # A result that only looks into an input, such as `rows[0]`, is not worth listing that input anew.
        is_new = is_first and any(part.changes and part.changes.replica.objects for part in group)
        if is_new or any(part.is_outdated for part in group) or (has_results and (keeps_any or not keys)):
            kept, selection = _join(group, returned, lenders, scope.namespace, may_extend=not is_first)
            replicas.append(_keep(scope.cache, kept, selection, keys))
    return replicas


def _join(
    group: list[_Part],
    returned: list[PickledVariables],
    lenders: Lenders,
    namespace: Namespace,
    may_extend: bool,
) -> tuple[LoadedInput, Selection]:
    values = {name: value for part in group for name, value in part.values.items()}
    new = list(chain.from_iterable(each.listing.objects for each in returned))
    inputs, result = [part.changes for part in group if part.changes], group[0].pickled
    extended = None
    if result and result.graph and not result.borrowed:  # Its own pickle has listed it all.
        start = len(lenders.objects) + sum(
            len(each.listing.objects) for each in returned[: returned.index(result)]
        )
        graph, selection = (
            result.graph,
            Selection(range(start, start + result.graph.count), result.listing.is_complete),
        )
    elif may_extend and len(inputs) == 1 and inputs[0].has_only_grown():
        extended = inputs[0].replica
        graph = pickled_variables.graph_of(
            values, namespace, Earlier(extended.graph, inputs[0].diff.patched.values())
        )
        selection = lenders.select_more(graph, new, inputs[0].given.key)
    else:
        graph = pickled_variables.graph_of(values, namespace)
        selection = lenders.select(graph, new)
    objects = selection.pick(lenders.objects + new, extended).objects
    return LoadedInput(values, Replica(graph, namespace, objects)), selection


def _is_worth_keeping(result: PickledVariables) -> bool:
    """A small constant is sent anew for each cell, so a module's name always gives its latest edit."""
    return bool(result.listing.objects or result.borrowed or result.size > SMALL)


def export(cache: InputCache, namespace: Namespace, pickled: PickledVariables, lenders: Lenders) -> Export:
    """`pickled` has values that lived only here. They join the replicas whose objects they hold."""
    assert pickled.pickled
    keys = lenders.keys_of(pickled.borrowed, ignore=is_code)
    values = {name: value for key in keys for name, value in cache.by_key[key].values.items()}
    values |= pickled.values
    graph = pickled_variables.graph_of(values, namespace)
    selection = lenders.select(graph, pickled.listing.objects)
    objects = selection.pick(lenders.objects + pickled.listing.objects).objects
    replica = _keep(cache, LoadedInput(values, Replica(graph, namespace, objects)), selection, keys)
    holds = lenders.keys_of(pickled.borrowed, ignore=is_notebook_class)
    return Export(pickled.pickled, pickled.mentions, holds, replica)


def _keep(cache: InputCache, kept: LoadedInput, selection: Selection, replaces: list[str]) -> NewReplica:
    key = uuid.uuid4().hex
    if kept.values:
        cache.by_key[key] = kept
    return NewReplica(key, list(kept.values), selection, replaces)
