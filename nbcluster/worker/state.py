"""Giving each piece of work its client's process state, whatever earlier work has left in the worker."""

import contextlib
import os
import sys
import threading
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType

from nbcluster._imports import Around, finder, is_local
from nbcluster.process_state import built_in, encoding, environment, folders, local_modules
from nbcluster.process_state import generators as random_state
from nbcluster.process_state.encoding import Changes, State
from nbcluster.process_state.registry import Problems, describe, generators, settings

Keys = Collection[tuple[str, str]]
"""Each is an entry's name and one of its keys."""


class WorkerState:
    def __init__(self) -> None:
        self.granted: Collection[str] = ()
        """The environment variables that the node has set for this work."""
        self.clients_modules: Collection[str] = ()
        self._own: State = {}
        """What this process has of itself and of its imports. It serves where the client has nothing."""
        self._wanted: State = {}
        self._entered: State = {}
        """What it had when the work began."""
        self._kept: Keys = ()
        self._generators: State = {}
        self._before_import: State | None = None
        self._unset: Problems = {}
        self._told: set[tuple[str, str]] = set()
        folders.keep_own_path()
        settings.on_load = self._on_load
        built_in.register()
        finder.watchers.append(self._watch)

    def enter(self, wanted: State, kept: Keys = (), keep_caches: bool = False) -> None:
        """The `kept` values stay as they are, and with `keep_caches` so do local modules' private globals."""
        now = settings.read()
        if now is self._entered and wanted is self._wanted and not self._kept:
            return
        if keep_caches:
            modules = (name for name in now if name.startswith(local_modules.PREFIX))
            kept = [(name, key) for name in modules for key in now[name] if key.startswith("_")]
        before, self._wanted = self._wanted, wanted
        stale = [
            name
            for name in {**now, **wanted}
            if self._kept or now.get(name) != self._entered.get(name) or wanted.get(name) != before.get(name)
        ]
        self._kept = kept
        for name in filter(settings.is_loaded, stale):
            self._set(name)
        self._entered = settings.read()
        self._report_unset()

    def _set(self, name: str) -> None:
        wanted = self._wanted.get(name, {})
        if name == environment.NAME:
            wanted = {key: wanted[key] for key in wanted.keys() - environment.GRANTED - {*self.granted}}
        differing = encoding.differences(settings.read_entry(name), self._own.get(name, {}) | wanted)
        changes = {key: data for key, data in differing.items() if (name, key) not in self._kept}
        problems = settings.change({name: changes})
        if name == folders.DIRECTORY and problems:  # This node does not have it.
            settings.change({name: {**self._own[name]}})
        else:  # The client tells of the values that could not leave it.
            self._unset |= {at: why for at, why in problems.items() if not encoding.why_stuck(changes[at[1]])}

    def _report_unset(self) -> None:
        for place in self._unset.keys() - self._told:
            text = f"{describe(*place)} is not as its caller has it: {self._unset[place]}"
            print(f"nbcluster: In process {os.getpid()}, {text}", file=sys.stderr)
        self._told.update(self._unset)
        self._unset = {}

    def _on_load(self, name: str) -> None:
        self._own[name] = settings.read_entry(name)
        self._set_anew(name)

    def _set_anew(self, name: str) -> None:
        """While work is running. It does not count as that work's change, or as an import's."""
        self._set(name)
        values = {name: settings.read_entry(name)}
        self._entered = self._entered | values
        if self._before_import is not None:
            self._before_import = self._before_import | values

    def changes(self) -> Changes:
        """What the work has done to the settings."""
        return encoding.changes_between(self._entered, settings.read(thoroughly=True))

    def unseed(self) -> None:
        if self._generators:
            self._generators = {}
            generators.forget_pending()
        random_state.unseed(generators.is_loaded)

    def set_generators(self, wanted: State) -> None:
        """Those that the client has not loaded get no seed."""
        generators.forget_pending()
        random_state.unseed(lambda name: name not in wanted and generators.is_loaded(name))
        self._generators = wanted
        now = generators.read()
        self._unset |= generators.change({name: {**it} for name, it in wanted.items() if it != now.get(name)})
        self._report_unset()

    def generators(self) -> Changes:
        return encoding.changes_between(self._generators, generators.read())

    def _watch(self, spec: ModuleSpec) -> Around | None:
        is_outermost = self._before_import is None and threading.current_thread() is threading.main_thread()
        return self._importing if is_outermost and not spec.name.startswith("nbcluster") else None

    @contextlib.contextmanager
    def _importing(self, module: ModuleType) -> Iterator[None]:
        """An import may change settings, and seed. In the client, it does so only the first time."""
        is_repeat = module.__name__ in self.clients_modules and not _is_reload(module)
        is_users = is_local(module.__name__, vars(module).get("__file__"))
        seeds = generators.read() if is_repeat and is_users else {}
        self._before_import = settings.read()
        try:
            yield
        finally:
            before = self._before_import
            try:
                self._settle(before, is_repeat, is_users)
                generators.change({name: {**values} for name, values in seeds.items()})
            finally:
                self._before_import = None

    def _settle(self, before: State, is_repeat: bool, is_users: bool) -> None:
        """What an import did lasts as long as the module, unless the client has had its say since."""
        for name, effects in encoding.changes_between(before, settings.read()).items():
            old, entered = before.get(name, {}), self._entered.get(name, {})
            undone = effects.keys() & self._wanted.get(name, {}) if is_repeat else set()
            settings.change({name: {key: old.get(key) for key in undone}})
            lasting = {
                key: effects[key] for key in effects.keys() - undone if entered.get(key) == old.get(key)
            }
            self._own = encoding.changed(self._own, {name: lasting})
            if is_repeat or not is_users:  # The client has it, or gets it from its own import.
                self._entered = encoding.changed(self._entered, {name: lasting})
        failed, self._unset = {name for name, _ in self._unset}, {}
        for name in failed:  # A value may have needed a module that was only half imported.
            self._set_anew(name)
        self._report_unset()


def _is_reload(module: ModuleType) -> bool:
    return "__builtins__" in vars(module)
