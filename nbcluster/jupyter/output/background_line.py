"""The line at the top of a background cell, and the record of that cell's output.

A page that has been reloaded takes no more messages for the cells that it had run, but its widgets come back
to life. So the line is a widget while the cell runs, and shows the record once another page draws it.
"""

from typing import Any

from nbcluster.jupyter.output import occupancy
from nbcluster.jupyter.output.destination import Destination
from nbcluster.jupyter.output.status_line import StatusLine, bundle
from nbcluster.protocol import outputs

_VIEW = "application/vnd.jupyter.widget-view+json"
_NOT_SAVED = (
    "The page was reloaded, so here is all of its output, which is not saved with the notebook. "
    "To save it, run `%cluster output {}`."
)


def _display(data: dict[str, Any]) -> outputs.Output:
    return {"output_type": "display_data", "data": data, "metadata": {}}


class BackgroundLine(StatusLine):
    def __init__(self, destination: Destination, shell: Any, count: int) -> None:
        super().__init__(destination)
        self._shell, self._count = shell, count
        self.record = outputs.OutputArea()
        self.session = destination.session
        self.has_ended = False
        self.is_seen = False
        """Whether a page is known to show the cell's output to its end."""
        self.was_shown_again = False
        """Whether all of it has been shown under a later cell."""
        self._widget: Any = None
        self._is_drawn = self._shows_record = False
        destination.on_output = self._before_output

    def open(self) -> None:
        """Before the cell has any output."""
        if not self._destination.is_notebook:
            return
        if self._destination.is_attended:
            import ipywidgets

            self._widget = ipywidgets.Output(_view_count=0)
            self._widget.observe(self._views_changed, "_view_count")
        with occupancy.lock:
            self._show()

    def say(self, text: str, share: float | None = None, is_routine: bool = False) -> None:
        self.text = text
        if not self._destination.is_notebook:
            return self._print(text)
        with occupancy.lock:
            self._show(share)

    def end(self, text: str) -> None:
        """The saved notebook gets plain text in the widget's place."""
        self.has_ended = True
        self.say(text)

    def _show(self, share: float | None = None) -> None:
        data, is_new = bundle(self.text, share), not self._is_there
        if is_new:
            self._place(alone=False)
        if self._widget is not None:
            self._fill_widget(data)
            if not self.has_ended:
                if self._is_drawn and not is_new:
                    return  # An update would draw the widget anew.
                data = data | {_VIEW: {"model_id": self._widget.model_id, "version_major": 2}}
        self._publish("update_display_data", data)

    def _fill_widget(self, data: dict[str, Any]) -> None:
        shown = [_display(data)]
        if self._shows_record:
            shown += _display(bundle(_NOT_SAVED.format(self._count))), *self.record.outputs
        self._widget.outputs = tuple(shown)

    def _before_output(self, kind: str, content: dict[str, Any]) -> None:
        with occupancy.lock:
            self.record.take(kind, content)
            if self._destination.is_notebook and kind in outputs.KINDS:
                if self._area.clears_next or not self._is_there:
                    self._id = ""
                    self._show()

    def _views_changed(self, change: object) -> None:
        session = self._shell.kernel.get_parent().get("header", {}).get("session")
        with occupancy.lock:
            self._is_drawn = True
            self._shows_record |= session != self.session
            self.is_seen |= self._shows_record or self.has_ended
            self._fill_widget(bundle(self.text))

    def close(self) -> None:
        if self._widget is not None:
            self._widget.layout.close()
            self._widget.close()
