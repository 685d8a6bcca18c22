"""Unpicklable objects that are left over from finished work, so that nothing is lost with them."""

import io
from concurrent.futures import Executor
from typing import Any

from nbcluster.cells.objects import referents
from nbcluster.values.introspection import module_name

_MOST_LOOKED_AT = 100


def is_spent(value: Any) -> bool:
    cls = type(value)
    package = module_name(cls).partition(".")[0]
    if issubclass(cls, io.IOBase):
        return _is_closed(value)
    if package in ("csv", "_csv"):
        held = referents.reachable([value], _MOST_LOOKED_AT).values()
        files = [each for each in held if issubclass(type(each), io.IOBase)]
        return bool(files) and all(map(_is_closed, files))
    if package == "tqdm":
        return bool(getattr(value, "disable", False))
    if issubclass(cls, Executor):
        return any(vars(value).get(flag) for flag in ("_shutdown", "_shutdown_thread"))
    return False


def _is_closed(file: io.IOBase) -> bool:
    try:
        return file.closed
    except ValueError:  # Its buffer has been detached.
        return True
