"""Pickling an object's contents although the other side has the object itself."""

import copyreg
from collections.abc import Callable
from typing import Any


class ByValue:
    """It loads as a new object, which shares no memory. What is inside may still refer to the original."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def reduce(self, reducer_override: Callable[[Any], Any]) -> tuple[Any, ...]:
        reduced = reducer_override(self.obj)
        if reduced is NotImplemented:
            registered = copyreg.dispatch_table.get(type(self.obj))
            reduced = registered(self.obj) if registered else self.obj.__reduce_ex__(5)
        if isinstance(reduced, str):  # It travels by name, so it has no contents.
            return type(None), ()
        make, arguments, *rest = reduced
        return _call, (make, arguments), *rest  # pickle would expect `__newobj__` to make a `ByValue`.


def _call(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return make(*arguments)
