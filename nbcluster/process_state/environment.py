"""Environment variables. Only those that have changed since the process started are state."""

import os
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

import psutil

from nbcluster.process_state.entry import REMOVED, Entry
from nbcluster.system import THREAD_VARIABLES

NAME = "environment variables"
GRANTED = frozenset({*THREAD_VARIABLES, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"})
"""A node sets these for each piece of work."""
_THE_PROCESSES_OWN = frozenset({"MPLBACKEND"})
_touched: set[str] = set()
"""One that is back at its first value still travels, as a worker may have inherited the other."""


@cache
def _at_start() -> dict[str, str]:
    """The system still knows, whatever ran before this module was imported."""
    return psutil.Process().environ() or dict(os.environ)


def grant(variables: Mapping[str, str]) -> None:
    """In a worker, these count as if it had started with them."""
    os.environ.update(variables)
    _at_start().update(variables)


def extend_paths(entries: Mapping[str, str], first: bool) -> None:
    """Add one entry to each of these search paths, as if the worker had started with it."""
    for name, entry in entries.items():
        for variables in (os.environ, _at_start()):
            old = variables.get(name)
            variables[name] = os.pathsep.join(filter(None, (entry, old) if first else (old, entry)))


def _get() -> dict[str, Any]:
    _touched.update(name for name, _ in _at_start().items() ^ os.environ.items())
    return {name: _as_sent(name, os.environ.get(name)) for name in _touched - _THE_PROCESSES_OWN}


def _as_sent(name: str, value: str | None) -> str | tuple[str, str] | None:
    """A search path that was extended travels as what was put around it, since a node has its own."""
    first = _at_start().get(name, "")
    before, found, after = value.partition(first) if value and first and name.endswith("PATH") else ("",) * 3
    is_extended = found and before[-1:] in os.pathsep and after[:1] in os.pathsep
    return (before, after) if is_extended else value


def _set(name: str, value: Any) -> None:
    if value is REMOVED:
        value = _at_start().get(name)
    elif isinstance(value, tuple):
        value = _at_start().get(name, "").join(value)
    _touched.add(name)
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
    if name == "TZ":
        time.tzset()


def _stamp() -> dict[bytes, bytes]:
    """Reading `os.environ` itself decodes every variable."""
    return os.environ._data.copy()  # type: ignore[attr-defined, no-any-return]


ENTRY = Entry(NAME, "os", _get, _set, _stamp)
