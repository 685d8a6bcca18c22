"""What the `VariableTable` is told, and what it asks to have done."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbcluster.cells.messages import Retained
from nbcluster.jupyter.variables.copies import Copy
from nbcluster.jupyter.variables.locations import Location, WorkspaceProcess
from nbcluster.jupyter.variables.versions import Cell, Version


@dataclass(frozen=True)
class CellStarted:
    cell: Cell


@dataclass(frozen=True)
class CellForeseen:
    """Other cells may end before this one does, so what it reads and changes has been worked out."""

    cell: Cell
    inputs: Collection[str]
    changes: Collection[str]


@dataclass(frozen=True)
class CellDetached:
    """The notebook goes on without it."""

    cell: Cell
    assigns: Collection[str]


@dataclass(frozen=True)
class CellRouted:
    """It is to run in this kept worker, or with None in any worker."""

    cell: Cell
    process: WorkspaceProcess | None


@dataclass(frozen=True)
class CellPlanned:
    cell: Cell


@dataclass(frozen=True)
class CellEnded:
    cell: Cell
    updates: Mapping[str, Any] = field(default_factory=dict)
    """For each name its new value, its stand-in, or `UNBOUND`."""
    successors: Mapping[Version, Any] = field(default_factory=dict)
    """What became of the values in the cluster that it may have changed in place."""
    failed: bool = False


@dataclass(frozen=True)
class WorkspaceRan:
    """It comes just before the cell's `CellEnded`."""

    process: WorkspaceProcess
    untouched: Collection[str]
    """The names that it has kept, with the objects that they had."""
    bindings: Mapping[str, Any]
    """The names that it got or gave, with the notebook's values."""
    copies: list[Copy] = field(default_factory=list)
    replaced: Collection[str] = ()
    drifted: Collection[str] = ()
    stored_keys: Collection[str] = ()
    """The values from a store that it has loaded."""


@dataclass(frozen=True)
class Fetched:
    location: Location
    values: Mapping[str, Any]
    copy: Copy | None = None
    replaced: Collection[str] = ()
    """The keys of the workspace's copies that `copy` takes in."""


@dataclass(frozen=True)
class Lost:
    location: Location


@dataclass(frozen=True)
class CopyStored:
    copy: Copy


@dataclass(frozen=True)
class CopiesOutdated:
    """Of those in stores."""

    copies: Collection[Copy]


@dataclass(frozen=True)
class OriginalsUnusable:
    """What these were fetched from has been lost."""

    copies: Collection[Copy]


@dataclass(frozen=True)
class KernelIdle:
    """A cell of any kind has ended, and may have rebound names."""

    fetching: Collection[WorkspaceProcess] = ()


Event = (
    CellStarted
    | CellForeseen
    | CellDetached
    | CellRouted
    | CellPlanned
    | CellEnded
    | WorkspaceRan
    | Fetched
    | Lost
    | CopyStored
    | CopiesOutdated
    | OriginalsUnusable
    | KernelIdle
)


@dataclass(frozen=True)
class Bind:
    name: str
    value: Any
    """Or `UNBOUND`."""
    expected: Any
    """The binding that it replaces. A local cell that is running may have been quicker."""


@dataclass(frozen=True)
class Replace:
    """Put their successors in place of these stand-ins in the output history and in `Gathered`s."""

    versions: Collection[Version]


@dataclass(frozen=True)
class Foresee:
    """A queued cell's view has new values, which may lead to other names."""

    cell: Cell


@dataclass(frozen=True)
class Release:
    process: WorkspaceProcess
    retained: Retained
    collect: bool
    """A collection is slow, but nothing else frees a model that is part of a cycle."""


Instruction = Bind | Replace | Foresee | Release
