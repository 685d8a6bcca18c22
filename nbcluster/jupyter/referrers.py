"""Finding what in the notebook holds an actor's handle, down to `Out[7]`."""

import re
import sys
import traceback
import types
from collections import deque
from itertools import islice
from typing import Any

from nbcluster.api.actors import ActorHandle, ActorMethod
from nbcluster.values.introspection import class_attribute, module_name
from nbcluster.values.pickling import ATOMS

_HISTORY_NAME = re.compile(r"_+|_\d+|_oh")
"""IPython's other names for what is in `Out`."""
_MOST_LOOKED_AT = 20_000


def _parts(path: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return [(f"{path}[{_shown(key)}]", item) for key, item in list(dict.items(value))[:1000]]
    if kind in (list, tuple, set, deque):
        return [(f"{path}[{n}]", item) for n, item in enumerate(list(islice(value, 1000)))]
    if module_name(kind) == "__main__" or kind is types.SimpleNamespace:
        slot = class_attribute(kind, "__dict__")
        if type(slot) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            return [(f"{path}.{name}", item) for name, item in dict(slot.__get__(value)).items()]
    return []


def _shown(key: Any) -> str:
    """Another key's `repr` would be the user's code."""
    return f"{key!r:.40}" if type(key) in ATOMS else "..."


def find(namespace: dict[str, Any], actor_id: str) -> list[str]:
    todo = deque(pair for pair in namespace.copy().items() if not _HISTORY_NAME.fullmatch(pair[0]))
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
