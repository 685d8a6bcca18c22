"""Putting a client's runtime environment in place in a worker, and importing its local modules from it."""

import contextlib
import gc
import importlib
import linecache
import os
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source
from typing import Any

from nbcluster.values.runtime_env import RuntimeEnv


class Importer:
    """Source always comes from the client, never from a `.pyc`, which cannot see two edits in one second."""

    def __init__(self) -> None:
        self._here = RuntimeEnv()
        self._first_directory = os.getcwd()
        self._added: list[str] = []
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._here.modules:
            return None
        origin = self._here.modules[name][0]
        is_file = origin.endswith(".py")
        spec = ModuleSpec(name, self, origin=origin)  # type: ignore[arg-type]
        spec.has_location = is_file
        if not is_file or origin.endswith(f"{os.sep}__init__.py"):
            # Compiled modules and data beside the source are found where the node can see the folder.
            spec.submodule_search_locations = [os.path.dirname(origin) if is_file else origin]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_source(self, name: str) -> str:
        return decode_source(self._here.modules[name][1])

    def exec_module(self, module: types.ModuleType) -> None:
        path, source = self._here.modules[module.__name__]
        code = compile(source, path, "exec", dont_inherit=True)
        linecache.cache[path] = (len(source), None, decode_source(source).splitlines(keepends=True), path)
        exec(code, vars(module))

    def enter_directory(self) -> None:
        try:
            os.chdir(self._here.directory)
        except OSError:
            with contextlib.suppress(OSError):
                os.chdir(self._first_directory)

    def apply(self, new: RuntimeEnv, namespace: dict[str, Any] | None) -> None:
        """`namespace` is a workspace's: what it holds of an edited module is brought up to date."""
        old, self._here = self._here, new
        if new.directory != old.directory:
            self.enter_directory()
        if new.roots != old.roots:
            sys.path[:] = [entry for entry in sys.path if entry not in self._added]
            self._added = [root for root in new.roots if root not in sys.path and os.path.isdir(root)]
            place = next((n for n, entry in enumerate(sys.path) if "-packages" in entry), len(sys.path))
            sys.path[place:place] = self._added
        importlib.invalidate_caches()
        loaded = [name for name in old.modules if name in sys.modules]
        if any(old.modules[name] != new.modules.get(name) for name in loaded):
            # All of them, since an unchanged module may have imported names from the changed one.
            stale = {name: sys.modules.pop(name) for name in loaded}
            if namespace is not None:
                _upgrade({name: module for name, module in stale.items() if name in new.modules}, namespace)


def _upgrade(stale: dict[str, types.ModuleType], namespace: dict[str, Any]) -> None:
    successors: dict[int, Any] = {}
    try:
        for name, old in stale.items():
            new = successors[id(old)] = importlib.import_module(name)
            for attribute, value in vars(old).items():
                defined_here = isinstance(value, type | types.FunctionType) and value.__module__ == name
                if defined_here and isinstance(getattr(new, attribute, None), type | types.FunctionType):
                    successors[id(value)] = getattr(new, attribute)
    except BaseException:
        sys.modules.update(stale)  # So that the next edit upgrades the same objects.
        raise
    for name, value in list(namespace.items()):
        namespace[name] = successors.get(id(value), value)
    for instance in gc.get_objects():
        if id(type(instance)) in successors:
            with contextlib.suppress(TypeError):
                object.__setattr__(instance, "__class__", successors[id(type(instance))])
