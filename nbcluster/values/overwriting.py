"""Making an object equal to another of its class, so that all who hold it see the change.

Pickle can only make new objects. What has its whole state in its attributes, or in what its `__setstate__`
takes, can be given another's. For the common types of C there is a table.
"""

import array
import io
import types
from collections import deque
from collections.abc import Callable
from typing import Any

from nbcluster.values.introspection import attributes, class_attribute, full_name

Writer = Callable[[Any, Any], object]
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def _items(obj: Any, other: Any) -> None:
    obj.clear()
    (obj.update if isinstance(obj, dict | set) else obj.extend)(other)


def _slice(obj: Any, other: Any) -> None:
    obj[:] = other


def _elements(obj: Any, other: Any) -> None:
    plain: Any = next(base for base in type(obj).__mro__ if full_name(base) == "numpy.ndarray")
    if obj.shape != other.shape:
        plain.shape.__set__(obj, other.shape)
    plain.view(obj, plain)[...] = plain.view(other, plain)


def _pickled_state(obj: Any, other: Any) -> None:
    obj.__setstate__(other.__reduce_ex__(2)[2])


def _file_contents(obj: Any, other: Any) -> None:
    obj.seek(0)
    obj.truncate()
    obj.write(other.getvalue())
    obj.seek(other.tell())


def _bit_generator(obj: Any, other: Any) -> None:
    obj.state = other.state
    if hasattr(seeds := obj.seed_seq, "n_children_spawned"):
        seeds.spawn(max(0, other.seed_seq.n_children_spawned - seeds.n_children_spawned))


def _tensor(obj: Any, other: Any) -> None:
    obj.data.copy_(other.data)


_WRITERS: dict[str, Writer] = {
    **dict.fromkeys(map(full_name, (dict, list, set, deque, bytearray)), _items),
    "collections.OrderedDict": _items,
    "collections.defaultdict": _items,
    full_name(array.array): _slice,
    full_name(io.BytesIO): _file_contents,
    full_name(io.StringIO): _file_contents,
    full_name(types.SimpleNamespace): lambda obj, other: None,
    "_random.Random": lambda obj, other: obj.setstate(other.getstate()),
    "builtins.object": lambda obj, other: None,
    "numpy.ndarray": _elements,
    "numpy.random._generator.Generator": lambda obj, other: _bit_generator(
        obj.bit_generator, other.bit_generator
    ),
    "numpy.random.bit_generator.BitGenerator": _bit_generator,
    "numpy.random.mtrand.RandomState": lambda obj, other: obj.set_state(other.get_state(legacy=False)),
    "polars._plr.PyDataFrame": _pickled_state,
    "torch._C.Generator": lambda obj, other: obj.set_state(other.get_state()),
    "torch._C.TensorBase": _tensor,
}


def _is_written_in_python(cls: type) -> bool:
    """Whether it adds nothing to its base's instances but attributes."""
    if not cls.__flags__ & _HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE:
        return False
    return not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType) and not isinstance(
        vars(cls).get("__init__"), types.WrapperDescriptorType
    )


def _writer_for(cls: type) -> Writer | None:
    for base in cls.__mro__:
        if writer := _WRITERS.get(full_name(base)):
            if base is not object or all(map(_is_written_in_python, cls.__mro__[:-1])):
                return writer
    return None


def can_overwrite(cls: type) -> bool:
    return _writer_for(cls) is not None


def overwrite(obj: Any, other: Any) -> None:
    """`other` gives up its parts, and must not be used again."""
    writer = _writer_for(type(obj))
    if writer is None or type(obj) is not type(other):
        raise TypeError(f"a {type(other).__name__} cannot be written into a {type(obj).__name__}")
    writer(obj, other)
    theirs = attributes(other)
    for name in attributes(obj).keys() - theirs.keys():
        object.__delattr__(obj, name)
    own = object.__getattribute__(obj, "__dict__") if class_attribute(type(obj), "__dict__") else {}
    for name, value in theirs.items():
        if isinstance(class_attribute(type(obj), name), types.MemberDescriptorType):
            object.__setattr__(obj, name, value)
        else:
            own[name] = value
