"""The working directory and `sys.path`."""

import ctypes
import os
import sys
from typing import Any

from nbcluster._imports import is_among_packages, is_installation
from nbcluster.process_state.entry import Entry

DIRECTORY = "the working directory"
_workers_own: list[str] = []
_sent: set[str] = set()
_mirror = ""
_ON_THE_NODE = "on the node: "
"""It marks a directory outside the mirror, where the same path means another place."""
_getcwd, _path_buffer = ctypes.PyDLL(None).getcwd, ctypes.create_string_buffer(4096)
_getcwd.restype, _path_size = ctypes.c_void_p, ctypes.c_size_t(len(_path_buffer))


def use_mirror(prefix: str) -> None:
    """From now on the client's `/` is this folder, and what travels is still the client's path."""
    global _mirror
    _mirror = prefix


def directory() -> str:
    """As the client would call it."""
    try:
        path = os.getcwd()
    except OSError:  # It has been removed.
        return ""
    if not _mirror:
        return path
    return (
        path.removeprefix(_mirror) or "/" if (path + "/").startswith(_mirror + "/") else _ON_THE_NODE + path
    )


def _set_directory(key: str, path: str) -> None:
    if _mirror and path.startswith("/"):
        os.makedirs(_mirror + path, exist_ok=True)
        os.chdir(_mirror + path)
    else:
        os.chdir(path.removeprefix(_ON_THE_NODE))


def _stamp_directory() -> tuple[bytes, str]:
    """`os.getcwd` lets other threads run, after which each task of a burst would be sent by itself."""
    return _path_buffer.value if _getcwd(_path_buffer, _path_size) else b"", _mirror


def keep_own_path() -> None:
    """In a worker, the entries that it starts with stay, whatever its client has."""
    _workers_own[:] = sys.path


def add_own_entries(entries: list[str], first: bool) -> None:
    """Folders of packages, to go before or after those that the worker has."""
    for path in (sys.path, _workers_own):
        places = [number for number, entry in enumerate(path) if is_among_packages(entry)] or [len(path)]
        place = places[0] if first else places[-1] + 1
        path[place:place] = entries


def _is_home(entry: str) -> bool:
    """Whether it belongs to this interpreter, so that another one has its own instead."""
    homes = (sys.prefix, sys.base_prefix, os.path.expanduser("~/.local"), os.path.expanduser("~/Library"))
    return (entry in _workers_own and entry not in _sent) or (
        is_installation(entry) and entry.startswith(homes)
    )


def _get_path() -> dict[str, tuple[list[str], ...]]:
    """The other entries: before the standard library, before the installed packages, and after those."""
    zones: tuple[list[str], ...] = ([], [], [])
    zone = 0
    for entry in filter(lambda each: isinstance(each, str), sys.path):
        if not _is_home(entry):
            zones[zone].append(entry)
        elif is_installation(entry):
            zone = max(zone, 2 if is_among_packages(entry) else 1)
    return {"": zones}


def _set_path(key: str, zones: Any) -> None:
    _sent.clear()
    _sent.update(*zones)
    homes = [entry for entry in _workers_own or sys.path if isinstance(entry, str) and _is_home(entry)]
    packages = next((place for place, entry in enumerate(homes) if is_among_packages(entry)), len(homes))
    sys.path[:] = [*zones[0], *homes[:packages], *zones[1], *homes[packages:], *zones[2]]


ENTRIES = [
    Entry(DIRECTORY, "os", lambda: {"": directory()}, _set_directory, _stamp_directory),
    Entry("sys.path", "sys", _get_path, _set_path, lambda: sys.path.copy()),
]
