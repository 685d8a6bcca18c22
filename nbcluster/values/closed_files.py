"""A closed file, such as the `f` that a `with open(...) as f` leaves. It has only a name and a mode."""

import io
import os
from collections.abc import Callable
from typing import Any

_KINDS = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    return _reduce if any(kind is each for each in _KINDS) else None


def _reduce(file: Any) -> Any:
    raw = getattr(getattr(file, "buffer", file), "raw", None)
    if type(raw) is not io.FileIO or not raw.closed:
        return NotImplemented
    return _rebuild, (raw.name, getattr(file, "mode", "r"), getattr(file, "encoding", None))


def _rebuild(name: Any, mode: str, encoding: str | None) -> Any:
    with open(os.devnull, mode, encoding=encoding, opener=lambda path, _: os.open(path, os.O_RDWR)) as file:
        buffered: Any = getattr(file, "buffer", file)
        buffered.raw.name = name
    return file
