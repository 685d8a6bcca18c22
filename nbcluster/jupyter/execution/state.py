"""The notebook's process state on its way to a cell, and the cell's changes on their way back."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from nbcluster.cells.messages import CellRequest, Outcome
from nbcluster.process_state import caveats, encoding, environment, local_modules
from nbcluster.process_state import generators as random_state
from nbcluster.process_state.encoding import Changes, State
from nbcluster.process_state.registry import describe, generators, settings
from nbcluster.protocol.amounts import listed

Place = tuple[str, str]
"""An entry's name and one of its keys."""


@dataclass
class OwnState:
    """What a workspace has that the notebook does not."""

    settings: dict[Place, bytes | None] = field(default_factory=dict)
    """With the notebook's value at the time. They last until that changes."""
    streams_from: State | None = None
    """While it draws from streams of its own, the notebook's generators as they were left."""


class NotebookState:
    """Some settings belong to a thread, so those from background cells wait for the kernel's next cell."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self.queued: weakref.WeakSet[CellState] = weakref.WeakSet()
        """The cells that have their state, and have not been submitted."""
        self.numbers = itertools.count()
        self._notice = notice
        self._waiting: list[tuple[State, Changes]] = []
        self._told: set[str] = set()

    def set_later(self, before: State, changes: Changes) -> None:
        self._waiting.append((before, changes))

    def catch_up(self) -> None:
        while self._waiting:
            before, changes = self._waiting.pop(0)
            for text in self.set_now(_without_outdated(changes, before, settings.read())):
                self._notice(text)

    def set_now(self, changes: Changes) -> list[str]:
        """Returns the warnings that the user has not had yet."""
        problems = settings.change(changes) if changes else {}
        texts = (f"The notebook does not get {caveats.unable(*at, why)}" for at, why in problems.items())
        news = [text for text in texts if text not in self._told]
        self._told.update(news)
        return news


class CellState:
    def __init__(self, notebook: NotebookState, own: OwnState | None) -> None:
        self._notebook, self._own = notebook, own or OwnState()
        self._settings: State = {}
        self._generators: State | None = None
        self._has_own_streams = False
        self._number = next(notebook.numbers)

    def take(self, has_own_streams: bool) -> None:
        """On the kernel's thread, when the user runs the cell."""
        self._notebook.catch_up()
        self._settings, self._generators = settings.read(thoroughly=True), generators.read()
        self._has_own_streams, own = has_own_streams, self._own
        self._notebook.queued.add(self)
        if not has_own_streams:
            own.streams_from = None
        elif own.streams_from == self._generators:
            self._generators = None
        else:
            random_state.advance(generators.is_loaded)
            own.streams_from = generators.read()

    def settings(self) -> State:
        return self._settings

    def fill(self, request: CellRequest, label: str) -> None:
        """For the copy with this label, just before it is submitted."""
        self._notebook.queued.discard(self)
        own, state = self._own, self._generators
        own.settings = {at: data for at, data in own.settings.items() if _at(self._settings, at) == data}
        request.own_settings = list(own.settings)
        request.returns_generators = not self._has_own_streams
        request.generators = random_state.derive(state, label) if state and self._has_own_streams else state

    def receive(self, outcomes: list[Outcome], in_background: bool) -> list[str]:
        """Returns warnings."""
        if not outcomes:
            return []
        agreed, disputed = _agreed([each.settings for each in outcomes])
        granted = {(environment.NAME, key) for key in environment.GRANTED}
        changes = _without(agreed, granted)
        stuck = _stuck(changes)
        self._own.settings |= {
            at: _at(self._settings, at) for at in disputed | stuck | granted & _places(agreed)
        }
        for later in [each for each in self._notebook.queued if each._number > self._number]:
            fresh = _without_outdated(_without(changes, stuck), self._settings, later._settings)
            later._settings = encoding.changed(later._settings, fresh) if fresh else later._settings
        generators.change(outcomes[0].generators)
        warnings = []
        if in_background:
            self._notebook.set_later(self._settings, changes)
        else:
            warnings = self._notebook.set_now(changes)
        if shown := [describe(*at) for at in sorted(disputed) if at[0] != environment.NAME]:
            warnings.append(
                f"The copies of this cell set {listed(shown)} differently. The notebook keeps its own."
            )
        return warnings


def _at(state: State, place: Place) -> bytes | None:
    return state.get(place[0], {}).get(place[1])


def _places(changes: Changes) -> set[Place]:
    return {(name, key) for name, values in changes.items() for key in values}


def _without(changes: Changes, places: set[Place]) -> Changes:
    left = {
        name: {key: it for key, it in each.items() if (name, key) not in places}
        for name, each in changes.items()
    }
    return {name: values for name, values in left.items() if values}


def _without_outdated(changes: Changes, before: State, now: State) -> Changes:
    """What the user has set since the cell began wins."""
    known = (at for at in _places(changes) if at[0] in before)
    return _without(changes, {at for at in known if _at(before, at) != _at(now, at)})


def _stuck(changes: Changes) -> set[Place]:
    """Those that cannot be set here. One such keeps back all the changes to its module."""
    found = {
        (name, key) for name, key in _places(changes) if encoding.why_stuck(changes[name][key]) is not None
    }
    modules = {name for name, _ in found if name.startswith(local_modules.PREFIX)}
    return found | {at for at in _places(changes) if at[0] in modules}


def _agreed(of_copies: list[Changes]) -> tuple[Changes, set[Place]]:
    """The changes that every copy made, and the places of the others."""
    first, *others = of_copies
    disputed = {
        (name, key)
        for name, key in set().union(*map(_places, of_copies))
        if any(each.get(name, {}).get(key, b"") != first.get(name, {}).get(key, b"") for each in others)
    }
    return _without(first, disputed), disputed
