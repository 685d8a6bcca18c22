"""The head's state as bytes. The values in it stay the pickles that they are, and are never loaded."""

import enum
import gc
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RECORDS = "nbcluster.scheduler.state.records"
_OURS = ("nbcluster.head.", "nbcluster.protocol.", "nbcluster.scheduler.", "nbcluster.transport.")
_CONTAINERS = {
    *(("collections", name) for name in ("deque", "defaultdict", "OrderedDict")),
    ("builtins", "list"),
    ("builtins", "dict"),
    ("copyreg", "__newobj__"),
    ("msgspec._core", "_rebuild"),
}


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class _Pickler(pickle.Pickler):
    """Records refer to each other in chains too long for recursion, so their fields are written later."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.blanks: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, enum.Enum):  # Debian 12's Python would name `getattr`, which is not loaded.
            return type(obj), (obj.value,)
        if type(obj).__module__ != _RECORDS:
            return NotImplemented
        self.blanks.append(obj)
        return _blank, (type(obj),)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _CONTAINERS or (module.startswith(_OURS) and "." not in name):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a head")


def _fields(kind: type) -> tuple[str, ...]:
    return tuple(vars(kind)["__dataclass_fields__"])


@contextmanager
def _without_collections() -> Iterator[None]:
    """Both ways make many objects and no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_without_collections()
def dumps(state: object) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(state)
    while pickler.blanks:
        records, pickler.blanks = pickler.blanks, []
        pickler.dump([(each, [getattr(each, name) for name in _fields(type(each))]) for each in records])
    pickler.dump(None)
    return file.getvalue()


@_without_collections()
def loads(data: bytes) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    state = unpickler.load()
    while records := unpickler.load():
        for record, values in records:
            for name, value in zip(_fields(type(record)), values, strict=True):
                setattr(record, name, value)
    return state
