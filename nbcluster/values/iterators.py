"""Built-in iterators: what they iterate over, and moving one to where its copy has got to."""

import contextlib
import gc
import itertools
import operator
from collections import OrderedDict, deque
from typing import Any

from nbcluster.values.introspection import class_attribute, module_name

_OVER_LISTS: tuple[type, ...] = (type(iter([])), type(reversed([])))
_VIEWS: tuple[Any, ...] = ({}.keys(), {}.values(), {}.items())
_SOURCES: tuple[Any, ...] = ((), "", "é", b"", range(0), set(), OrderedDict(), *_VIEWS)
_CURSORS = frozenset(map(id, (*_OVER_LISTS, *map(type, (*map(iter, _SOURCES), *map(reversed, _VIEWS))))))
_ADAPTERS = frozenset(map(id, (enumerate, filter, map, reversed, zip)))

Position = tuple[int | None, int]
"""The index in a list, which may grow, and the number of items left."""


def is_cursor(cls: type) -> bool:
    """Whether it is only a position in a built-in container, so that advancing it runs no other code."""
    return id(cls) in _CURSORS


def is_adapter(cls: type) -> bool:
    """Whether it draws on other iterators, as `zip` does."""
    return id(cls) in _ADAPTERS or module_name(cls) == "itertools"


def sources(iterator: Any) -> list[Any]:
    """The containers and iterators that a cursor or an adapter draws on."""
    cls = type(iterator)
    if id(cls) in _ADAPTERS:
        return list(iterator.__reduce__()[1])
    held = gc.get_referents(iterator)
    if is_adapter(cls):
        return [each for each in held if class_attribute(type(each), "__next__")]
    # One over a dict also keeps the last pair that it gave.
    return [each for each in held if type(each) is not tuple] or held[:1]


def position(cursor: Any) -> Position:
    state = cursor.__reduce__()[2:] if type(cursor) in _OVER_LISTS else ()
    return state[0] if state else None, operator.length_hint(cursor)


def move(cursor: Any, to: Position) -> None:
    index, left = to
    if index is not None and type(cursor) in _OVER_LISTS:
        cursor.__setstate__(index)
        return
    steps = max(0, operator.length_hint(cursor) - left) + (left == 0)  # One more lets go of the container.
    with contextlib.suppress(RuntimeError):  # Its dict or set has changed size, as its next use will say.
        deque(itertools.islice(cursor, steps), maxlen=0)
