"""pandas's options, and the accessors that the notebook has registered."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from nbcluster.process_state.entry import REMOVED, Contents, Entry
from nbcluster.process_state.libraries.registrations import Registration, Registrations

_THE_PROCESSES_OWN = ("display.encoding", "mode.max_threads")
_COLUMNS, _AUTOMATIC = "display.max_columns", "automatic"
"""pandas chooses 0 if there is no shell when it is imported, and a worker may start its shell later."""
_EXTENSIBLE = ("DataFrame", "Series", "Index")


def _options() -> tuple[dict[str, Any], dict[str, Any]]:
    """Their definitions and their tree of values. The public functions warn of the deprecated ones."""
    config = sys.modules["pandas._config.config"]
    return config._registered_options, config._global_config


def _place(key: str) -> tuple[dict[str, Any], str]:
    *path, name = key.split(".")
    branch = _options()[1]
    for each in path:
        branch = branch[each]
    return branch, name


def _get() -> dict[str, Any]:
    definitions = _options()[0]
    places = {key: _place(key) for key in definitions if key not in _THE_PROCESSES_OWN}
    found = {key: branch[name] for key, (branch, name) in places.items()}
    if found[_COLUMNS] == definitions[_COLUMNS].defval == 0:
        found[_COLUMNS] = _AUTOMATIC
    return found


def _set(key: str, value: Any) -> None:
    definition = _options()[0].get(key)
    if definition is None or value is REMOVED:
        return
    if key == _COLUMNS and value == _AUTOMATIC:
        value = 20 if "IPython" in sys.modules and sys.modules["IPython"].get_ipython() else 0
    branch, name = _place(key)
    branch[name] = value
    if definition.cb:
        definition.cb(key)


def _accessor_names(cls: Any) -> set[str]:
    """pandas has no public list of them. Classes may share one."""
    names: set[str] = cls._accessors
    return names


def _accessors() -> Iterator[Registration]:
    for cls in map(vars(sys.modules["pandas"]).__getitem__, _EXTENSIBLE):
        for name in sorted(_accessor_names(cls) & vars(cls).keys()):
            yield Registration(cls, {"accessor": getattr(cls, name)}, name)


def _register(new: Registration) -> None:
    register = getattr(sys.modules["pandas"].api.extensions, f"register_{new.cls.__name__.lower()}_accessor")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It may replace an older one.
        register(new.name)(new.arguments["accessor"])


def _unregister(old: Registration) -> None:
    delattr(old.cls, old.name)
    if not any(each.name == old.name for each in _accessors()):
        _accessor_names(old.cls).discard(old.name)


def _stamp_accessors() -> list[Any]:
    classes = map(vars(sys.modules["pandas"]).__getitem__, _EXTENSIBLE)
    return [cls.__dict__.get(name) for cls in classes for name in _accessor_names(cls)]


ENTRIES = [
    Entry("pandas's options", "pandas", _get, _set, Contents(lambda: [_options()[1]])),
    Registrations(_accessors, _register, _unregister, _stamp_accessors).entry("pandas's accessors", "pandas"),
]
