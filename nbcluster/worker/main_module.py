"""A worker's `__main__`, in which plain pickle looks up a notebook's functions and classes.

They arrive by value, so without this `torch.save(model)` and `multiprocessing.Pool` would fail in a task.
"""

import types
from collections.abc import Callable
from typing import Any

from nbcluster.values import classes


def make(running: Callable[[], Any]) -> types.ModuleType:
    """`running` gives a task's function or an actor's method. Cells have their names in the module itself."""

    class Main(types.ModuleType):
        @property
        def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
            """pydantic and `typing.get_type_hints` look here for what a class's quoted annotations name."""
            own: dict[str, Any] = super().__dict__
            return classes.annotated | own if classes.annotated and running() else own

        def __getattr__(self, name: str) -> Any:
            function = None if name.startswith("__") else running()
            function = vars(function).get("__init__", function) if isinstance(function, type) else function
            found = function and getattr(function, "__globals__", {}).get(name)
            if isinstance(found, type | types.FunctionType) or (
                found := function and classes.latest.get(name)
            ):
                return found
            raise AttributeError(f"module '__main__' has no attribute {name!r}")

    return Main("__main__")
