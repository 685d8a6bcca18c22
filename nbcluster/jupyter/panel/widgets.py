"""Stock widgets, made so that they are cheap, answer while a cell is busy, and can all be closed."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets

from nbcluster.jupyter.kernel import link
from nbcluster.jupyter.panel import ticker

_LOADING = 2.0
"""How long a page takes, at most, from asking for the widgets' state to hearing of their changes."""
_MOST_UNSERVED = 100


class WidgetFactory:
    """Left alone, each widget would open a layout and a style of its own, and never close them."""

    def __init__(self, clicked: Callable[[Any, float], None] = lambda button, made_at: None) -> None:
        """`clicked` is told when the user pressed the button, on the clock of `time.monotonic`."""
        self._link, self._clicked = link.current(), clicked
        self._open: dict[Any, None] = {}
        self._unserved: deque[Callable[[], None]] = deque(maxlen=_MOST_UNSERVED)
        self._page_loads, self._resend_at = self._link.pages.count, float("inf")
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

    def html(self, classes: str = "", value: str = "", **traits: Any) -> Any:
        return self.make(ipywidgets.HTML, classes, value=value, **traits)

    def box(self, classes: str, *children: Any, **traits: Any) -> Any:
        return self.make(ipywidgets.Box, classes, children=children, **traits)

    def _keep(self, widget: Any) -> Any:
        self._open[widget] = None
        hear = partial(self._hear, widget)
        self._link.listen(widget.model_id, hear, _needs_no_answer)
        widget.comm.on_msg(hear)
        return widget

    def _hear(self, widget: Any, message: link.Message) -> None:
        """On any thread. A widget's state has no lock, so changes wait for `serve`."""
        if message["msg_type"] == "comm_close":
            return  # A page closes a comm that opens while it is still loading, and needs it a moment later.
        made_at = self._link.made_at(message)
        data = message["content"]["data"]
        if data["method"] == "request_state":
            widget.send_state()
        elif data["method"] == "update":
            self._unserved.append(partial(widget.set_state, data["state"]))
        elif data.get("content") == {"event": "click"}:
            self._unserved.append(partial(self._clicked, widget, made_at))
        ticker.wake()

    def serve(self) -> None:
        """Act on what pages have sent, and send all again to one that may have missed some while loading."""
        while self._unserved:
            self._unserved.popleft()()
        if self._page_loads != self._link.pages.count:
            self._page_loads, self._resend_at = self._link.pages.count, time.monotonic() + _LOADING
        if time.monotonic() > self._resend_at:
            self._resend_at = float("inf")
            for widget in self._open:
                widget.send_state()

    def drop(self, widget: Any) -> None:
        del self._open[widget]
        self._link.forget(widget._model_id)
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


def _needs_no_answer(message: link.Message) -> bool:
    """The answer to `request_state` must name the request, which only the kernel's own thread can do."""
    return bool(message["content"].get("data", {}).get("method") != "request_state")


def view_of(widget: Any) -> dict[str, Any]:
    """The part of a display that shows a widget. IPython adds the object's repr as the text form."""
    return {"application/vnd.jupyter.widget-view+json": widget.get_view_spec()}


def set_class(widget: Any, name: str, on: bool) -> None:
    (widget.add_class if on else widget.remove_class)(f"nbc-{name}")
