"""Sorting objects by how they can change, and so by how a change travels.

Only an object's type is looked at, and only through the dictionaries of its classes. `isinstance` and
`hasattr` would run the user's code, and raise on a weak proxy whose object has gone.
"""

import copyreg
import enum
import functools
import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from nbcluster.values import iterators, tensors, torch_modules
from nbcluster.values.introspection import cached_by_class, class_attribute, full_name
from nbcluster.values.pickling import ATOMS


class Kind(enum.Enum):
    CONSTANT = enum.auto()
    """Never changes, or travels by name: a number, a module, a logger."""
    WRAPPER = enum.auto()
    """Cannot change, but holds what can: a tuple, a bound method."""
    CONTAINER = enum.auto()
    INSTANCE = enum.auto()
    FUNCTION = enum.auto()
    CELL = enum.auto()
    """A variable of a closure."""
    CURSOR = enum.auto()
    """An iterator over a built-in container."""
    CLASS = enum.auto()
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    TABLE = enum.auto()
    """A pandas object. It shares memory with others that must not see a write, so it gets all new blocks."""
    OPAQUE = enum.auto()
    """Can change, in ways that only its own pickling knows. Most can be given a copy's whole state."""
    VALUE = enum.auto()
    """As opaque, but compared by value, like a timestamp, so a copy serves as well as the object itself."""


HOLDERS = frozenset({Kind.CONTAINER, Kind.INSTANCE})
"""What a function that is handed it is likely to change."""
DATA = frozenset({Kind.ARRAY, Kind.TENSOR, Kind.TABLE})
MUTABLE = HOLDERS | DATA | {Kind.CELL, Kind.CURSOR, Kind.OPAQUE}
"""Variables that share an object of these kinds must travel together."""
PATCHABLE = HOLDERS | {Kind.FUNCTION, Kind.CELL, Kind.CURSOR, Kind.CLASS, Kind.ARRAY, Kind.TENSOR}
"""A change to these can be written into the original object."""

_CONTAINERS = frozenset(map(id, (list, dict, set, deque, bytearray, OrderedDict, defaultdict, Counter)))
_ATOMS = frozenset(map(id, (*ATOMS, range, type(...), type(NotImplemented))))
_CALLABLE_WRAPPERS = (types.MethodType, types.BuiltinFunctionType, functools.partial)
_CONSTANTS = (types.ModuleType, types.CodeType, enum.Enum, property)
_CONSTANT_NAMES = (
    "datetime.",
    "decimal.Decimal",
    "fractions.Fraction",
    "logging.",
    "nbcluster.api.actors.ActorHandle",
    "nbcluster.api.actors.ActorMethod",
    "nbcluster.api.groups.",
    "nbcluster.cells.pickler.",
    "nbcluster.client.",
    "numpy._ArrayFunctionDispatcher",
    "numpy.bool",
    "numpy.datetime64",
    "numpy.dtype",
    "numpy.float",
    "numpy.int",
    "numpy.str_",
    "numpy.ufunc",
    "numpy.uint",
    "pathlib.",
    "re.Pattern",
    "torch.dtype",
    "typing.",
    "uuid.UUID",
)
_BY_NAME = {
    "numpy.ndarray": Kind.ARRAY,
    "numpy.memmap": Kind.ARRAY,
    "torch.Tensor": Kind.TENSOR,
    "torch.nn.parameter.Parameter": Kind.TENSOR,
    "builtins.function": Kind.FUNCTION,
    "builtins.cell": Kind.CELL,
}
_PLAIN_MAKERS = (object.__new__, list.__new__, dict.__new__)


def kind_of(obj: Any) -> Kind:
    kind = kind_of_type(type(obj))
    if kind is Kind.ARRAY and obj.dtype.hasobject:
        return Kind.OPAQUE
    if kind is Kind.FUNCTION and torch_modules.original_of(obj) is not None:
        return Kind.WRAPPER
    return kind


def is_notebook_class(obj: Any) -> bool:
    return issubclass(type(obj), type) and full_name(obj).startswith("__main__.")


def is_code(obj: Any) -> bool:
    return issubclass(type(obj), (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type))


def loads_as_it_is(cls: type) -> bool:
    """Whether unpickling one surely runs no code of its class, which could give it new parts."""
    kind = kind_of_type(cls)
    if kind is not Kind.INSTANCE:
        return kind not in (Kind.CURSOR, Kind.CLASS, Kind.TABLE, Kind.OPAQUE, Kind.VALUE)
    hooks = ("__getstate__", "__setstate__", "__setattr__")
    has_hooks = any(class_attribute(cls, name) is not class_attribute(object, name) for name in hooks)
    return cls is types.SimpleNamespace or not has_hooks


@cached_by_class
def kind_of_type(cls: type) -> Kind:
    name = full_name(cls)
    if id(cls) in _CONTAINERS:
        return Kind.CONTAINER
    if id(cls) in _ATOMS or issubclass(cls, _CONSTANTS) or name.startswith(_CONSTANT_NAMES):
        return Kind.CONSTANT
    if issubclass(cls, type):
        return Kind.CLASS
    if iterators.is_cursor(cls):
        return Kind.CURSOR
    if name in _BY_NAME:
        return _BY_NAME[name]
    if issubclass(cls, _CALLABLE_WRAPPERS) or _is_bare_tuple(cls):
        return Kind.WRAPPER
    if name.startswith("pandas.") and name.endswith((".DataFrame", ".Series")):
        return Kind.TABLE
    if name.startswith("nbcluster.") or (name.startswith("pandas.") and name.endswith("Index")):
        return Kind.VALUE
    if torch_modules.is_script(cls) or tensors.is_subclass(cls):
        return Kind.OPAQUE
    if is_plain(cls) and not name.startswith(("pandas.", "matplotlib.", "mpl_toolkits.")):
        return Kind.INSTANCE
    hashing = class_attribute(cls, "__hash__")
    hashes_by_value = hashing is not None and hashing is not object.__hash__
    return Kind.VALUE if hashes_by_value and not name.startswith("__main__.") else Kind.OPAQUE


def _is_bare_tuple(cls: type) -> bool:
    """Whether its items are all that it has."""
    return issubclass(cls, tuple | frozenset) and class_attribute(cls, "__dict__") is None


def is_plain(cls: type) -> bool:
    """Whether it pickles as an empty instance and a state, so that a state can be written into it."""
    if cls is types.SimpleNamespace:
        return True
    maker = class_attribute(cls, "__new__")
    return (
        class_attribute(cls, "__reduce_ex__") is object.__reduce_ex__
        and class_attribute(cls, "__reduce__") is object.__reduce__
        and (type(maker) is staticmethod or any(maker is each for each in _PLAIN_MAKERS))
        and not issubclass(cls, (int, float, str, bytes, tuple, frozenset))
        and class_attribute(cls, "__getnewargs__") is None
        and class_attribute(cls, "__getnewargs_ex__") is None
        and not any(cls is each for each in list(copyreg.dispatch_table))
    )
