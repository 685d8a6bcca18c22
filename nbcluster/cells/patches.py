"""Writing what became of a copy into the original object, so that all its holders see the change."""

import contextlib
from collections import OrderedDict, deque
from typing import Any

from nbcluster.cells import pickler
from nbcluster.cells.tracking import Kind, kind_of
from nbcluster.values import decorated, tensors

REPLACED = (Kind.TABLE, Kind.OPAQUE)
"""The kinds that have no patch."""


def _contents(obj: Any) -> Any:
    if isinstance(obj, dict):
        return list((OrderedDict if isinstance(obj, OrderedDict) else dict).items(obj))
    if isinstance(obj, bytearray):
        return bytes(obj)
    return list(obj) if isinstance(obj, list | set | deque) else None


def _fill(obj: Any, contents: Any) -> None:
    """Past any methods of a subclass: they have had their say in the copy."""
    if isinstance(obj, OrderedDict | set):
        obj.clear()
        obj.update(contents)
    elif isinstance(obj, dict):
        dict.clear(obj)
        dict.update(obj, contents)
    elif isinstance(obj, list):
        list.__setitem__(obj, slice(None), contents)
    elif contents is not None:
        obj.clear()
        obj.extend(contents)


def _instance_state(obj: Any) -> Any:
    return obj.__reduce_ex__(2)[2]


def class_changes(cls: type, before: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The attributes that were set, and those that were deleted. The rest of a class is never touched."""
    now = {name: value for name, value in vars(cls).items() if name not in ("__slotnames__", "_abc_impl")}
    changed = {name: value for name, value in now.items() if name not in before or before[name] is not value}
    changed.pop("__annotations__", None)  # Reading it makes one.
    return changed, [name for name in before if name not in vars(cls)]


def make(obj: Any) -> Any:
    """An object's state. It does not hold the object itself, which pickles as a token."""
    kind = kind_of(obj)
    if kind is Kind.CONTAINER:
        return _contents(obj)
    if kind is Kind.INSTANCE:
        return _contents(obj), _instance_state(obj)
    if kind is Kind.ARRAY:
        return obj.view()
    if kind is Kind.TENSOR:
        return obj.detach(), obj.requires_grad, tensors.state_of(obj)
    if kind is Kind.FUNCTION:
        return dict(obj.registry) if decorated.is_dispatcher(obj) else pickler.function_state(obj)
    return pickler.cell_state(obj)


def apply(obj: Any, patch: Any) -> None:
    kind = kind_of(obj)
    if kind is Kind.CONTAINER:
        _fill(obj, patch)
    elif kind is Kind.INSTANCE:
        _fill(obj, patch[0])
        _set_instance_state(obj, patch[1])
    elif kind is Kind.ARRAY:
        obj[...] = patch
    elif kind is Kind.TENSOR:
        _set_tensor(obj, *patch)
    elif kind is Kind.FUNCTION:
        (decorated.register if decorated.is_dispatcher(obj) else pickler.set_function_state)(obj, patch)
    elif kind is Kind.CELL:
        pickler.set_cell_state(obj, patch)
    else:
        for name, value in patch[0].items():
            setattr(obj, name, value)
        for name in patch[1]:
            with contextlib.suppress(AttributeError):
                delattr(obj, name)


def _named(state: Any) -> dict[str, Any]:
    """The attributes in a state that has one of pickle's usual forms."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else [state]
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


def _set_instance_state(obj: Any, state: Any) -> None:
    attributes = _named(state)
    # Only what travelled can have been deleted: an attribute that the class never pickles stays.
    for name in _named(_instance_state(obj)).keys() - attributes.keys():
        with contextlib.suppress(AttributeError, TypeError):
            object.__delattr__(obj, name)
    if hasattr(type(obj), "__setstate__"):
        if state is not None:
            obj.__setstate__(state)
    elif isinstance(state, dict):
        vars(obj).update(state)
    else:
        for name, value in attributes.items():
            object.__setattr__(obj, name, value)


def _set_tensor(tensor: Any, data: Any, learns: bool, state: Any) -> None:
    if (tensor.shape, tensor.dtype) == (data.shape, data.dtype):
        tensor.data.copy_(data)
    else:
        tensor.grad, tensor.data = None, data.to(tensor.device)
    if tensor.is_leaf:
        tensor.requires_grad_(learns)
    gradient, attributes = state
    tensors.set_state(tensor, (gradient if gradient is None else gradient.to(tensor.device), attributes))
