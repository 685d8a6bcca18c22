"""Letting users' own process state travel."""

from collections.abc import Callable
from typing import Any

from nbcluster.process_state import users_entries


def add_state(
    name: str, get: Callable[[], Any], set: Callable[[Any], object], *, module: str | None = None
) -> None:
    """Make a library's setting travel as seeds and options do: to all work, and back from cells.

        nbc.add_state("precision", lambda: mpmath.mp.dps, lambda dps: setattr(mpmath.mp, "dps", dps))

    `get` returns a small value that can be pickled, and is called for each cell and task. `set` takes it.
    With `module`, neither is loaded or called in a process until that imports this module. Adding a name
    again replaces it.
    """
    if not isinstance(name, str) or not isinstance(module, str | None):
        raise TypeError("add_state takes its name and its module as text, as in module='mpmath'.")
    if not (callable(get) and callable(set)):
        raise TypeError("add_state needs two functions: `get` returns the state, and `set` takes it.")
    users_entries.add(name, module or "sys", get, set)
