"""What the notebook sends for a cell, and what comes back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbcluster.cells.pickler import Token
from nbcluster.errors import ClusterError
from nbcluster.values.exceptions import Raised

LARGE = 64_000_000
"""A new value of more bytes than this stays in the cluster."""


def is_variable(name: str) -> bool:
    """Parcels also carry things that no code can name, under names in angle brackets."""
    return not name.startswith("<")


@dataclass
class Input:
    """A parcel of the notebook's own objects. Changes to it are written back into them."""

    names: list[str]
    payload: int | None
    """Which of the cell's payloads; None if the workspace has these values already."""
    outline: bytes | None = None
    """Given if the payload does not list the notebook's tracked objects, so that they must be found."""
    edited: bool = False
    """The workspace has an older state of this same object."""


@dataclass
class Resident:
    """Values that live in the cluster."""

    names: dict[str, str]
    """For each name in the notebook, its name in the payload."""
    payload: int | None
    borrowed: str = ""
    """The input that lists the notebook's objects which these values hold."""
    fetched: bool = False
    """The notebook has a copy, which it may keep if the cell changes nothing."""


@dataclass
class Order:
    id: str
    code: str
    filename: str
    flags: int = 0
    """The `__future__` features in force."""
    result_name: str = ""
    """What the last expression's value is called; empty if it is not wanted."""
    inputs: list[Input] = field(default_factory=list)
    residents: list[Resident] = field(default_factory=list)
    unusable: dict[str, ClusterError] = field(default_factory=dict)
    only_deleted: list[str] = field(default_factory=list)
    always_bound: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    limit: int | None = LARGE
    """The largest value that comes back at once; None if nothing is to come back."""
    retain: list[str] | None = None
    """All that a workspace may keep. None makes it report every variable as new."""
    widgets: bool = False


class Changes(NamedTuple):
    """What became of an input."""

    patches: list[tuple[Any, Any]]
    """Each original, by its token, and the state to write into it."""
    values: dict[str, Any]
    """For rebinding the names whose objects cannot be written into."""


def changes_name(index: int) -> str:
    return f"<changes {index}>"


@dataclass
class Shipment:
    """A parcel of results."""

    about: dict[str, str]
    """By name, a few words on the value."""
    payload: Any = None
    """A `Pickled`, or a Ref to one. None if it is kept in the workspace, or is lost."""
    borrowed: list[Token] = field(default_factory=list)
    stays: bool = False
    size: int = 0
    gpu: bool = False
    needs: list[str] = field(default_factory=list)
    """The names that must go wherever it is used."""
    unpicklable: str = ""
    holders: list[str] = field(default_factory=list)
    """The names of its containers and instances, which a function that is handed them may change."""
    spent: bool = False
    """Nothing is lost with it, as with a closed file."""


@dataclass
class Outcome:
    node: str = ""
    shipments: list[Shipment] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    changed: dict[int, bytes] = field(default_factory=dict)
    """For each input that may have changed, a hash of what it became."""
    warnings: list[str] = field(default_factory=list)
    error: Raised | None = None
    shown: tuple[dict[str, Any], dict[str, Any]] | None = None
    """The last expression's value, formatted where it is."""
    afterwards: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """Displays that belong after the value or the traceback: figures."""
