"""A process's entries, with what each of them last held."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nbcluster._imports import when_imported
from nbcluster.process_state import encoding
from nbcluster.process_state.encoding import Changes, State, Values
from nbcluster.process_state.entry import REMOVED, Entry

_UNKNOWN = object()
Problems = dict[tuple[str, str], str]
"""By entry and key, why a value was not set."""


@dataclass
class _Loaded:
    entry: Entry
    stamp: Any = _UNKNOWN
    values: Values = field(default_factory=dict)

    def read(self, thoroughly: bool) -> bool:
        """True if the values have changed."""
        entry, old = self.entry, self.values
        try:
            stamp = entry.stamp() if entry.stamp else _UNKNOWN
            if stamp is not _UNKNOWN and stamp == self.stamp and not (thoroughly and entry.is_users_data):
                return False
            values = {key: encoding.encode(value) for key, value in entry.get().items()}
        except Exception as error:  # Such as a version of the library that the entry does not know.
            stamp, values = _UNKNOWN, {"": encoding.stuck(f"{type(error).__name__}: {error}")}
        self.stamp, self.values = stamp, old if values == old else values
        return self.values is not old


class Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.on_load: Callable[[str], None] = self._set_pending
        """Called with an entry's name once its module has been imported."""
        self._loaded: dict[str, _Loaded] = {}
        self._pending: State = {}
        """Values that came for entries whose modules have not been imported."""
        self._state: State | None = None
        self._stamps: list[Callable[[], Any]] = []
        self._has_users_data = False
        self._stamped: list[Any] = []
        """What they gave when the state was last read."""

    def add(self, *entries: Entry) -> None:
        """One that has the name of an earlier one replaces it."""
        for entry in entries:
            when_imported(entry.module, partial(self._load, entry))

    def _load(self, entry: Entry, module: object) -> None:
        with self.lock:
            self._loaded = {**self._loaded, entry.name: _Loaded(entry)}
            entries = (each.entry for each in self._loaded.values())
            self._stamps = list(dict.fromkeys(it.shared_stamp or it.stamp or object for it in entries))
            self._has_users_data |= entry.is_users_data
            self._state = None
            self.on_load(entry.name)

    def _set_pending(self, name: str) -> None:
        self.change({name: {**self._pending.get(name, {})}})

    def forget_pending(self) -> None:
        self._pending, self._state = {}, None

    def is_loaded(self, name: str) -> bool:
        return name in self._loaded

    def read(self, thoroughly: bool = False) -> State:
        """It gives the same object until something changes. Without `thoroughly`, it trusts all stamps."""
        with self.lock:
            try:  # This runs twice for each task.
                stamped = [] if thoroughly and self._has_users_data else [stamp() for stamp in self._stamps]
            except Exception:
                stamped = []
            if self._state and stamped and stamped == self._stamped:
                return self._state
            for each in self._loaded.values():
                if each.read(thoroughly):
                    self._state = None
            if stamped or self._state is None:
                self._stamped = stamped
            if self._state is None:
                self._state = self._pending | {name: each.values for name, each in self._loaded.items()}
            return self._state

    def read_entry(self, name: str) -> Values:
        with self.lock:
            self._loaded[name].read(thoroughly=False)
            self._state = None
            return self._loaded[name].values

    def change(self, changes: Changes) -> Problems:
        """The values for an entry whose module has not been imported are set when it is."""
        problems: Problems = {}
        with self.lock:
            self._state = None
            for name, values in changes.items():
                if name in self._loaded:
                    self._pending.pop(name, None)
                    problems |= self._set(self._loaded[name], values)
                else:
                    self._pending = encoding.changed(self._pending, {name: values})
        return problems

    def _set(self, loaded: _Loaded, values: Mapping[str, bytes | None]) -> Problems:
        entry, loaded.stamp = loaded.entry, _UNKNOWN
        reasons = ((key, encoding.why_stuck(data)) for key, data in values.items())
        problems = {(entry.name, key): why for key, why in reasons if why is not None}
        for key, data in () if problems and entry.is_users_data else values.items():
            try:
                if (entry.name, key) not in problems:
                    entry.set(key, REMOVED if data is None else encoding.decode(data))
            except Exception as error:
                problems[entry.name, key] = f"{type(error).__name__}: {error}"
        return problems


def describe(name: str, key: str) -> str:
    return f"{name} ({key})" if key else name


settings = Registry()
generators = Registry()
"""Apart, as only cells get them. Besides its own keys, each of these entries can be given a `SEED`."""
SEED = "seed"
