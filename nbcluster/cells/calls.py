"""The notebook's code that using a value may run, and the globals of that code."""

import types
from collections.abc import Iterable, Mapping
from typing import Any

from nbcluster.cells.analysis.mentions import Mentions, globals_assigned_in, mentions_of
from nbcluster.cells.objects import referents

_MOST_LOOKED_AT = 5_000


def code_in(value: Any, namespace: Mapping[str, Any]) -> list[types.CodeType]:
    """That of the functions in it, and of the methods of its classes, if their globals are the namespace."""
    objects = referents.reachable([value], _MOST_LOOKED_AT, classes=True).values()
    return [
        obj.__code__ for obj in objects if type(obj) is types.FunctionType and obj.__globals__ is namespace
    ]


def follow(
    start: Iterable[str], view: Mapping[str, Any], namespace: Mapping[str, Any]
) -> tuple[Mentions, set[str]]:
    """These names with all that the code which they lead to mentions, and the globals that it may assign.

    `view` has the values, and `namespace` is the globals of the code in them.
    """
    todo = list(start)
    found, assigned = Mentions(set(todo)), set()
    for name in todo:
        for code in code_in(view.get(name), namespace):
            todo += mentions_of(code).names - found.names
            found.add(mentions_of(code))
            assigned |= globals_assigned_in(code)
    return found, assigned
