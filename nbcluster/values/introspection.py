"""Reading a class or an instance without running any code of the class or of its metaclass."""

import copyreg
from typing import Any

_own_attributes = vars(type)["__dict__"].__get__
_bases_in_order = vars(type)["__mro__"].__get__
_module = vars(type)["__module__"].__get__
class_name = vars(type)["__name__"].__get__


def class_attribute(cls: type, name: str) -> Any:
    """What the class or one of its bases defines under that name, or None."""
    for base in _bases_in_order(cls):
        attributes = _own_attributes(base)
        if name in attributes:
            return attributes[name]
    return None


def attributes(obj: Any) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    found = dict(object.__getattribute__(obj, "__dict__")) if class_attribute(type(obj), "__dict__") else {}
    for name in copyreg._slotnames(type(obj)):  # type: ignore[attr-defined]
        try:
            found[name] = object.__getattribute__(obj, name)
        except AttributeError:
            continue
    return found


def module_name(cls: type) -> str:
    try:
        module = _module(cls)
    except AttributeError:  # It was made by `type()` in code that belongs to no module.
        return ""
    return module if type(module) is str else ""


def full_name(cls: type) -> str:
    return f"{module_name(cls)}.{class_name(cls)}"
