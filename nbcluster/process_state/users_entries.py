"""Entries that users add. The entries themselves are state too, so every worker gets them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nbcluster._imports import when_imported
from nbcluster.process_state import encoding
from nbcluster.process_state.entry import REMOVED, Entry
from nbcluster.process_state.registry import settings

_PREFIX = "the state "
_added: dict[str, tuple[str, bytes]] = {}
"""By name: its module, and its pickled functions, which are not loaded before that is."""


def add(name: str, module: str, get: Callable[[], Any], set: Callable[[Any], object]) -> None:
    functions = encoding.encode((get, set))
    if why := encoding.why_stuck(functions):
        raise TypeError(f"The functions of the state {name!r} cannot be pickled: {why}")
    _added[name] = module, functions
    _register(name, module, get, set)


def _register(name: str, module: str, get: Callable[[], Any], set: Callable[[Any], object]) -> None:
    settings.add(
        Entry(_PREFIX + name, module, lambda: {"": get()}, lambda key, value: value is REMOVED or set(value))
    )


def _load(name: str, module: str, functions: bytes, _: object) -> None:
    _register(name, module, *encoding.decode(functions))


def _set(name: str, added: tuple[str, bytes]) -> None:
    if added is not REMOVED:
        _added[name] = added
        when_imported(added[0], partial(_load, name, *added))


ENTRY = Entry("added states", "sys", lambda: _added, _set, _added.copy)
