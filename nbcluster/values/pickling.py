"""Pickling with large buffers kept apart, and with the Refs inside noted."""

import importlib
import io
import pickle
import sys
import types
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from nbcluster.errors import ClusterError, SerializationError
from nbcluster.values import classes, decorated, tensors
from nbcluster.values.introspection import class_attribute

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_APART = 4096
_held: ContextVar[list[Any] | None] = ContextVar("nbcluster_held", default=None)


@dataclass(slots=True)
class Pickled:
    """Its buffers are views of the original value, so it must be written out before that can change."""

    data: Any
    buffers: list[Any] = field(default_factory=list)
    refs: list[Any] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.buffers)) if self.buffers else len(self.data)

    def digest(self) -> bytes:
        import xxhash

        summary = xxhash.xxh3_128(self.data)
        for buffer in self.buffers:
            summary.update(len(buffer).to_bytes(8, "little"))
            summary.update(buffer)
        return summary.digest()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle inside a pickle, with nothing copied."""
        return Pickled, (
            pickle.PickleBuffer(self.data),
            list(map(pickle.PickleBuffer, self.buffers)),
            self.refs,
        )


def note_ref(ref: Any) -> None:
    """Called by whatever is being pickled and must stay alive in the cluster while the pickle does."""
    if (held := _held.get()) is not None:
        held.append(ref)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO | None = None) -> None:
        self._file = io.BytesIO() if file is None else file
        self.refs: list[Any] = []
        self.buffers: list[Any] = []
        buffers = self.buffers  # The callback must not hold `self`: a cycle would keep Refs and arrays alive.

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if len(view) >= _APART:
                buffers.append(view)
            return len(view) < _APART

        super().__init__(self._file, 5, in_band)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            return classes.guard(obj, super().reducer_override(obj))
        if type(obj) is types.CodeType:  # cloudpickle drops its file's name, which tracebacks need.
            return _rebuild_code, (self.dispatch_table[types.CodeType](obj)[1], obj.co_filename)
        if module := exporter_of(obj):
            return module_attribute, (module, obj.__name__)
        if isinstance(obj, BaseException):
            return _reduce_exception(obj)
        if (torch := sys.modules.get("torch")) and type(obj) in tensors.plain_types(torch):
            return tensors.reduce(obj)
        if (reduced := decorated.reduce(obj)) is not NotImplemented:
            return reduced
        if _is_its_own_attributes(obj):
            return _make_own_attributes, (type(obj),), None, None, iter(dict.items(obj))
        return super().reducer_override(obj)

    def add(self, value: Any) -> None:
        token = _held.set(self.refs)
        try:
            self.dump(value)
        finally:
            _held.reset(token)

    def result(self) -> Pickled:
        return Pickled(self._file.getvalue(), self.buffers, self.refs)


def _is_its_own_attributes(obj: Any) -> bool:
    """After `self.__dict__ = self`. The default pickle would part the items from the attributes."""
    kind = type(obj)
    if not (issubclass(kind, dict) and kind.__dictoffset__ and vars(obj) is obj):
        return False
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return all(class_attribute(kind, name) is class_attribute(object, name) for name in hooks)


def _make_own_attributes(kind: Any) -> Any:
    obj = dict.__new__(kind)
    object.__setattr__(obj, "__dict__", obj)
    return obj


def exporter_of(obj: Any) -> str:
    """The module that offers this bound method as a function, as `random` does `shuffle`; else empty.

    A copy of it would draw from a generator of its own, which `seed` does not reach.
    """
    if type(obj) not in (types.MethodType, types.BuiltinFunctionType):
        return ""
    module = type(obj.__self__).__module__
    offered = getattr(sys.modules.get(module), "__dict__", {}).get(getattr(obj, "__name__", ""))
    return module if offered is obj and module not in ("builtins", "__main__") else ""


def module_attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _rebuild_code(parts: tuple[Any, ...], filename: str) -> types.CodeType:
    return types.CodeType(*parts).replace(co_filename=filename)


def _reduce_exception(error: BaseException) -> Any:
    """Rebuild without the class's own constructor, which often does not take `args`."""
    kind: Any = type(error)
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    if (
        kind is builtin
        or kind.__reduce__ is not builtin.__reduce__
        or kind.__reduce_ex__ is not object.__reduce_ex__
    ):
        return NotImplemented
    _, args, *state = kind.__reduce__(error)
    return rebuild_exception, (kind, args), *state


def rebuild_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin.__new__(kind, *args)
    builtin.__init__(error, *args)
    return error


def all_atoms(values: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, values))


def is_flat(value: Any) -> bool:
    """Whether it is an atom, or a built-in container of atoms."""
    if type(value) is dict:
        return all_atoms(value) and all_atoms(value.values())
    return type(value) in ATOMS or (type(value) in (list, set, tuple) and all_atoms(value))


def dumps(value: Any, what: str = "The value", name: str = "value") -> Pickled:
    if type(value) in ATOMS:
        return Pickled(pickle.dumps(value, 5))
    pickler = Pickler()
    try:
        pickler.add(value)
    except ClusterError:
        raise
    except Exception as error:
        raise unpicklable(what, {name: value}, error) from None
    return pickler.result()


def unpicklable(what: str, roots: dict[str, Any], error: Exception) -> SerializationError:
    from nbcluster.values.culprit import find

    path, kind = find(roots, lambda value: Pickler().add(value))
    return SerializationError(
        f"{what} cannot be pickled: `{path}` is a {kind} ({type(error).__name__}: {error}). "
        "Make that object where it is used, or leave it out."
    )


def loads(pickled: Pickled, what: str = "The value") -> Any:
    try:
        return pickle.loads(pickled.data, buffers=pickled.buffers)
    except (ClusterError, ModuleNotFoundError):
        raise
    except Exception as error:
        raise SerializationError(
            f"{what} was pickled, but cannot be loaded: {type(error).__name__}: {error}"
        ) from error
