"""Importing a client's local modules in a worker, from the source that it sent."""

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

from nbcluster.values.runtime_env import Sources


class _Loader:
    """Source always comes from the client, never from a `.pyc`, which cannot see two edits in one second."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        self.name, self._path, self._source = name, path, source

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_source(self, name: str) -> str:
        return decode_source(self._source)

    def exec_module(self, module: types.ModuleType) -> None:
        path, source = self._path, self._source
        code = compile(source, path, "exec", dont_inherit=True)
        linecache.cache[path] = (len(source), None, decode_source(source).splitlines(keepends=True), path)
        exec(code, vars(module))


class Importer:
    def __init__(self) -> None:
        self._sources: Sources = {}
        self.prefix = ""
        """In a mirror, what stands for the client's `/`, so that the files beside `__file__` are found."""
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        origin, source = self._sources[name]
        loader, origin = _Loader(name, origin, source), self.prefix + origin
        is_file = origin.endswith(".py")
        spec = ModuleSpec(name, loader, origin=origin)  # type: ignore[arg-type]
        spec.has_location = is_file
        if not is_file or origin.endswith(f"{os.sep}__init__.py"):
            # Compiled modules and data beside the source are found where the node can see the folder.
            spec.submodule_search_locations = [os.path.dirname(origin) if is_file else origin]
        return spec

    def apply(self, new: Sources, namespace: dict[str, Any] | None) -> None:
        """`namespace` is a workspace's: what it holds of an edited module is brought up to date."""
        old, self._sources = self._sources, new
        importlib.invalidate_caches()
        loaded = [name for name in old if name in sys.modules]
        if any(old[name] != new.get(name) for name in loaded):
            # All of them, since an unchanged module may have imported names from the changed one.
            stale = {name: sys.modules.pop(name) for name in loaded}
            if namespace is not None:
                _upgrade({name: module for name, module in stale.items() if name in new}, namespace)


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
