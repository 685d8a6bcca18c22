"""Listings that show as tables."""

import dataclasses
import html
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from nbcluster.protocol.amounts import show_duration, show_ids, show_size
from nbcluster.protocol.views import GpuInfo

T = TypeVar("T")
_SHOWN, _ENDED_SHOWN = 60, 10
_WAITING = ("waiting", "restarting")
_ENDED = ("done", "failed", "cancelled", "dead", "removed", "lost")


def show_gpus(gpus: Sequence[GpuInfo]) -> str:
    kinds: dict[str, list[int]] = {}
    for gpu in gpus:
        kinds.setdefault("simulated" if gpu.simulated else gpu.name, []).append(gpu.index)
    return "; ".join(f"{show_ids(ids)} ({kind})" for kind, ids in kinds.items())


def _cell(row: Any, column: str) -> str:
    value = getattr(row, column)
    if value is None or value == [] or value == {}:
        return ""
    if column == "memory":
        return show_size(value)
    if column == "seconds":
        return show_duration(value)
    if column == "gpus":
        return show_gpus(value)
    if column in ("cpu_ids", "gpu_ids"):
        text = show_ids(value) if isinstance(value[0], int) else " | ".join(map(show_ids, value)).strip("| ")
        return text + " (simulated)" * (column == "gpu_ids" and bool(text) and row.simulated)
    if isinstance(value, dict):
        return ", ".join(
            f"{key}={item:g}" if isinstance(item, float) else f"{key}={item}" for key, item in value.items()
        )
    if isinstance(value, list):
        return " | ".join(value[:8]) + " | ..." * (len(value) > 8)
    return f"{value:g}" if isinstance(value, float) else str(value)


def _state(row: Any) -> str:
    """A lost node's goes on to say how it was lost."""
    return str(getattr(row, "state", "")).partition(":")[0]


class Listing(list[T]):
    """A list of dataclasses, so `pandas.DataFrame(listing)` works."""

    _unlisted = 0
    """How many more wait. One that an earlier release pickled has none of its own."""

    def __init__(self, rows: Iterable[T] = (), noun: str = "rows", unlisted: int = 0) -> None:
        super().__init__(rows)
        self._noun, self._unlisted = noun, unlisted

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Listing(found, self._noun) if isinstance(index, slice) else found

    def _shown(self) -> list[Any]:
        """What runs, then what is next, then what ended last."""
        active = [row for row in self if _state(row) not in _WAITING + _ENDED][:_SHOWN]
        waiting = [row for row in self if _state(row) in _WAITING]
        ended = [row for row in self if _state(row) in _ENDED]
        room = _SHOWN - len(active)
        ended_room = min(len(ended), room, max(_ENDED_SHOWN, room - len(waiting)))
        return [*active, *waiting[: room - ended_room], *ended[len(ended) - ended_room :]]

    def _note(self) -> str:
        total = len(self) + self._unlisted
        if total <= _SHOWN:
            return ""
        counts = Counter(map(_state, self)) + Counter(waiting=self._unlisted)
        states = sorted(counts, key=lambda state: (state in _ENDED, state in _WAITING))
        each = ", ".join(f"{counts[state]:,} {state}" for state in states)
        return f"{min(len(self), _SHOWN)} of {total:,} {self._noun} are shown. In all: {each}."

    def _grid(self) -> tuple[list[list[str]], str]:
        """The heading and some rows, without the columns that are empty, and a note on the rest."""
        rows = self._shown()
        names = [field.name for field in dataclasses.fields(rows[0]) if field.name != "simulated"]
        columns = [[name, *(_cell(row, name) for row in rows)] for name in names]
        grid = [list(line) for line in zip(*(column for column in columns if any(column[1:])), strict=True)]
        return grid, self._note()

    def __repr__(self) -> str:
        if not self:
            return f"No {self._noun}."
        grid, note = self._grid()
        grid = [[" ".join(cell.split()) for cell in line] for line in grid]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in grid]
        return "\n".join(filter(None, [*lines, note]))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str | None:
        if not self:
            return None
        (heading, *body), note = self._grid()

        def row(tag: str, cells: list[str]) -> str:
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
                + "</tr>"
            )

        rows = "".join(row("td", cells) for cells in body)
        # The class keeps MathJax from reading `$` in users' names.
        table = f"<thead>{row('th', heading)}</thead><tbody>{rows}</tbody>"
        return f'<table class="tex2jax_ignore">{table}</table>{note}'


class Text(str):
    """A string that a notebook shows as it is, without quotes."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
