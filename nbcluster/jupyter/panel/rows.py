"""Lists whose rows come, go and change places while the user reads and clicks them.

No widget is closed while its list is shown: a page that is loading waits for good for one that has gone.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ipywidgets

from nbcluster.jupyter.panel.markup import Html
from nbcluster.jupyter.panel.widgets import WidgetFactory, set_class

RESTING_BUTTONS = 32
"""So many buttons go out of use after one, before that one serves another row."""


@dataclass(frozen=True)
class ButtonLook:
    action: str
    label: str
    tooltip: str
    is_enabled: bool = True
    is_asking: bool = False
    """It waits for a second click."""


@dataclass(frozen=True)
class Row:
    key: str
    html: Html
    buttons: Sequence[ButtonLook] = ()
    failure: Html = Html()  # noqa: RUF009


@dataclass
class _Button:
    widget: Any
    since: float


class Rows:
    """The first row is always in the first box, so the Tab key meets buttons in their order on screen.

    A button goes with its row from box to box, so a click cannot reach another row. Moving a traceback would
    shut it, so those stay where they are in the document, and CSS puts each below its row.
    """

    def __init__(self, factory: WidgetFactory, classes: str) -> None:
        self._factory = factory
        self._boxes: list[Any] = []
        self._buttons: dict[tuple[str, str], _Button] = {}
        self._resting: deque[Any] = deque()
        self._failures: dict[str, Any] = {}
        self._spare_failures: list[Any] = []
        self.box = factory.box(f"rows {classes}")

    def meaning(self, widget: Any, made_at: float) -> tuple[str, str] | None:
        """The row's key and the action, unless the click was meant for a row that has gone."""
        served = (
            key for key, each in self._buttons.items() if each.widget is widget and each.since <= made_at
        )
        return next(served, None)

    def show(self, rows: Sequence[Row]) -> None:
        added = [self._new_box(place) for place in range(len(self._boxes), len(rows))]
        self._boxes += added
        wanted = {(row.key, look.action) for row in rows for look in row.buttons}
        for place, box in enumerate(self._boxes):
            row = rows[place] if place < len(rows) else Row("", Html())
            main = box.children[0]
            main.value = row.html
            box.children = (main, *(self._button(row.key, look) for look in row.buttons))
            set_class(box, "hidden", not row.key)
        for key in self._buttons.keys() - wanted:
            self._resting.append(self._buttons.pop(key).widget)
        added += self._show_failures(rows)
        if added:
            self.box.children += tuple(added)

    def _new_box(self, place: int) -> Any:
        factory = self._factory
        return factory.box("row", factory.html("main"), layout=factory.layout(order=str(2 * place)))

    def _button(self, key: str, look: ButtonLook) -> Any:
        if (key, look.action) not in self._buttons:
            has_rested = len(self._resting) > RESTING_BUTTONS
            widget = self._resting.popleft() if has_rested else self._factory.make(ipywidgets.Button)
            self._buttons[key, look.action] = _Button(
                widget, time.monotonic() if has_rested else -float("inf")
            )
        widget = self._buttons[key, look.action].widget
        with widget.hold_sync():
            widget.description, widget.tooltip, widget.disabled = (
                look.label,
                look.tooltip,
                not look.is_enabled,
            )
            set_class(widget, "asking", look.is_asking)
            set_class(widget, "looks", look.action == "stack")
        return widget

    def _show_failures(self, rows: Sequence[Row]) -> list[Any]:
        """Returns the widgets that it had to make."""
        added = []
        for key in self._failures.keys() - {row.key for row in rows}:
            self._failures[key].value = ""
            self._spare_failures.append(self._failures.pop(key))
        for place, row in enumerate(rows):
            if row.failure and row.key not in self._failures:
                if not self._spare_failures:
                    added.append(self._factory.html("below", layout=self._factory.layout()))
                    self._spare_failures.append(added[-1])
                self._failures[row.key] = self._spare_failures.pop()
                # The first failure stays, so that later ones do not shut it while it is being read.
                self._failures[row.key].value = row.failure
            if row.key in self._failures:
                self._failures[row.key].layout.order = str(2 * place + 1)
        return added
