"""matplotlib's `rcParams`, named colours and registered colormaps."""

import sys
from functools import cache
from itertools import islice
from typing import Any

from nbcluster.process_state.entry import REMOVED, Contents, Entry

_THE_PROCESSES_OWN = ("backend", "interactive", "toolbar", "webagg.", "tk.", "macosx.", "savefig.directory")
_MARK = object()
_received: set[str] = set()
"""The colormaps that came from another process."""


def _get_parameters() -> dict[str, Any]:
    """`rcParams` is read and written as a plain dict, as its own methods warn and choose a backend."""
    items = dict.items(sys.modules["matplotlib"].rcParams)
    return {key: value for key, value in items if not key.startswith(_THE_PROCESSES_OWN)}


def _set_parameter(key: str, value: Any) -> None:
    parameters = sys.modules["matplotlib"].rcParams
    if value is not REMOVED and dict.__contains__(parameters, key):
        dict.__setitem__(parameters, key, value)


def _watched_parameters() -> list[Any]:
    parameters = sys.modules["matplotlib"].rcParams
    cycle = parameters["axes.prop_cycle"]  # `+=` changes it in place.
    return [parameters, vars(cycle), cycle]


def _colours() -> Any:
    return sys.modules["matplotlib"].colors.get_named_colors_mapping()


@cache
def _first_colours() -> dict[str, Any]:
    colors = sys.modules["matplotlib"].colors
    xkcd, tableau = colors.XKCD_COLORS, colors.TABLEAU_COLORS
    respelt = {name.replace("grey", "gray"): each for name, each in xkcd.items()}
    respelt |= {name.replace("gray", "grey"): each for name, each in tableau.items()}
    return {**xkcd, **tableau, **respelt, **colors.CSS4_COLORS, **colors.BASE_COLORS}


def _changed_colours() -> dict[str, Any]:
    first = _first_colours()
    return {name: each for name, each in _colours().items() if each is not first.get(name)}


def _set_colours(key: str, changed: Any) -> None:
    colours, first = _colours(), _first_colours()
    for name in _changed_colours():
        if name in first:
            colours[name] = first[name]
        else:
            del colours[name]
    for name, each in changed.items():
        colours[name] = each


def _stamp_colours() -> Any:
    """The table is too long to compare, but each assignment empties its cache, where a mark is left."""
    colours = _colours()
    return colours.cache.setdefault(_MARK, object()), len(colours)


def _colormaps() -> tuple[dict[str, Any], int]:
    """The table, and how many at its end are not built in. The public way copies each, and cannot tell."""
    registry = sys.modules["matplotlib"].colormaps
    return registry._cmaps, len(registry._cmaps) - len(registry._builtin_cmaps)


def _get_colormaps() -> dict[str, Any]:
    table, added = _colormaps()
    return dict(list(table.items())[len(table) - added :])


def _set_colormap(name: str, colormap: Any) -> None:
    table = _colormaps()[0]
    if name in table and name not in _get_colormaps():  # This version has it built in.
        return
    if colormap is REMOVED:
        table.pop(name, None)
    else:
        table[name] = colormap
        _received.add(name)
        sys.modules["matplotlib"].colormaps.register = _register_again


def _register_again(cmap: Any, *, name: str | None = None, **options: Any) -> None:
    """A library that registers colormaps when it is imported must not find their names taken by copies."""
    registry = sys.modules["matplotlib"].colormaps
    if (taken := name or getattr(cmap, "name", "")) in _received:
        _received.discard(taken)
        registry.unregister(taken)
    type(registry).register(registry, cmap, name=name, **options)


def _stamp_colormaps() -> Any:
    table, added = _colormaps()
    colormaps = list(islice(reversed(table.values()), added))
    return list(map(id, colormaps)), colormaps  # Holding them keeps their ids from being used again.


ENTRIES = [
    Entry(
        "matplotlib's rcParams", "matplotlib", _get_parameters, _set_parameter, Contents(_watched_parameters)
    ),
    Entry(
        "matplotlib's colours", "matplotlib", lambda: {"": _changed_colours()}, _set_colours, _stamp_colours
    ),
    Entry("matplotlib's colormaps", "matplotlib", _get_colormaps, _set_colormap, _stamp_colormaps),
]
