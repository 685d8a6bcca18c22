"""A tree of calls as nested bars, and as text.

The bars are plain `div`s with inline styles. So they need no script, and a front end that does not trust a
saved notebook still draws them, which it would not do for SVG or a style sheet.
"""

import html
import zlib
from collections.abc import Callable, Iterator

from nbcluster.api.own_frames import short_path
from nbcluster.cells.profile import Call, Place
from nbcluster.protocol.amounts import show_duration

NameOfCell = Callable[[str], str]

# They are light and carry their own dark text, so they read the same on any theme.
_USERS = ("#ffcc80", "#ffb98a", "#ffe08a", "#f9c2a0")
_LIBRARIES = ("#b9d7f2", "#c9e2f7", "#aecbe8")
NEUTRAL = "#d6d6d6"
_LEAST_SHARE_IN_TEXT = 0.02
_LONGEST_LABEL = 100


def bar(label: str, tooltip: str, colour: str, share: float, below: str = "") -> str:
    """One of a row of bars, which takes `share` of its parent's width. Both texts are escaped here."""
    style = (
        f"background-color:{colour};color:#1a1a1a;height:20px;line-height:20px;margin:0 1px 1px 0;"
        "text-indent:4px;font-size:12px;overflow:hidden;white-space:nowrap;text-overflow:ellipsis"
    )
    percent = int(share * 10_000) / 100  # Rounded down, or the last bar of a row could wrap.
    box = f'<div title="{html.escape(tooltip)}" style="{style}">{html.escape(label)}</div>'
    return f'<div style="float:left;width:{percent:g}%">{box}{below}</div>'


def row(bars: str) -> str:
    return f'<div>{bars}<div style="clear:both"></div></div>'


def as_html(root: Call, name_of_cell: NameOfCell) -> str:
    def callees(caller: Call) -> str:
        bars = []
        for place, call in _in_order(caller):
            label, time = _label(place), show_duration(call.seconds)
            tooltip = f"{_with_source(place, name_of_cell)}: {time}, {call.seconds / root.seconds:.0%}"
            share = call.seconds / caller.seconds
            bars.append(bar(f"{label} · {time}", tooltip, _colour(place), share, callees(call)))
        return "".join(bars)

    return row(callees(root))


def as_text(root: Call, name_of_cell: NameOfCell) -> list[str]:
    def callees(caller: Call, depth: int) -> Iterator[str]:
        for place, call in _in_order(caller):
            if (share := call.seconds / root.seconds) >= _LEAST_SHARE_IN_TEXT:
                label = _with_source(place, name_of_cell)
                yield f"{show_duration(call.seconds):>11} {share:>4.0%}  {'  ' * depth}{label}"
                yield from callees(call, depth + 1)

    return list(callees(root, 0))


def _in_order(caller: Call) -> list[tuple[Place, Call]]:
    """Statements as they stand in the cell, and then functions, the slowest first."""

    def order(callee: tuple[Place, Call]) -> tuple[bool, float]:
        place, call = callee
        return not place.is_statement, place.line if place.is_statement else -call.seconds

    return sorted(((place, call) for place, call in caller.callees.items() if call.seconds > 0), key=order)


def _label(place: Place) -> str:
    if place.is_statement:
        code = place.name if len(place.name) <= _LONGEST_LABEL else place.name[: _LONGEST_LABEL - 1] + "…"
        return f"line {place.line}: {code}"
    return short_path(place.file) if place.name == "<module>" else place.name


def _with_source(place: Place, name_of_cell: NameOfCell) -> str:
    if place.is_statement or not place.file or place.name == "<module>":
        return _label(place)
    cell = name_of_cell(place.file)
    return f"{place.name} ({f'Cell {cell}' if cell else short_path(place.file)}, line {place.line})"


def _colour(place: Place) -> str:
    if not (place.file or place.is_library):
        return NEUTRAL
    colours = _LIBRARIES if place.is_library else _USERS
    return colours[zlib.crc32(place.name.encode(errors="replace")) % len(colours)]
