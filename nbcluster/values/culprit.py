"""Finding the path to the object that stops a value from being pickled, such as `trainer.logger.lock`."""

import time
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from nbcluster.values.bytecode import global_names
from nbcluster.values.introspection import attributes


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((f"{path}[{key!r:.40}]", item) for key, item in dict.items(value))
        yield from ((f"a key of {path}", key) for key in dict.keys(value))
    elif issubclass(kind, list | tuple | set | frozenset | deque):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif kind is types.FunctionType:
        names = value.__globals__
        yield from ((name, names[name]) for name in global_names(value.__code__) if name in names)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield name, cell.cell_contents
        yield f"{path}.__defaults__", value.__defaults__
    elif kind is types.MethodType:
        yield f"{path}.__self__", value.__self__
    elif not issubclass(kind, types.ModuleType):
        own = vars(value) if issubclass(kind, type) else attributes(value)
        hidden = ("__dict__", "__weakref__", "_abc_impl")
        yield from ((f"{path}.{name}", item) for name, item in own.items() if name not in hidden)
        if not issubclass(kind, type):
            yield kind.__name__, kind


def find(roots: dict[str, Any], dump: Callable[[Any], None]) -> tuple[str, str]:
    """The path and type of the innermost object that `dump` fails on. It gives up after two seconds."""
    deadline = time.monotonic() + 2
    seen: dict[int, Any] = {}

    def fails(value: Any) -> bool:
        if (
            id(value) in seen
            or value is None
            or type(value) in (int, float, str)
            or time.monotonic() > deadline
        ):
            return False
        seen[id(value)] = value
        try:
            dump(value)
        except Exception:
            return True
        return False

    def search(parts: Iterator[tuple[str, Any]], depth: int) -> tuple[str, Any] | None:
        """Prefers a leaf: in a cycle, a part may fail only because it leads back to the whole."""
        fallback = None
        for path, value in parts:
            if fails(value):
                inner = list(_parts(path, value)) if depth < 50 else []
                leads_back = any(id(item) in trail for _, item in inner)
                trail.add(id(value))
                if found := search(iter(inner), depth + 1):
                    return found
                if not leads_back:
                    return path, value
                fallback = fallback or (path, value)
        return fallback if depth == 0 else None

    trail: set[int] = set()
    path, value = search(iter(roots.items()), 0) or next(iter(roots.items()))
    kind = type(value)
    return (
        path,
        kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}",
    )
