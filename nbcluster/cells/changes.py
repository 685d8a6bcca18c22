"""What a cell did to one of the notebook's inputs, as patches for the notebook's own objects."""

from collections.abc import Collection, Container
from typing import Any

from nbcluster.cells import pickled_variables
from nbcluster.cells.inputs import LoadedInput
from nbcluster.cells.messages import Changes, Input, is_class_name, is_variable
from nbcluster.cells.objects.replica import Diff, Lenders
from nbcluster.cells.pickler import Namespace


class InputChanges:
    def __init__(self, given: Input, loaded: LoadedInput, rebound: Container[str], lenders: Lenders) -> None:
        """`rebound` has the names that the cell assigned or deleted."""
        self.given, self.replica = given, loaded.replica
        self.values = {name: loaded.values[theirs] for name, theirs in given.names.items()}
        """Those that the notebook goes on having."""
        self.movable = [name for name in self.values if not is_class_name(name)]
        """The names that could stay in the cluster instead."""
        self._rebound, self._lenders = rebound, lenders
        self.diff = self.replica.diff(lenders)
        self.has_changed = bool(self.diff)
        lenders.unreliable |= self.diff.moved

    @property
    def still_bound(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in self._rebound}

    @property
    def is_whole(self) -> bool:
        """Whether each of its names still has its object, and comes back."""
        return len(self.still_bound) == len(self.given.names)

    def has_only_grown(self) -> bool:
        return self.is_whole and self.replica.has_only_grown(self.diff)

    def move(self, names: Collection[str], namespace: Namespace) -> dict[str, Any]:
        """These are not written back, but become results, like new values. Returns those that are bound.

        One that the remaining values hold is written back after all.
        """
        remaining = {name: value for name, value in self.values.items() if name not in names}
        held = pickled_variables.graph_of(remaining, namespace).objects
        moved = [name for name in names if id(self.values[name]) not in held]
        results = {name: self.values.pop(name) for name in moved}
        self._lenders.withdraw(self.replica.graph.objects.keys() - held.keys())
        self.diff.keep_within(held)
        return {name: results[name] for name in filter(is_variable, results) if name not in self._rebound}

    def give_up(self) -> None:
        self._lenders.unreliable.update(self.diff.patched)
        self.diff = Diff()

    def as_message(self) -> Changes:
        replaced = {
            name: value for name, value in self.still_bound.items() if id(value) in self.diff.replaced
        }
        return Changes(self.replica.patches(self.diff), replaced)
