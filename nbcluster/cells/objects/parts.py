"""Reading what objects hold directly, for many objects of one type at a time.

A reader turns objects into rows of parts. Those for the common types are compositions of built-in functions,
so that no Python code runs for each object.
"""

import copyreg
import enum
import functools
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from nbcluster.cells.objects.kinds import Kind, kind_of_type
from nbcluster.cells.pickler import cell_state
from nbcluster.values import decorated, iterators, torch_modules
from nbcluster.values.introspection import attributes, class_attribute


class Role(enum.Enum):
    """What the parts in a row are to their object."""

    ITEMS = enum.auto()
    KEYS = enum.auto()
    VALUES = enum.auto()
    NAMES = enum.auto()
    ATTRIBUTES = enum.auto()
    TRAITS = enum.auto()
    """Whatever else would change its pickle, such as its class."""


class Reader(NamedTuple):
    role: Role
    rows: Callable[[Iterable[Any]], Iterable[Collection[Any]]]
    can_change: bool = True


def _each(row: Callable[[Any], Collection[Any]]) -> Callable[[Iterable[Any]], Iterable[Collection[Any]]]:
    return functools.partial(map, row)


def items(obj: Any) -> list[Any]:
    """Of a container, a subclass of one, or a dict's keys. A subclass's own `__iter__` is not run."""
    bases: Any = (OrderedDict, dict, list, set, deque, tuple, frozenset)
    base = next(each for each in bases if issubclass(type(obj), each))
    return list(base.__iter__(obj))


def _values_in_order(mapping: Any) -> list[Any]:
    return [dict.__getitem__(mapping, key) for key in items(mapping)]


def class_attributes(cls: type) -> dict[str, Any]:
    """Without those that Python itself adds when the class is pickled or looked at."""
    made_on_demand = ("__slotnames__", "_abc_impl", "__annotations__")
    return {name: value for name, value in vars(cls).items() if name not in made_on_demand}


def _function_parts(function: Any) -> list[Any]:
    if decorated.is_dispatcher(function):
        return list(function.registry.values())
    if (original := torch_modules.original_of(function)) is not None:
        return [original]
    named = {**(function.__kwdefaults__ or {}), **vars(function)}
    return [*(function.__defaults__ or ()), *named, *named.values(), *(function.__closure__ or ())]


def _function_traits(function: Any) -> list[Any]:
    return [function.__code__, function.__name__, function.__doc__]


def _callable_parts(obj: Any) -> list[Any]:
    if isinstance(obj, functools.partial):
        return [obj.func, *obj.args, *obj.keywords, *obj.keywords.values(), *vars(obj).values()]
    return [obj.__self__, obj.__func__] if type(obj) is types.MethodType else [obj.__self__]


_ITEMS = Reader(Role.ITEMS, iter)
_DICT = [Reader(Role.KEYS, iter), Reader(Role.VALUES, _each(dict.values))]
_DICT_SUBCLASS = [Reader(Role.KEYS, _each(items)), Reader(Role.VALUES, _each(_values_in_order))]
_FACTORY = Reader(Role.TRAITS, _each(lambda obj: [obj.default_factory]))
_PARAMETRIZED = Reader(Role.TRAITS, _each(torch_modules.parametrized_names))
TYPE = Reader(Role.TRAITS, lambda objects: zip(map(type, objects)))
_FUNCTION = [Reader(Role.ITEMS, _each(_function_parts)), Reader(Role.TRAITS, _each(_function_traits))]
_SOURCES = Reader(Role.ITEMS, _each(iterators.sources), can_change=False)
_POSITION = Reader(Role.TRAITS, _each(lambda cursor: [sys.intern(str(iterators.position(cursor)))]))
"""As text that is interned, since parts are compared by identity."""
ELEMENTS = Reader(Role.ITEMS, _each(lambda array: array.ravel().tolist()), can_change=False)
"""For arrays of objects. Their hash shows whether they have changed."""


def _attribute_readers(read: Callable[[Any], dict[str, Any]]) -> list[Reader]:
    return [
        Reader(Role.NAMES, _each(read)),
        Reader(Role.ATTRIBUTES, lambda objects: map(dict.values, map(read, objects))),
    ]


def _content_readers(cls: type) -> list[Reader]:
    if issubclass(cls, dict):
        readers = _DICT if kind_of_type(cls) is Kind.CONTAINER and cls is not OrderedDict else _DICT_SUBCLASS
        return [*readers, _FACTORY] if issubclass(cls, defaultdict) else readers
    if issubclass(cls, list | set | deque):
        return [_ITEMS if kind_of_type(cls) is Kind.CONTAINER else Reader(Role.ITEMS, _each(items))]
    return []


def readers_for(cls: type) -> list[Reader]:
    """Empty for the types whose insides only their own pickling knows."""
    kind = kind_of_type(cls)
    if kind is Kind.CONTAINER:
        return _content_readers(cls)
    if kind is Kind.INSTANCE:
        has_only_a_dict = class_attribute(cls, "__dict__") and not copyreg._slotnames(cls)  # type: ignore[attr-defined]
        traits = [_PARAMETRIZED, TYPE] if torch_modules.is_parametrized(cls) else [TYPE]
        return [*_content_readers(cls), *_attribute_readers(vars if has_only_a_dict else attributes), *traits]
    if kind is Kind.WRAPPER and issubclass(cls, tuple | frozenset):
        return [Reader(Role.ITEMS, iter, can_change=False)]
    if kind is Kind.WRAPPER:
        return [Reader(Role.ITEMS, _each(_callable_parts))]
    if kind is Kind.OPAQUE and torch_modules.is_module(cls):
        return [Reader(Role.ITEMS, _each(torch_modules.shared_parts), can_change=False)]
    if kind is Kind.TENSOR:
        return [Reader(Role.ITEMS, _each(lambda tensor: [tensor.grad] if tensor.is_leaf else []))]
    if kind is Kind.CURSOR:
        return [_SOURCES, _POSITION]
    if kind is Kind.OPAQUE and iterators.is_adapter(cls):
        return [_SOURCES]
    if kind is Kind.FUNCTION:
        return _FUNCTION
    if kind is Kind.CELL:
        return [Reader(Role.ITEMS, _each(cell_state))]
    return _attribute_readers(class_attributes) if kind is Kind.CLASS else []
