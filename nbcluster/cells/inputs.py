"""A worker's replicas of cells' inputs, which it keeps so that an unchanged input is not loaded again."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from nbcluster.cells import pickled_variables
from nbcluster.cells.messages import PATCHES, Input, is_variable
from nbcluster.cells.objects import patches
from nbcluster.cells.objects.replica import Lenders, Replica
from nbcluster.cells.pickled_variables import LoadedVariables
from nbcluster.cells.pickler import Borrowed, Namespace
from nbcluster.errors import ClusterError, SerializationError
from nbcluster.protocol.amounts import listed
from nbcluster.values import classes
from nbcluster.values.pickling import Pickled


@dataclass(eq=False)
class LoadedInput:
    values: dict[str, Any]
    """By their names in the pickle."""
    replica: Replica
    size: int = 0
    """Of its pickle."""

    @property
    def memory(self) -> int:
        """An estimate. The pickle has the strings' text, and the graph what Python adds to each object."""
        graph = self.replica.graph
        return max(self.size, graph.weight) + 300 * graph.count


def quoted(names: Collection[str]) -> str:
    return listed(f"`{name}`" for name in names if is_variable(name))


class InputCache:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self.by_key: dict[str, LoadedInput] = {}
        """The least recently used comes first."""
        self.unchanged: Collection[str] = ()
        """The keys of those that no code can have changed since they were last checked."""

    def get(self, given: Input, payloads: Sequence[Pickled], borrowed: Borrowed = ()) -> LoadedInput:
        """`borrowed` has the notebook's objects that a value from a store holds."""
        if given.payload is None:
            return self.by_key[given.key]
        known = self.by_key.pop(given.key, None)
        if not (known and given.reusable and (given.key in self.unchanged or known.replica.is_unchanged())):
            known = None  # It is freed before its successor is loaded.
            pickled = payloads[given.payload]
            known = self._update(given, pickled) if given.updates else self._load(given, pickled, borrowed)
        self.by_key[given.key] = known
        return known

    def _load(self, given: Input, pickled: Pickled, borrowed: Borrowed) -> LoadedInput:
        loaded = self._unpickle(given, pickled, borrowed)
        theirs = list(borrowed.values()) if isinstance(borrowed, dict) else ()
        replica = pickled_variables.replica_of(
            loaded.values, loaded.listing, self._namespace, borrowed=theirs
        )
        return LoadedInput(loaded.values, replica, pickled.size)

    def _update(self, given: Input, pickled: Pickled) -> LoadedInput:
        """Write the notebook's edits into the objects that are here, which other values may hold."""
        old = self.lenders(given.updates).objects
        values, new, _ = self._unpickle(given, pickled, old)
        edits = values.pop(PATCHES)
        for patch in edits:
            patches.apply(patch)
        extended = self.by_key[key].replica if (key := given.objects.extends) else None
        patched = [patch.target for patch in edits]
        replica = pickled_variables.selected_replica(
            values, given.objects, old + new.objects, self._namespace, extended, patched
        )
        return LoadedInput(values, replica)

    def _unpickle(self, given: Input, pickled: Pickled, borrowed: Borrowed) -> LoadedVariables:
        try:
            with classes.refreshing(given.has_classes):
                return pickled_variables.load(pickled, self._namespace, borrowed)
        except (ClusterError, ModuleNotFoundError):
            raise
        except Exception as error:
            raise SerializationError(
                f"{quoted(given.names) or 'An input'} was pickled, but cannot be loaded in the worker: "
                f"{type(error).__name__}: {error}"
            ) from None

    def lenders(self, keys: Collection[str]) -> Lenders:
        return Lenders({key: self.by_key[key].replica.objects for key in keys})

    def retain(self, keys: Collection[str]) -> None:
        for key in self.by_key.keys() - keys:
            del self.by_key[key]

    def trim(self, budget: int) -> None:
        """Keep those that were used last, as far as they fit."""
        for key, each in reversed(list(self.by_key.items())):
            if each.memory > budget:
                del self.by_key[key]
            else:
                budget -= each.memory
