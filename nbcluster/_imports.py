"""Hearing of imports, without importing anything ourselves."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[[ModuleType], AbstractContextManager[object]]
"""Gives what surrounds the running of a module's code."""

_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_among_packages(path: str) -> bool:
    return not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))


def is_installation(path: str) -> bool:
    """Whether this file or folder belongs to Python or to an installed package."""
    is_standard = (path + os.sep).startswith(_STANDARD_LIBRARY)
    return is_standard or is_among_packages(path) or path.endswith((".zip", ".egg"))


def is_installed(module: str) -> bool:
    """False for the notebook, for a local module, and for a module that is not loaded."""
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return module != "__main__" and (
        module in sys.builtin_module_names or bool(path and is_installation(path))
    )


def is_local(module: str, path: str | None) -> bool:
    """Whether this is the user's own source, and not the program itself."""
    is_ours = module.partition(".")[0] in ("nbcluster", "__main__", "__mp_main__")
    return bool(path and path.endswith(".py") and not is_ours and not is_installation(path))


def when_imported(name: str, act: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        act(sys.modules[name])
    else:
        finder.waiting.setdefault(name, []).append(act)


class _Finder:
    """It finds nothing itself, but asks the other finders, and wraps the loading of what they find."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], object]]] = {}
        self.watchers: list[Callable[[ModuleSpec], Around | None]] = []
        """Each is asked about every import, and may have something to put around it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        others = (
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        )
        spec: ModuleSpec | None = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        # Only a loader made for this one module may be changed.
        if spec and getattr(spec.loader, "name", None) == name:
            if name in self.waiting:
                _wrap(spec.loader, lambda module: _Afterwards(module, self.waiting))
            for around in filter(None, (watcher(spec) for watcher in self.watchers)):
                _wrap(spec.loader, around)
        return spec


class _Afterwards:
    def __init__(self, module: ModuleType, waiting: dict[str, list[Callable[[ModuleType], object]]]) -> None:
        self._module, self._waiting = module, waiting

    def __enter__(self) -> None:
        return None

    def __exit__(self, failure: object, *_: object) -> None:
        for act in () if failure else self._waiting.pop(self._module.__name__, ()):
            act(self._module)


def _wrap(loader: Any, around: Around) -> None:
    inner = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        with around(module):
            inner(module)

    loader.exec_module = exec_module


finder = _Finder()
sys.meta_path.insert(0, finder)
