"""Reading a class or an instance without running any code of the class or of its metaclass."""

import copyreg
import types
from collections.abc import Callable
from typing import Any, TypeVar

own_attributes = vars(type)["__dict__"].__get__
bases_in_order = vars(type)["__mro__"].__get__
_module = vars(type)["__module__"].__get__
_flags = vars(type)["__flags__"].__get__
class_name = vars(type)["__name__"].__get__
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MOST_REMEMBERED = 2_000
T = TypeVar("T")


def cached_by_class(find: Callable[[type], T]) -> Callable[[type], T]:
    """Like `functools.cache`, but by id, as hashing a class can run its metaclass's code."""
    remembered: dict[int, tuple[type, T]] = {}

    def cached(cls: type) -> T:
        known = remembered.get(id(cls))
        if known is None:
            if len(remembered) >= _MOST_REMEMBERED:
                remembered.clear()
            known = remembered[id(cls)] = cls, find(cls)
        return known[1]

    return cached


def class_attribute(cls: type, name: str) -> Any:
    """What the class or one of its bases defines under that name, or None."""
    for base in bases_in_order(cls):
        attributes = own_attributes(base)
        if name in attributes:
            return attributes[name]
    return None


def derives_from(cls: type, *names: str) -> bool:
    """Whether it or one of its bases has one of these full names, for classes that we do not import."""
    return any(full_name(base) in names for base in bases_in_order(cls))


def overrides(cls: type, *names: str) -> bool:
    """Whether it has any of these other than as `object` has them."""
    return any(class_attribute(cls, name) is not class_attribute(object, name) for name in names)


def pickles_by_default(cls: type) -> bool:
    hooks = ("__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
    return not overrides(cls, *hooks) and not any(cls is each for each in list(copyreg.dispatch_table))


def is_mutable(cls: type) -> bool:
    """Whether its attributes can be set, as those of most classes that are written in C cannot."""
    return bool(_flags(cls) & _HEAP_TYPE and not _flags(cls) & _IMMUTABLE_TYPE)


def native_base(cls: type) -> Any:
    """The class written in C that allocates its instances, such as `object` or `dict`."""
    base: Any = cls
    while is_mutable(base) and type(own_attributes(base).get("__new__")) is not types.BuiltinFunctionType:
        base = base.__base__
    return base


def has_only_attributes(cls: type) -> bool:
    """Whether `attributes` gives all that an instance has."""
    return native_base(cls) is object


def attributes(obj: Any) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    found = dict(object.__getattribute__(obj, "__dict__")) if class_attribute(type(obj), "__dict__") else {}
    for name in copyreg._slotnames(type(obj)):  # type: ignore[attr-defined]
        try:
            found[name] = object.__getattribute__(obj, name)
        except AttributeError:
            continue
    return found


def set_attributes(obj: Any, values: dict[str, Any]) -> None:
    """The reverse of `attributes`."""
    for name, value in values.items():
        slot = class_attribute(type(obj), name)
        if type(slot) is types.MemberDescriptorType:
            slot.__set__(obj, value)
        else:
            object.__getattribute__(obj, "__dict__")[name] = value


def module_name(cls: type) -> str:
    try:
        module = _module(cls)
    except AttributeError:  # It was made by `type()` in code that belongs to no module.
        return ""
    return module if type(module) is str else ""


def full_name(cls: type) -> str:
    return f"{module_name(cls)}.{class_name(cls)}"
