"""The notebook's code that using a value may run, and the globals of that code."""

import types
from collections.abc import Iterable, Mapping
from typing import Any

from nbcluster.cells.analysis import reads
from nbcluster.cells.objects import referents

_MOST_LOOKED_AT = 5_000


def code_in(value: Any, namespace: Mapping[str, Any]) -> list[types.CodeType]:
    """That of the functions in it, and of the methods of its classes, if their globals are the namespace."""
    objects = referents.reachable([value], _MOST_LOOKED_AT, classes=True).values()
    return [
        obj.__code__ for obj in objects if type(obj) is types.FunctionType and obj.__globals__ is namespace
    ]


def globals_used(
    start: Iterable[str], view: Mapping[str, Any], namespace: Mapping[str, Any]
) -> tuple[set[str], set[str]]:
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
