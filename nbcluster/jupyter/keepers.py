"""Finding what in the notebook holds an actor's handle, down to `Out[7]`."""

import re
import sys
import traceback
import types
from collections import deque
from itertools import islice
from typing import Any

from nbcluster.api.actors import ActorHandle, ActorMethod

HISTORY_NAME = re.compile(r"_+|_\d+|_oh")
"""IPython's other names for what is in `Out`."""
_MOST_LOOKED_AT = 20_000


def _parts(path: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return [(f"{path}[{key!r:.40}]", item) for key, item in list(dict.items(value))[:1000]]
    if kind in (list, tuple, set, deque):
        return [(f"{path}[{n}]", item) for n, item in enumerate(list(islice(value, 1000)))]
    if kind.__module__ == "__main__" or kind is types.SimpleNamespace:
        return [(f"{path}.{name}", item) for name, item in dict(getattr(value, "__dict__", ())).items()]
    return []


def find(namespace: dict[str, Any], actor_id: str) -> list[str]:
    todo = deque(pair for pair in namespace.copy().items() if not HISTORY_NAME.fullmatch(pair[0]))
    for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)):
        if frame.f_locals is not frame.f_globals:
            todo += (("sys.last_traceback", value) for value in list(frame.f_locals.values()))
    found, seen = [], set()
    for _ in range(_MOST_LOOKED_AT):
        if not todo:
            break
        path, value = todo.popleft()
        if type(value) in (ActorHandle, ActorMethod):
            found += [path] * (value._actor.id == actor_id)
        elif id(value) not in seen:
            seen.add(id(value))
            todo += (part for part in _parts(path, value) if type(part[1]) not in (int, float, str))
    return list(dict.fromkeys(found))
