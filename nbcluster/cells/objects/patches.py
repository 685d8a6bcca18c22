"""Writing what became of a copy into the original object, so that all its holders see the change."""

import contextlib
import enum
from collections import OrderedDict, deque
from collections.abc import Container
from typing import Any, NamedTuple

from nbcluster.cells import pickler
from nbcluster.cells.by_value import ByValue
from nbcluster.cells.objects import opaque, parts
from nbcluster.cells.objects.kinds import Kind, kind_of
from nbcluster.values import decorated, iterators, tensors, torch_modules


class Patch(NamedTuple):
    target: Any
    """It is pickled by its number, so it loads as the other side's own object."""
    kind: Kind
    state: Any
    new_class: type | None = None
    """Given if its `__class__` was assigned, as a lazy torch module's is."""


class Elements(enum.Enum):
    """How those of an array or a tensor get to the original."""

    OWN = "are written into its memory"
    COVERED = "lie in another array that is patched"
    MOVED = "lie in new memory, as after `tensor.data = ...`, and its views keep the old"


class ArrayState(NamedTuple):
    data: Any
    shape: tuple[int, ...]
    dtype: Any
    is_writable: bool


_WHOLE = (Kind.TABLE, Kind.OPAQUE)


def contents(obj: Any) -> Any:
    """A dict's pairs or a container's items, as a list. None for any other instance."""
    cls = type(obj)
    if issubclass(cls, dict):
        return list((OrderedDict if issubclass(cls, OrderedDict) else dict).items(obj))
    if issubclass(cls, bytearray):
        return bytes(obj)
    return parts.items(obj) if issubclass(cls, list | set | deque) else None


def fill(obj: Any, items: Any) -> None:
    """Past any methods of a subclass: they have had their say in the copy."""
    if isinstance(obj, OrderedDict | set):
        obj.clear()
        obj.update(items)
    elif isinstance(obj, dict):
        dict.clear(obj)
        dict.update(obj, items)
    elif isinstance(obj, list):
        list.__setitem__(obj, slice(None), items)
    elif items is not None:
        obj.clear()
        obj.extend(items)


def instance_state(obj: Any) -> Any:
    if torch_modules.is_parametrized(type(obj)):
        return torch_modules.state_of(obj)
    return obj.__reduce_ex__(2)[2]


def of_class(cls: type, before: dict[str, Any], replaced: Container[int]) -> Patch:
    """The attributes that were set, and those that were deleted. The rest of a class is never touched."""
    now = parts.class_attributes(cls)
    assigned = {
        name: value
        for name, value in now.items()
        if name not in before or before[name] is not value or id(value) in replaced
    }
    return Patch(cls, Kind.CLASS, (assigned, [name for name in before if name not in now]))


def make(obj: Any, has_new_class: bool, elements: Elements) -> Patch:
    kind = kind_of(obj)
    has_new_class |= kind is Kind.TENSOR  # It may have been a lazy module's placeholder.
    return Patch(obj, kind, _state(obj, kind, elements), type(obj) if has_new_class else None)


def _state(obj: Any, kind: Kind, elements: Elements) -> Any:
    if kind is Kind.CONTAINER:
        return contents(obj)
    if kind is Kind.INSTANCE or (kind in _WHOLE and opaque.has_a_state(type(obj))):
        return contents(obj), instance_state(obj)
    if kind in _WHOLE:
        return ByValue(obj)
    if kind is Kind.ARRAY:
        data = None if elements is Elements.COVERED else ByValue(obj.view())
        return ArrayState(data, obj.shape, obj.dtype, obj.flags.writeable)
    if kind is Kind.TENSOR:
        data = obj.detach()
        data = {Elements.OWN: ByValue(data), Elements.COVERED: None, Elements.MOVED: data}[elements]
        return data, elements is Elements.MOVED, obj.requires_grad, tensors.state_of(obj)
    if kind is Kind.FUNCTION:
        return dict(obj.registry) if decorated.is_dispatcher(obj) else pickler.function_state(obj)
    if kind is Kind.CURSOR:
        return iterators.position(obj)
    return pickler.cell_state(obj)


def set_class(patch: Patch) -> None:
    if patch.new_class and patch.new_class is not type(patch.target):
        object.__setattr__(patch.target, "__class__", patch.new_class)


def apply(patch: Patch) -> None:
    obj, kind, state, _ = patch
    set_class(patch)
    if kind_of(obj) is not kind:
        raise TypeError(f"a {type(obj).__name__} is unpickled as an object of another kind")
    if kind is Kind.CONTAINER:
        fill(obj, state)
    elif kind is Kind.INSTANCE:
        fill(obj, state[0])
        set_instance_state(obj, state[1])
    elif kind in _WHOLE:
        _set_whole(obj, state)
    elif kind is Kind.ARRAY:
        _set_array(obj, state)
    elif kind is Kind.TENSOR:
        _set_tensor(obj, *state)
    elif kind is Kind.FUNCTION:
        (decorated.register if decorated.is_dispatcher(obj) else pickler.set_function_state)(obj, state)
    elif kind is Kind.CURSOR:
        iterators.move(obj, state)
    elif kind is Kind.CELL:
        pickler.set_cell_state(obj, state)
    else:
        for name, value in state[0].items():
            setattr(obj, name, value)
        for name in state[1]:
            with contextlib.suppress(AttributeError):
                delattr(obj, name)


def _named(state: Any) -> dict[str, Any]:
    """The attributes in a state that has one of pickle's usual forms."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else [state]
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


def set_instance_state(obj: Any, state: Any) -> None:
    attributes = _named(state)
    # Only what travelled can have been deleted: an attribute that the class never pickles stays.
    for name in _named(instance_state(obj)).keys() - attributes.keys():
        with contextlib.suppress(AttributeError, TypeError):
            object.__delattr__(obj, name)
    if hasattr(type(obj), "__setstate__"):
        if state is not None:
            obj.__setstate__(state)
        if torch_modules.is_parametrized(type(obj)):
            torch_modules.match_properties(obj)
    elif isinstance(state, dict):
        vars(obj).update(state)
    else:
        for name, value in attributes.items():
            object.__setattr__(obj, name, value)


def _set_whole(obj: Any, state: Any) -> None:
    if not opaque.has_a_state(type(obj)):
        return opaque.take_copy(obj, state)
    kept = opaque.what_stays(obj, state[1])
    fill(obj, state[0])
    set_instance_state(obj, state[1])
    for name, value in kept.items():
        vars(obj)[name] = value


def _set_array(array: Any, state: ArrayState) -> None:
    for name, value in (("dtype", state.dtype), ("shape", state.shape)):
        if getattr(array, name) != value:
            setattr(array, name, value)
    if state.data is not None:
        _set_writable(array, True)
        array[...] = state.data
    _set_writable(array, state.is_writable)


def _set_writable(array: Any, is_writable: bool) -> None:
    """numpy may refuse to set the flag although it is set, as for an array on a tensor's memory."""
    if array.flags.writeable != is_writable:
        array.flags.writeable = is_writable


def _set_tensor(tensor: Any, data: Any, has_moved: bool, learns: bool, state: Any) -> None:
    if has_moved:
        tensor.grad, tensor.data = None, data.to(tensor.device)
    elif data is not None:
        tensors.overwrite(tensor, data)
    if tensor.is_leaf:
        tensor.requires_grad_(learns)
    gradient, attributes = state
    tensors.set_state(tensor, (gradient if gradient is None else gradient.to(tensor.device), attributes))
