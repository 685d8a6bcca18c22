"""Pickling with large buffers kept apart, and with the Refs inside noted."""

import enum
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from nbcluster.errors import ClusterError, SerializationError
from nbcluster.values import (
    annotations,
    arrays,
    arrow,
    classes,
    closed_files,
    decorated,
    enums,
    exception_state,
    instances,
    library_ties,
    sentinels,
    torch_modules,
    typing_forms,
)
from nbcluster.values.introspection import full_name, overrides

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_APART = 4096
_MOST_REMEMBERED = 2_000
_COPIED_STUDY = (
    "a copy of an in-memory Optuna study, so its trials and parameters do not reach yours. Use "
    "nbc.optimize(study, objective), and `trial.study` inside the objective."
)
_COPIED_MEMMAP = (
    "a copy of a numpy.memmap, so its writes do not reach the file. Pass the path and open it there, or use "
    "the joblib backend. If it is only read, open it with mode='r'."
)
_held: ContextVar[list[Any] | None] = ContextVar("nbcluster_held", default=None)


@dataclass(slots=True)
class Pickled:
    """Its buffers are views of the original value, so it must be written out before that can change."""

    data: Any
    buffers: list[Any] = field(default_factory=list)
    refs: list[Any] = field(default_factory=list)
    caveat: str = ""
    """What a task that is given it gets, if that is a copy which is easily taken for the original."""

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


class Sealed:
    """Arrives as the value that its pickle holds."""

    def __init__(self, pickled: Pickled) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return loads, (self._pickled,)


def note_ref(ref: Any) -> None:
    """Called by whatever is being pickled and must stay alive in the cluster while the pickle does."""
    if (held := _held.get()) is not None:
        held.append(ref)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    takes_extras = True
    """Whether to take along what a value can do without, such as an exception's cause, if that pickles."""
    _sentinels: sentinels.Reducer | None = None
    _caveat = ""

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
        kind = type(obj)
        known = _remembered.get(id(kind))
        if known is None:
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            known = _remembered[id(kind)] = kind, _reducers_for(kind)
        for reducer in known[1]:
            if (reduced := reducer(self, obj)) is not NotImplemented:
                return reduced
        return NotImplemented

    def new_trial(self) -> "Pickler":
        """Another of its sort, whose pickle is thrown away."""
        return Pickler()

    def can_take_extra(self, value: Any) -> bool:
        if not self.takes_extras:
            return False
        trial = self.new_trial()
        trial.takes_extras = False
        try:
            trial.add(value)
        except Exception:
            return False
        return True

    def named_by(self, cls: type) -> dict[str, Any]:
        """The globals that go with a class, for its quoted annotations."""
        return {name: each for name, each in annotations.named_by(cls).items() if self.can_take_extra(each)}

    def _class(self, cls: type) -> Any:
        if classes.travels_by_value(cls):
            return classes.reduce(cls, self.named_by(cls))
        return super().reducer_override(cls)

    def _function(self, function: types.FunctionType) -> Any:
        if decorated.needs_its_own_class(function):
            return self._dynamic_function_reduce(function)
        return library_ties.with_librarys_globals(function, super().reducer_override(function))

    def _code(self, code: types.CodeType) -> Any:
        """cloudpickle drops its file's name, which tracebacks need."""
        return _rebuild_code, (self.dispatch_table[types.CodeType](code)[1], code.co_filename)

    def _method(self, method: Any) -> Any:
        module = exporter_of(method)
        return (module_attribute, (module, method.__name__)) if module else NotImplemented

    def _exception(self, error: BaseException) -> Any:
        return exception_state.reduce(error, self.can_take_extra)

    def _sentinel(self, obj: Any) -> Any:
        if self._sentinels is None:
            self._sentinels = sentinels.Reducer()
        return self._sentinels.reduce(obj)

    def _study(self, storage: Any) -> Any:
        self._caveat = _COPIED_STUDY
        return NotImplemented

    def _memmap(self, array: Any) -> Any:
        if array.mode in ("r+", "w+") and array.flags.writeable:
            self._caveat = _COPIED_MEMMAP
        return NotImplemented

    def add(self, value: Any) -> None:
        token = _held.set(self.refs)
        try:
            self.dump(value)
        finally:
            _held.reset(token)

    def result(self) -> Pickled:
        return Pickled(self._file.getvalue(), self.buffers, self.refs, self._caveat)


_Reducer = Callable[[Pickler, Any], Any]
_remembered: dict[int, tuple[type, list[_Reducer]]] = {}
"""By id, as hashing a class can run its metaclass's code."""


def _reducers_for(kind: type) -> list[_Reducer]:
    """What to try on an object of this type, in order, before pickle's own ways. Most types need nothing."""
    if issubclass(kind, type):
        return [Pickler._class]
    if kind is types.FunctionType:
        return [_plain(decorated.reduce_function), _plain(torch_modules.reduce_function), Pickler._function]
    if kind is types.CodeType:
        return [Pickler._code]
    if kind is types.MethodType or kind is types.BuiltinFunctionType:
        return [Pickler._method]
    if issubclass(kind, BaseException):
        return [Pickler._exception]
    if issubclass(kind, enum.Enum):
        return [_plain(enums.reduce_member)]
    if full_name(kind) == "optuna.storages._in_memory.InMemoryStorage":
        return [Pickler._study]
    if full_name(kind) == "numpy.memmap":
        return [Pickler._memmap]
    if adapter := arrays.adapter_for(kind):
        return [_plain(adapter.reduce)]
    for family in (decorated, typing_forms, torch_modules, library_ties, closed_files, arrow):
        if reducer := family.reducer_for(kind):
            return [_plain(reducer)]
    reducers: list[_Reducer] = [Pickler._sentinel] if sentinels.may_be_one(kind) else []
    if issubclass(kind, dict):
        reducers.append(_plain(_reduce_own_attributes))
    if instances.needs_care(kind):
        reducers.append(_plain(instances.reduce))
    return reducers


def _plain(reduce: Callable[[Any], Any]) -> _Reducer:
    return lambda _, obj: reduce(obj)


def _reduce_own_attributes(obj: Any) -> Any:
    """After `self.__dict__ = self`. The default pickle would part the items from the attributes."""
    kind = type(obj)
    if not (kind.__dictoffset__ and vars(obj) is obj):
        return NotImplemented
    if overrides(kind, "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"):
        return NotImplemented
    return _make_own_attributes, (kind,), None, None, iter(dict.items(obj))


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


module_attribute = library_ties.module_attribute
"""Pickles of release 0.1 name it here."""


def _rebuild_code(parts: tuple[Any, ...], filename: str) -> types.CodeType:
    return types.CodeType(*parts).replace(co_filename=filename)


def rebuild_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """Pickles of release 0.1 name this."""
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


def dumps(
    value: Any, what: str = "The value", name: str = "value", kind: Callable[[], Pickler] = Pickler
) -> Pickled:
    if type(value) in ATOMS:
        return Pickled(pickle.dumps(value, 5))
    pickler = kind()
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
    return loads_parts(pickled.data, pickled.buffers, what)


def loads_parts(data: Any, buffers: list[Any] | None, what: str) -> Any:
    try:
        return pickle.loads(data, buffers=buffers)
    except (ClusterError, ModuleNotFoundError):
        raise
    except Exception as error:
        raise SerializationError(
            f"{what} was pickled, but cannot be loaded: {type(error).__name__}: {error}"
        ) from error
