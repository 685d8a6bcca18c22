"""Arrays that lie in a file, which joblib's users share between workers as `numpy.memmap`s."""

import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

from nbcluster import system
from nbcluster.errors import SerializationError
from nbcluster.values import pickling


def _mapping_of(array: Any) -> Any:
    """The `numpy.memmap` that it is a view of, unless writes to that are private."""
    while (base := getattr(array, "base", None)) is not None and not isinstance(base, mmap.mmap):
        array = base
    return array if base is not None and getattr(array, "mode", None) in ("r", "r+", "w+") else None


class Pickler(pickling.Pickler):
    def __init__(self, may_share: Callable[[], bool]) -> None:
        """`may_share()` tells whether the work is sure to run on this machine."""
        super().__init__()
        self._may_share = may_share
        self._array = getattr(sys.modules.get("numpy"), "ndarray", ())

    def reducer_override(self, obj: Any) -> Any:
        if not issubclass(type(obj), self._array) or (whole := _mapping_of(obj)) is None:
            return super().reducer_override(obj)
        if not (whole.filename and os.path.exists(whole.filename) and self._may_share()):
            return _read_only, (obj.copy("K"),)
        start = whole.offset + obj.ctypes.data - whole.ctypes.data
        mode = "r+" if obj.flags.writeable else "r"
        layout = obj.shape, obj.dtype, start, obj.strides
        return _map, (system.machine_id(), os.fspath(whole.filename), mode, type(obj), *layout)


def _read_only(copy: Any) -> Any:
    """A write to it would be lost."""
    copy.flags.writeable = False
    return copy


def _map(machine: str, path: str, mode: str, kind: type, shape: Any, dtype: Any, *layout: Any) -> Any:
    import numpy

    if machine != system.machine_id():
        raise SerializationError(f"A memmap of {path} cannot be shared with another machine. Run it again.")
    whole = numpy.memmap(path, "u1", mode)
    array = numpy.ndarray.__new__(kind, shape, dtype, whole, *layout)
    if issubclass(kind, numpy.memmap):
        vars(array).update(vars(whole))
    return array
