"""Stock widgets, made so that they are cheap, answer while a cell is busy, and can all be closed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ipywidgets

from nbcluster.jupyter.panel.markup import Html

_CAN_BLUR = hasattr(ipywidgets.Button, "blur")
"""ipywidgets 7 cannot take the focus from a button."""


class WidgetFactory:
    """Left alone, each widget would open a layout and a style of its own, and never close them."""

    def __init__(self) -> None:
        self._open: dict[Any, None] = {}
        self._layout = self.layout()
        self._styles: dict[type, Any] = {}

    def layout(self, **traits: Any) -> Any:
        return self._keep(ipywidgets.Layout(**traits))

    def make(self, kind: Any, classes: str = "", **traits: Any) -> Any:
        """What this version of ipywidgets has no trait for, such as a tooltip in 7, is left out."""
        traits = {name: value for name, value in traits.items() if hasattr(kind, name)}
        if hasattr(kind, "style"):
            if kind not in self._styles:
                self._styles[kind] = self._keep(kind.style.klass())
            traits["style"] = self._styles[kind]
        traits.setdefault("layout", self._layout)
        return self._keep(kind(_dom_classes=[f"nbc-{name}" for name in classes.split()], **traits))

    def html(self, classes: str = "", value: str = "") -> Any:
        return self.make(ipywidgets.HTML, classes, value=value)

    def box(self, classes: str, *children: Any, **traits: Any) -> Any:
        return self.make(ipywidgets.Box, classes, children=children, **traits)

    def _keep(self, widget: Any) -> Any:
        # JupyterLab can send clicks to a subshell, which is free while a cell is busy. ipykernel 7.4 would
        # reroute them to the shell that made the widget. Other versions never look at this attribute.
        widget.comm._reply_subshell_for = lambda data, chosen: chosen
        self._open[widget] = None
        return widget

    def drop(self, widget: Any) -> None:
        del self._open[widget]
        widget.close()

    def abandon(self, widget: Any) -> None:
        """Forget a widget without telling the page, which goes on showing it as it last was."""
        if widget.comm is not None:
            # It has the second name before ipykernel 6.18.
            widget.comm.publish_msg = widget.comm._publish_msg = lambda *args, **kwargs: None
        self.drop(widget)

    @property
    def intact(self) -> bool:
        """False after `Widget.close_all()`."""
        return self._layout.comm is not None

    def close(self) -> None:
        for widget in reversed(list(self._open)):
            self.drop(widget)


def view_of(widget: Any) -> dict[str, Any]:
    """The part of a display that shows a widget. IPython adds the object's repr as the text form."""
    return {"application/vnd.jupyter.widget-view+json": widget.get_view_spec()}


def set_class(widget: Any, name: str, on: bool) -> None:
    (widget.add_class if on else widget.remove_class)(f"nbc-{name}")


@dataclass(frozen=True)
class Row:
    key: str
    html: Html
    button: str = ""
    tooltip: str = ""
    is_asking: bool = False
    """Its button waits for a second click."""
    failure: Html = Html()  # noqa: RUF009


class _Slot:
    def __init__(self, factory: WidgetFactory) -> None:
        self.html, self.failure = factory.html("main"), factory.html("below")
        self.button: Any = None
        self.box = factory.box("row", self.html, self.failure, layout=factory.layout())


class Rows:
    """A list whose rows keep their widgets while they are shown.

    Changing a box's children redraws them, which would shut an open traceback and swallow a click. So
    rows are ordered by CSS, and a row that goes leaves its slot for the next.
    """

    def __init__(
        self, factory: WidgetFactory, classes: str, clicked: Callable[[str], None] = lambda key: None
    ) -> None:
        self._factory, self._clicked = factory, clicked
        self._slots: dict[str, _Slot] = {}
        self._spare: list[_Slot] = []
        self.box = factory.box(f"rows {classes}")

    def show(self, rows: Sequence[Row]) -> None:
        for key in self._slots.keys() - {row.key for row in rows}:
            slot = self._slots.pop(key)
            slot.box.layout.display = "none"
            slot.html.value = slot.failure.value = ""
            self._set_button(slot, None)
            self._spare.append(slot)
        added = []
        for number, row in enumerate(rows):
            if row.key not in self._slots:
                if not self._spare:
                    self._spare.append(_Slot(self._factory))
                    added.append(self._spare[-1].box)
                self._slots[row.key] = self._spare.pop()
            slot = self._slots[row.key]
            slot.html.value = row.html
            # The first failure stays, so that later ones do not shut it while it is being read.
            slot.failure.value = slot.failure.value or row.failure
            self._set_button(slot, row if row.button else None)
            slot.box.layout.order, slot.box.layout.display = str(number), None
        if added:
            self.box.children += tuple(added)

    def _click(self, key: str, button: Any) -> None:
        if _CAN_BLUR:
            button.blur()  # `panel.css` takes a button that keeps the focus for one whose click still waits.
        self._clicked(key)

    def _set_button(self, slot: _Slot, row: Row | None) -> None:
        """A button serves one row only, so a click that had to wait cannot hit the slot's next row."""
        if row and slot.button is None:
            slot.button = self._factory.make(
                ipywidgets.Button, "blurs" * _CAN_BLUR, description=row.button, tooltip=row.tooltip
            )
            slot.button.on_click(partial(self._click, row.key))
            slot.box.children += (slot.button,)
        elif row:
            slot.button.description = row.button
            set_class(slot.button, "asking", row.is_asking)
        elif slot.button is not None:
            slot.box.children = slot.box.children[:-1]
            self._factory.drop(slot.button)
            slot.button = None
