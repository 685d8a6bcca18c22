"""The notebook's code that using a value may run."""

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbcluster.cells import reads, tracking
from nbcluster.cells.pickler import Namespace

_MOST_LOOKED_AT = 2_000


def code_in(value: Any, namespace: Namespace) -> Iterator[types.CodeType]:
    """That of the functions in it, and of the methods of its classes, if their globals are the namespace."""
    if value is namespace.get("get_ipython"):
        return  # Every magic reads it, and through the shell it leads to the whole namespace.
    todo = [value, *tracking.walk([value], None, _MOST_LOOKED_AT)]
    for obj in todo:
        if isinstance(obj, types.FunctionType):
            if obj.__globals__ is namespace:
                yield obj.__code__
        elif isinstance(obj, type):
            members = (
                each for base in obj.__mro__ if base.__module__ == "__main__" for each in vars(base).values()
            )
            todo += (member for member in members if not isinstance(member, type))
        elif isinstance(obj, property):
            todo += [obj.fget, obj.fset]
        elif isinstance(obj, functools.cached_property):
            todo.append(obj.func)
        elif isinstance(obj, types.MethodType | staticmethod | classmethod):
            todo.append(obj.__func__)
        elif callable(obj) and "__wrapped__" in getattr(obj, "__dict__", ()):
            todo.append(obj.__wrapped__)


def names(start: Iterable[str], view: Namespace, namespace: Namespace) -> tuple[set[str], set[str]]:
    """The globals that reading these names may lead to reading, and to assigning.

    `view` has the values, and `namespace` is the globals of the code in them.
    """
    todo = list(start)
    assigned: set[str] = set()
    for name in todo:
        for code in code_in(view.get(name), namespace):
            todo += reads.names_in(code)[0].difference(todo)
            assigned |= reads.globals_assigned_in(code)
    return set(todo), assigned
