"""Pickling for cells: functions bind to the receiver's namespace, and objects that it has go by number."""

import importlib
import io
import pickle
import types
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from nbcluster.cells import autograd, memory, views
from nbcluster.cells.analysis.mentions import Mentions, mentions_of
from nbcluster.cells.by_value import ByValue
from nbcluster.values import annotations, arrays, pickling, tensors
from nbcluster.values.pickling import Pickled

Namespace = dict[str, Any]
Borrowed = Sequence[Any] | Mapping[int, Any]
"""The receiver's own objects, by the numbers that a pickle has for them."""

_receiver: ContextVar[Namespace] = ContextVar("nbcluster_receiver")
_FUNCTION_PARTS = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")


class CellPickler(pickling.Pickler):
    def __init__(self, namespace: Namespace, file: io.BytesIO | None = None) -> None:
        super().__init__(file)
        self.mentions = Mentions()
        self.classes: list[type] = []
        self.gpu = False
        self.views: Mapping[int, views.View] = {}
        """By id, the arrays and tensors that lie in others of this pickle."""
        self._namespace = namespace
        self._cells: set[int] = set()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType:
            if obj.__globals__ is self._namespace:
                return self._reduce_function(obj)
        elif kind is types.CellType:
            if id(obj) in self._cells:  # Functions that share a variable must go on sharing it.
                return _make_cell, (), cell_state(obj), None, None, set_cell_state
        elif issubclass(kind, types.ModuleType):
            self.mentions.modules.add(obj.__name__)
        elif issubclass(kind, type):
            if obj.__module__ == "__main__":
                self.classes.append(obj)
                self._mention(obj)
        elif kind is ByValue:
            return obj.reduce(self.reduce_contents)
        elif memory.is_array(obj):
            return self._reduce_data(obj)
        elif tensors.is_plain(kind):
            return autograd.with_stub(obj, self._reduce_data(obj))
        return self.reduce_contents(obj)

    def reduce_contents(self, obj: Any) -> Any:
        self.gpu |= arrays.is_on_gpu(obj)
        return super().reducer_override(obj)

    def view_of(self, obj: Any) -> views.View | None:
        return self.views.get(id(obj))

    def _reduce_data(self, obj: Any) -> Any:
        if view := self.view_of(obj):
            self.gpu |= arrays.is_on_gpu(obj)
            return views.reduce(obj, view)
        if views.is_packed_on_the_way(obj):
            make, arguments, *rest = ByValue(obj).reduce(self.reduce_contents)
            return views.make_packed, (make, arguments), *rest
        return self.reduce_contents(obj)

    def new_trial(self) -> pickling.Pickler:
        return CellPickler(self._namespace)

    def named_by(self, cls: type) -> dict[str, Any]:
        """They travel as variables, like a function's globals."""
        named = annotations.named_by(cls, self._namespace)
        self.mentions.names.update(name for name, value in named.items() if self.can_take_extra(value))
        return {}

    def _mention(self, code: type | types.FunctionType) -> None:
        """The cell's own `pickle.dump` or `torch.save` looks it up by name."""
        if self._namespace.get(code.__name__) is code:
            self.mentions.names.add(code.__name__)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        self._mention(function)
        code, closure = function.__code__, function.__closure__
        self.mentions.add(mentions_of(code))
        self.mentions.files.add(code.co_filename)
        self._cells.update(map(id, closure or ()))
        return _make_function, (code, closure), function_state(function), None, None, set_function_state


def _make_cell() -> types.CellType:
    return types.CellType()


def cell_state(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def set_cell_state(cell: types.CellType, state: list[Any]) -> None:
    if state:
        cell.cell_contents = state[0]


def _make_function(code: types.CodeType, closure: tuple[types.CellType, ...] | None) -> types.FunctionType:
    return types.FunctionType(code, _receiver.get(), closure=closure)


def function_state(function: types.FunctionType) -> dict[str, Any]:
    state = {name: getattr(function, name) for name in (*_FUNCTION_PARTS, "__defaults__", "__kwdefaults__")}
    return {**state, "__dict__": dict(vars(function))}


def set_function_state(function: types.FunctionType, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(function, name, value)


class ModuleAttribute:
    """Pickles as the receiver's own: a copy of `os.environ` or `rcParams` would be connected to nothing."""

    def __init__(self, module: str, name: str) -> None:
        self._place = module, name

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.module_attribute, self._place


class _Unpickler(pickle.Unpickler):
    """A subclass, as the class itself does not let every version of Python set `persistent_load`."""


def load(pickled: Pickled, namespace: Namespace, borrowed: Borrowed, count: int) -> list[Any]:
    """The first `count` things that were added to a pickler."""
    unpickler: Any = _Unpickler(io.BytesIO(pickled.data), buffers=pickled.buffers)
    unpickler.persistent_load = borrowed.__getitem__
    token = _receiver.set(namespace)
    try:
        return [unpickler.load() for _ in range(count)]
    finally:
        _receiver.reset(token)


def import_quietly(modules: Iterable[str]) -> None:
    """Submodules, which their package may not import. Code that needs a missing one will say so itself."""
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception:
            continue
