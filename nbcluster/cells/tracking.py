"""The mutable objects inside a value. Both ends number them alike, so that each keeps its identity."""

import copyreg
import enum
import functools
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable, Mapping
from typing import Any

import xxhash

from nbcluster.cells.pickler import cell_state
from nbcluster.values import tensors
from nbcluster.values.pickling import ATOMS


class Kind(enum.Enum):
    CONSTANT = enum.auto()
    WRAPPER = enum.auto()
    """Cannot change, but holds what can: a tuple, a bound method."""
    CONTAINER = enum.auto()
    INSTANCE = enum.auto()
    FUNCTION = enum.auto()
    CELL = enum.auto()
    CLASS = enum.auto()
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    TABLE = enum.auto()
    """A pandas object. It shares memory with others that must not see a write, so it is replaced whole."""
    OPAQUE = enum.auto()
    """Can change, in ways that only its own pickling knows. It is replaced whole."""


_CONTAINERS = (list, dict, set, deque, bytearray, OrderedDict, defaultdict, Counter)
_WRAPPERS = (tuple, frozenset, types.MethodType, types.BuiltinFunctionType, functools.partial)
_CONSTANTS = (types.ModuleType, types.CodeType, enum.Enum, property)
_BY_NAME = (
    "torch.dtype",
    "numpy.ufunc",
    "numpy._ArrayFunctionDispatcher",
    "logging.",
    "typing.",
    "nbcluster.",
)
_PLAIN_MAKERS = (object.__new__, list.__new__, dict.__new__)


def _is_plain(kind: Any) -> bool:
    """Whether it pickles as an empty instance and a state, so that a state can be written into it."""
    return kind is types.SimpleNamespace or (
        kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and (kind.__new__ in _PLAIN_MAKERS or isinstance(kind.__new__, types.FunctionType))
        and not issubclass(kind, (int, float, str, bytes, frozenset))
        and not hasattr(kind, "__getnewargs__")
        and not hasattr(kind, "__getnewargs_ex__")
        and kind not in copyreg.dispatch_table
    )


@functools.lru_cache(maxsize=256)
def _kind_of_type(kind: Any) -> Kind:
    name = f"{kind.__module__}.{kind.__name__}"
    if kind in _CONTAINERS:
        return Kind.CONTAINER
    if issubclass(kind, _WRAPPERS):
        return Kind.WRAPPER
    if kind in ATOMS or issubclass(kind, _CONSTANTS) or name.startswith(_BY_NAME):
        return Kind.CONSTANT
    if issubclass(kind, type):
        return Kind.CLASS
    if kind in (types.FunctionType, types.CellType):
        return Kind.FUNCTION if kind is types.FunctionType else Kind.CELL
    if name in ("numpy.ndarray", "numpy.memmap"):
        return Kind.ARRAY
    if kind in tensors.plain_types(sys.modules.get("torch")):
        return Kind.TENSOR
    if name.startswith("pandas.") and kind.__name__ in ("DataFrame", "Series"):
        return Kind.TABLE
    if _is_plain(kind) and not name.startswith(("pandas.", "matplotlib.", "mpl_toolkits.")):
        return Kind.INSTANCE
    hashes_by_value = kind.__hash__ not in (None, object.__hash__) and kind.__module__ != "__main__"
    return Kind.CONSTANT if hashes_by_value or name.endswith("Index") else Kind.OPAQUE


def kind_of(obj: Any) -> Kind:
    cls: Any = type(obj)
    kind = _kind_of_type(cls)
    if kind is Kind.FUNCTION:
        return kind if obj.__globals__.get("__name__") == "__main__" or obj.__closure__ else Kind.CONSTANT
    if kind is Kind.CLASS:
        return kind if obj.__module__ == "__main__" and not issubclass(obj, enum.Enum) else Kind.CONSTANT
    if kind is Kind.ARRAY and obj.dtype.hasobject:
        return Kind.OPAQUE
    return kind


def is_holder(obj: Any) -> bool:
    return kind_of(obj) in (Kind.CONTAINER, Kind.INSTANCE)


def _attributes(obj: Any) -> list[tuple[str, Any]]:
    found = dict(getattr(obj, "__dict__", ()))
    if hasattr(type(obj), "__slots__"):
        slots = copyreg._slotnames(type(obj))  # type: ignore[attr-defined]
        found.update((name, getattr(obj, name)) for name in slots if hasattr(obj, name))
    return sorted(found.items(), key=lambda pair: str(pair[0]))


def _items(obj: Any) -> Iterable[Any]:
    if isinstance(obj, dict):
        return [*dict.keys(obj), *dict.values(obj)]
    return obj if isinstance(obj, list | tuple | set | deque) else ()


def _parts(obj: Any, kind: Kind) -> Iterable[Any]:
    if kind is Kind.CONTAINER:
        return _items(obj)
    if kind is Kind.INSTANCE:
        return [type(obj), *_items(obj), *(value for _, value in _attributes(obj))]
    if kind is Kind.WRAPPER:
        if isinstance(obj, functools.partial):
            return [obj.func, *obj.args, *obj.keywords.values()]
        return obj if isinstance(obj, tuple | frozenset) else [obj.__self__]
    if kind is Kind.FUNCTION:
        defaults = [*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values()]
        return [*defaults, *vars(obj).values(), *(obj.__closure__ or ())]
    if kind is Kind.CELL:
        return cell_state(obj)
    if kind is Kind.CLASS:
        data = (value for name, value in _attributes(obj) if not name.startswith(("__", "_abc_", "_field")))
        return [*obj.__bases__, *(value for value in data if not hasattr(value, "__get__"))]
    return obj.flat if kind is Kind.OPAQUE and type(obj).__name__ == "ndarray" else ()


def walk(roots: Iterable[Any], within: Container[int] | None, most: int = sys.maxsize) -> list[Any]:
    """Every mutable object that the roots lead to, holders before what they hold.

    `within` is a pickler's memo. It keeps out what a class leaves out of its pickle.
    """
    found, todo = [], deque(roots)
    seen: set[int] = set()
    while todo and len(seen) < most:
        obj = todo.popleft()
        key = id(obj)
        if type(obj) in ATOMS or key in seen or (within is not None and key not in within):
            continue
        seen.add(key)
        kind = kind_of(obj)
        if kind is not Kind.CONSTANT:
            if kind is not Kind.WRAPPER:
                found.append(obj)
            parts = _parts(obj, kind)
            if kind is not Kind.CONTAINER or not ATOMS.issuperset(map(type, parts)):
                todo.extend(parts)
    return found


def outline(tracked: list[Any], memo: Mapping[int, Any]) -> bytes | None:
    """Equal for two walks only if they line up, object by object.

    None if they went through a set of mutable objects, whose order differs between processes.
    """
    if any(isinstance(obj, set | frozenset) and len(obj) > 1 and walk(obj, memo) for obj in memo.values()):
        return None
    summary, numbers = xxhash.xxh3_128(), {id(obj): number for number, obj in enumerate(tracked)}
    for obj in tracked:
        kind = kind_of(obj)
        attributes = _attributes(obj) if kind is Kind.INSTANCE else []
        names = [(name, numbers[id(value)]) for name, value in attributes if id(value) in numbers]
        size = len(obj) if kind is Kind.CONTAINER else tuple(obj.shape) if kind is Kind.ARRAY else 0
        summary.update(repr((type(obj).__qualname__, names, size)).encode())
    return summary.digest()
