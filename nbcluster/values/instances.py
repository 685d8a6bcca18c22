"""Instances whose class has a `__getattr__`.

Pickle asks an instance for `__setstate__` while it is still empty. A `__getattr__` that passes the question
on to an attribute then calls itself without end, as does that of an unfinished pydantic model's validator.
"""

import copyreg
from typing import Any

from nbcluster.values.introspection import (
    attributes,
    class_attribute,
    native_base,
    overrides,
    pickles_by_default,
    set_attributes,
)


def needs_care(cls: type) -> bool:
    return (
        class_attribute(cls, "__getattr__") is not None
        and not overrides(cls, "__setstate__")
        and native_base(cls) in (object, dict, list)
        and pickles_by_default(cls)
    )


def reduce(obj: Any) -> Any:
    cls = type(obj)
    if not needs_care(cls):  # The class has been changed.
        return NotImplemented
    state = class_attribute(cls, "__getstate__")(obj) if overrides(cls, "__getstate__") else attributes(obj)
    items = iter(obj) if issubclass(cls, list) else None
    pairs = iter(cls.items(obj)) if issubclass(cls, dict) else None
    return copyreg.__newobj__, (cls,), state or None, items, pairs, _set_state  # type: ignore[attr-defined]


def _set_state(obj: Any, state: Any) -> None:
    """It is a dict, or a pair of them of which the second is for slots."""
    for part in state if isinstance(state, tuple) else [state]:
        set_attributes(obj, part or {})
