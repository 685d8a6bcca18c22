"""Enums that travel by value, with their members' attributes and aliases.

The arguments that a member was made from are not kept, so its class's `__new__` and `__init__` cannot be run
again. Members are made bare, and then given the attributes of the originals.
"""

import enum
from typing import Any

from nbcluster.values import skeletons
from nbcluster.values.introspection import attributes, class_attribute, native_base, set_attributes

_TABLES = ("_member_names_", "_member_map_", "_value2member_map_")
_SET_BY_ENUM = ("_name_", "_value_", "__objclass__", "_inverted_")


def reduce(cls: Any) -> tuple[Any, tuple[Any, ...]]:
    members = {name: (each._value_, _native_arguments(each)) for name, each in cls._member_map_.items()}
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    keywords = {"boundary": cls._boundary_} if vars(cls).get("_boundary_") else {}
    return _make, (type(cls), cls.__name__, cls.__bases__, body, keywords, members)


def _native_arguments(member: enum.Enum) -> tuple[Any, ...]:
    """What makes the `int`, `str` or `date` that it also is. That need not be its value."""
    base = native_base(type(member))
    if base is object:
        return ()
    if hasattr(base, "__getnewargs__"):
        return tuple(base.__getnewargs__(member))
    return (base(member),) if base.__reduce__ is object.__reduce__ else tuple(base.__reduce__(member)[1])


def _make(
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
    keywords: dict[str, Any],
    members: dict[str, tuple[Any, tuple[Any, ...]]],
) -> type:
    coming = iter(members.values())

    def next_member(cls: type, *_: Any) -> Any:
        value, arguments = next(coming)
        base = native_base(cls)
        member = base.__new__(cls, *arguments)
        if base.__init__ is not object.__init__:
            base.__init__(member, *arguments)
        vars(member)["_value_"] = value
        return member

    maker = skeletons.library_metaclass(metaclass)
    names = maker.__prepare__(name, bases)
    stand_ins = {"__new__": next_member, "__init__": lambda *_: None} if members else {}
    for key, value in {**body, **stand_ins, **dict.fromkeys(members, 0)}.items():
        names[key] = value
    cls: type = maker.__new__(metaclass, name, bases, names, **keywords)
    for key in ("__init__", "__new_member__") if members else ():
        if key in vars(cls):
            type.__delattr__(cls, key)
    return cls


def without_members(cls: Any, own: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in own.items() if name not in cls._member_map_ and name not in _TABLES}


def state_of(cls: Any) -> tuple[dict[str, dict[str, Any]], list[tuple[Any, str]]]:
    """Each member's attributes, and the further values that find a member."""
    own = {
        name: {key: value for key, value in attributes(member).items() if key not in _SET_BY_ENUM}
        for name, member in cls._member_map_.items()
    }
    by_value = cls._value2member_map_.items()
    return own, [(key, each._name_) for key, each in by_value if _is_named(each) and key is not each._value_]


def set_state(cls: Any, state: tuple[dict[str, dict[str, Any]], list[tuple[Any, str]]]) -> None:
    own, by_value = state
    for name, values in own.items():
        set_attributes(_member(cls, name), values)
    cls._value2member_map_.update((value, _member(cls, name)) for value, name in by_value)


def _is_named(member: enum.Enum) -> bool:
    """A combination of flags is not."""
    return class_attribute(type(member), "_member_map_").get(vars(member).get("_name_")) is member


def reduce_member(member: enum.Enum) -> Any:
    """By name, as the copy of a value need not equal it."""
    if skeletons.is_importable(type(member)) or not _is_named(member):
        return NotImplemented
    return _member, (type(member), member._name_)


def _member(cls: Any, name: str) -> Any:
    return cls._member_map_[name]
