"""A value that is not in the notebook, and the states that it passes through.

A name is LOCAL while it is bound to an ordinary object. Otherwise it is bound to a `RemoteVariable`, which
holds a `Version`, and the name has that version's state.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

from nbcluster.cells.analysis.reads import Reads
from nbcluster.cells.stand_ins import Gathered, RemoteVariable, entries_of
from nbcluster.errors import ClusterError
from nbcluster.jupyter.variables.locations import Location, WorkspaceProcess
from nbcluster.protocol.states import checked_transition

UNBOUND: Any = object()
"""In place of a value, for a name that has none."""
_STAND_IN_TYPES = frozenset(map(id, (RemoteVariable, Gathered)))


class State(enum.Enum):
    LOCAL = "in the notebook"
    PENDING = "being computed by a background cell"
    STORED = "in a node's store"
    IN_WORKSPACE = "in a workspace or a kept worker"
    SUPERSEDED = "replaced by a newer version, which is not in the notebook either"
    LOST = "lost"


TRANSITIONS: dict[State, set[State]] = {
    State.PENDING: {State.LOCAL, State.SUPERSEDED},
    State.STORED: {State.LOCAL, State.SUPERSEDED, State.LOST},
    State.IN_WORKSPACE: {State.STORED, State.LOCAL, State.SUPERSEDED, State.LOST},
    State.LOST: {State.LOCAL, State.SUPERSEDED},  # A cell that had loaded it before the loss has ended.
    State.LOCAL: set(),
    State.SUPERSEDED: set(),
}


class Binding(NamedTuple):
    value: Any
    time: int
    """Of the cell that made it, on the table's clock."""


@dataclass(eq=False)
class Cell:
    """A remote cell that has started and not ended. Only the table changes it."""

    label: str
    reads: Reads = field(default_factory=Reads)
    processes: frozenset[WorkspaceProcess] = frozenset()
    """Those of its workspace, or its kept worker."""
    has_results: bool = True
    time: int = 0
    """Its place in the order in which the user ran the cells."""
    view: dict[str, Binding] = field(default_factory=dict)
    """The names that it reads or writes, as they would be if all earlier cells had run before it."""
    inputs: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    """The names whose values it seems to change in place."""
    pending: dict[str, Version] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """The names in its view that an earlier cell failed to assign, each with that cell's label."""
    is_planned: bool = False
    """Whether it has taken its inputs."""
    in_background: bool = False
    """Whether the notebook has gone on without it."""
    has_ended: bool = False
    failed_to_assign: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Version:
    name: str
    about: str
    state: State
    location: Location | None = None
    """While it is STORED or IN_WORKSPACE."""
    producer: Cell | None = None
    """While it is PENDING."""
    successor: Any = UNBOUND
    """Once it is LOCAL or SUPERSEDED, what took its stand-in's place."""
    error: ClusterError | None = None
    """While it is LOST."""

    @classmethod
    def at(cls, location: Location, name: str, about: str) -> Version:
        return cls(name, about, State.IN_WORKSPACE if location.process else State.STORED, location)

    @property
    def where(self) -> str:
        if self.producer:
            return f"being computed by {self.producer.label} in the background"
        return self.location.where if self.location else self.state.value

    @property
    def subject(self) -> Any:
        return self.location and self.location.subject

    @property
    def attributes(self) -> list[str]:
        return self.location.attributes.get(self.name, []) if self.location else []

    @property
    def has_successor(self) -> bool:
        return self.state in (State.LOCAL, State.SUPERSEDED)

    @property
    def process(self) -> WorkspaceProcess | None:
        return self.location.process if self.location else None

    def problem(self) -> ClusterError | None:
        if self.error:
            return type(self.error)(*self.error.args)  # A new one, as raising gives it a traceback.
        if self.location:
            return self.location.loss(self.name) or self.location.obstacle(self.name)
        return None

    def move(self, state: State, successor: Any = UNBOUND, error: ClusterError | None = None) -> None:
        checked_transition(TRANSITIONS, self.state, state)
        self.state, self.successor, self.error = state, successor, error
        self.location = self.producer = None

    def fall_back(self, backup: Location) -> None:
        self.move(State.STORED)
        self.location = backup


def version_of(value: Any) -> Version | None:
    version = value._version if type(value) is RemoteVariable else None
    return version if type(version) is Version else None


def latest(value: Any) -> Any:
    """What has taken the place of a stand-in, if anything has."""
    while (version := version_of(value)) and version.has_successor:
        value = version.successor
    return value


def entries(value: Any) -> list[Any]:
    """What a name stands for: one value, or one for each copy of a cell."""
    return list(entries_of(value).values()) if type(value) is Gathered else [value]


def versions_in(holder: Mapping[Any, Any]) -> Iterator[tuple[Any, Version]]:
    holder = dict(holder)
    for key in compress(holder, map(_STAND_IN_TYPES.__contains__, map(id, map(type, holder.values())))):
        yield from ((key, version) for version in map(version_of, entries(holder[key])) if version)
