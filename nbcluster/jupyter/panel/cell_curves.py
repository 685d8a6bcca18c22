"""The curves under a cell: those of its own reports, and of the work that it has submitted."""

import threading
import uuid
import weakref

from nbcluster.client import curves
from nbcluster.jupyter.output.destination import Destination
from nbcluster.jupyter.panel import charts, ticker
from nbcluster.jupyter.panel.markup import join, style, tag


class CellCurves:
    """They are plain output, which is updated in place, and so are saved with the notebook."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed: dict[Destination, None] = {}
        self._displays: weakref.WeakKeyDictionary[Destination, tuple[str, int]] = weakref.WeakKeyDictionary()
        """Each one's id, and how often its cell had been wiped when it was put there."""

    def note(self, cell: Destination) -> None:
        if cell.is_notebook:
            self._changed[cell] = None
            ticker.add(self.draw)

    def draw(self) -> bool:
        with self._lock:
            for cell in list(self._changed):
                del self._changed[cell]
                if runs := [run for run in curves.runs.oldest_first() if run.place is cell]:
                    self._show(cell, runs)
        return False

    def _show(self, cell: Destination, runs: list[curves.Run]) -> None:
        html = join([style("theme", "charts"), tag(".root.curves", charts.charts(runs))])
        display_id, wipes = self._displays.get(cell, ("", -1))
        is_there = wipes == cell.occupancy.wipes
        display_id = display_id if is_there else uuid.uuid4().hex
        data = {"text/plain": charts.as_text(runs), "text/html": html}
        content = {"data": data, "metadata": {}, "transient": {"display_id": display_id}}
        cell.show("update_display_data" if is_there else "display_data", content)
        self._displays[cell] = display_id, cell.occupancy.wipes
