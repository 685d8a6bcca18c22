"""Variables that are in the notebook, and of which the cluster has a copy."""

from collections.abc import Callable, Collection, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nbcluster.cells.analysis.mentions import Mentions
from nbcluster.cells.messages import is_variable
from nbcluster.cells.objects import sharing
from nbcluster.cells.objects.replica import Replica
from nbcluster.client.refs import Ref
from nbcluster.jupyter.variables.locations import Location
from nbcluster.values.pickling import Pickled

_WORTH_FREEING = 1_000_000
IsBound = Callable[[str, Any], bool]


@dataclass(eq=False)
class Copy:
    """Variables that share objects, as they were when the two sides were last equal."""

    key: str
    values: dict[str, Any]
    replica: Replica
    mentions: Mentions
    classes: list[type]
    payload: Ref[Pickled] | None = None
    """The pickle in a store. A workspace's copy has none."""
    gpu: bool = False
    """The cluster's copy is on a GPU."""
    is_on_notebooks_gpu: bool = False
    origin: Location | None = None
    """For values that were fetched from a GPU, where the originals are."""
    stay: set[str] = field(default_factory=set)
    """Large values that were fetched from a workspace. If they change there, they stay there again."""
    former_names: set[str] = field(default_factory=set)
    """Those of the copies that it replaces. A value in the workspace may hold its objects by any of them."""
    has_drifted: bool = False
    """The two sides may differ in ways that the replica does not show."""

    @cached_property
    def footprint(self) -> sharing.Footprint:
        return sharing.footprint(self.replica.graph, self.values.values())

    def has(self, name: str, value: Any) -> bool:
        return name in self.values and self.values[name] is value

    def take_over(self, older: "list[Copy]") -> None:
        """From the workspace's copies that this one replaces."""
        self.stay.update(name for each in older for name in each.stay if name in self.values)
        self.former_names.update(name for each in older for name in (*each.values, *each.former_names))
        self.gpu |= bool(self.stay) and any(each.gpu for each in older)

    def is_held(self, needed: Set[str]) -> bool:
        """Whether a workspace's values that need these names may hold any of its objects."""
        return bool(self.replica.objects) and not needed.isdisjoint([*self.values, *self.former_names])

    def is_current(self) -> bool:
        return not self.has_drifted and self.replica.is_unchanged()

    def is_worth_keeping(self, is_bound: IsBound) -> bool:
        """One that is partly bound keeps the other values alive, so it needs a reason to be kept."""
        names = list(filter(is_variable, self.values))
        if not names:
            return any(map(is_bound, self.values, self.values.values()))
        bound = [name for name in names if is_bound(name, self.values[name])]
        is_only_link = self.origin or not self.stay.isdisjoint(bound)
        return len(bound) == len(names) or bool(bound and is_only_link)


@dataclass
class WorkspaceContents:
    """What one process of a workspace holds."""

    copies: list[Copy] = field(default_factory=list)
    bindings: dict[str, Any] = field(default_factory=dict)
    """Its names that are LOCAL in the notebook, with the notebook's values."""
    residents: set[str] = field(default_factory=set)
    """Its names that are IN_WORKSPACE."""
    large_keys: set[str] = field(default_factory=set)
    """Those of its replicas, needed or not, that should be freed without waiting for the next cell."""

    def add(self, copies: list[Copy], replaced: Collection[str]) -> None:
        self.copies = [each for each in (*self.copies, *copies) if each.key not in replaced]
        self.large_keys.update(each.key for each in copies if each.replica.graph.weight > _WORTH_FREEING)
