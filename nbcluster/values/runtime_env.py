"""What work needs around it: its client's process state, and the source of its local modules."""

import os
import sys
import time
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any

from nbcluster._imports import is_among_packages, is_installation

MOST_FILES = 5_000
MOST_BYTES = 32 * 1024 * 1024
_NEVER_SENT = sys.stdlib_module_names | {"nbcluster", "__main__", "__pycache__", "__init__"}
_UNSETTLED_NS = 50_000_000
"""A file this new may change again without its timestamp changing."""


Sources = dict[str, tuple[str, bytes]]
"""By module: the path and source. A package without `__init__.py` has its folder's path."""


@dataclass
class RuntimeEnv:
    sources: Any
    """A Ref to the `Sources`, which are larger than the rest and change less often."""
    settings: dict[str, dict[str, bytes]]
    imported: str
    """The names of the modules that the client has imported, with spaces between them."""
    origin: bytes
    """The client's `Origin`, encoded."""


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size


def _place_of(name: str) -> str:
    """The file or folder that a top-level module was imported from. Empty if there is none."""
    module = sys.modules.get(name)
    attributes = vars(module) if type(module) is type(sys) else {}  # Reading a lazy one would load it.
    place = next(iter(attributes.get("__path__") or ()), None) or attributes.get("__file__")
    return os.path.normpath(place) if isinstance(place, str) else ""


def _loaded_places() -> dict[str, str]:
    """Of the user's own top-level modules, by name."""
    names = (name for name in list(sys.modules) if name.isidentifier() and name not in _NEVER_SENT)
    return {name: place for name in names if (place := _place_of(name)) and not is_installation(place)}


def _is_installed_as_editable(name: str) -> bool:
    """Whether a finder other than that of `sys.path` gives it, as it would on a node."""
    finders = (each for each in sys.meta_path if each is not PathFinder and "editable" in each.__module__)
    return any(each.find_spec(name, None) for each in finders)


class InstallationWatcher:
    """Notices `%pip install`, by the names of the folders in which packages describe themselves."""

    def __init__(self) -> None:
        self._folders = [it for it in sys.path if isinstance(it, str) and is_among_packages(it)]
        self._stamps = list(map(_stamp, self._folders))
        self._packages = self._list()

    def _list(self) -> set[str]:
        names = (name for each in self._folders if os.path.isdir(each) for name in os.listdir(each))
        return {name for name in names if name.endswith("-info")}

    def has_changed(self) -> bool:
        """Since the last call."""
        before, self._stamps = self._stamps, list(map(_stamp, self._folders))
        if before == self._stamps:
            return False
        packages, self._packages = self._packages, self._list()
        return packages != self._packages


class Watcher:
    """Gives the same `Sources` object until something in it changes."""

    def __init__(self) -> None:
        self.mentioned: set[str] = set()
        """Top-level names that cells import. With `sys.modules`, they tell code folders from data folders."""
        self.sources: Sources = {}
        self._outline: object = None
        self._loaded: dict[str, str] = {}
        self._module_count = 0
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._plain_folders: set[str] = set()
        self._trusted = False
        self._sources: dict[str, bytes] = {}
        self._size = 0

    def look(self) -> Sources:
        try:
            directory = os.getcwd()
        except OSError:
            directory = ""
        if len(sys.modules) != self._module_count or any(
            _place_of(name) != place for name, place in self._loaded.items()
        ):
            self._module_count, self._loaded = len(sys.modules), _loaded_places()
        outline = (directory, self._loaded, *sys.path)
        if not (
            self._trusted
            and outline == self._outline
            and all(_stamp(path) == stamp for path, stamp in self._stamps.items())
            and not any(map(self._is_wanted, self._plain_folders))
        ):
            self._outline = outline
            found = self._scan(directory)
            if found != self.sources:
                self.sources = found
        return self.sources

    def _is_wanted(self, name: str) -> bool:
        return name in self.mentioned or name in sys.modules

    def _scan(self, directory: str) -> Sources:
        began = time.time_ns()
        known = {path: source for path, source in self._sources.items() if _stamp(path) == self._stamps[path]}
        known = known if self._trusted else {}
        self._stamps, self._sources, self._plain_folders, self._size = {}, {}, set(), 0
        found: Sources = {}
        self._add_loaded(found, known)
        earlier: list[str] = []
        for entry in (os.path.join(directory, each) for each in sys.path if isinstance(each, str)):
            entry = os.path.normpath(entry)
            if entry not in earlier and not is_installation(entry) and os.path.isdir(entry):
                self._add_root(found, entry, earlier, known)
            earlier.append(entry)
        self._trusted = all(abs(began - stamp[0]) > _UNSETTLED_NS for stamp in self._stamps.values() if stamp)
        return found

    def _list(self, folder: str) -> list[tuple[str, str, bool]]:
        """Each entry that could be a module: its name, its path, and whether it is a folder."""
        self._stamps[folder] = _stamp(folder)
        try:
            with os.scandir(folder) as entries:
                listing = [(e.name.removesuffix(".py"), e.path, e.is_dir()) for e in entries]
        except OSError:
            return []
        if any(path.endswith(".dist-info") for _, path, _ in listing):
            return []  # `pip install --target` was here.
        return sorted(e for e in listing if e[0].isidentifier() and e[2] != e[1].endswith(".py"))

    def _add_loaded(self, found: Sources, known: dict[str, bytes]) -> None:
        """The program goes on using these, whatever has become of its folder and `sys.path` since."""
        for folder in sorted(set(map(os.path.dirname, self._loaded.values()))):
            for name, path, is_folder in self._list(folder):
                if self._loaded.get(name) == path and not _is_installed_as_editable(name):
                    self._add(found, name, path, is_folder, known)

    def _add_root(self, found: Sources, root: str, earlier: list[str], known: dict[str, bytes]) -> None:
        # What is in use goes first, in case there is too much to take it all.
        for name, path, is_folder in sorted(
            self._list(root), key=lambda entry: not self._is_wanted(entry[0])
        ):
            if name in _NEVER_SENT or name in found:
                continue
            plain = is_folder and not os.path.isfile(os.path.join(path, "__init__.py"))
            if plain and not self._is_wanted(name):
                self._plain_folders.add(name)
                continue
            rival = PathFinder.find_spec(name, sys.path if plain else earlier)
            if not (rival and rival.origin):
                self._add(found, name, path, is_folder, known)

    def _add(self, found: Sources, name: str, path: str, is_folder: bool, known: dict[str, bytes]) -> None:
        if len(self._stamps) > MOST_FILES or name.count(".") > 12:
            return
        if not is_folder:
            if name not in found and (source := self._read(path, known)) is not None:
                found[name] = (path, source)
            return
        if os.path.exists(os.path.join(path, "pyvenv.cfg")) or os.path.isdir(
            os.path.join(path, "conda-meta")
        ):
            return
        count = len(found)
        for child, child_path, child_is_folder in self._list(path):
            if child != "__pycache__":
                self._add(
                    found,
                    name if child == "__init__" else f"{name}.{child}",
                    child_path,
                    child_is_folder,
                    known,
                )
        if len(found) > count:
            found.setdefault(name, (path, b""))

    def _read(self, path: str, known: dict[str, bytes]) -> bytes | None:
        stamp = self._stamps[path] = _stamp(path)
        if stamp is None or self._size + stamp[1] > MOST_BYTES:
            return None
        self._size += stamp[1]
        if path not in known:
            try:
                with open(path, "rb") as file:
                    known[path] = file.read()
            except OSError:
                return None
        self._sources[path] = known[path]
        return known[path]
