"""What the Stack button last found. Nodes may take seconds to answer, so it has a thread of its own."""

import threading
import time

from nbcluster.api import stacks
from nbcluster.jupyter.panel import ticker
from nbcluster.jupyter.panel.markup import Html, tag
from nbcluster.protocol.views import Resident, WorkView


class StackBox:
    def __init__(self) -> None:
        self.html = Html()
        self._thread: threading.Thread | None = None

    def look_at(self, target: WorkView | Resident) -> None:
        """One at a time: until a look has ended, the box says what is being looked at."""
        if self._thread is None or not self._thread.is_alive():
            self._show(f"Looking at {target.name}…", Html())
            self._thread = threading.Thread(
                target=self._look, args=[target], name="nbcluster-stack", daemon=True
            )
            self._thread.start()

    def _look(self, target: WorkView | Resident) -> None:
        try:
            found = Html(stacks.stack(target.id)._repr_html_())
        except Exception as error:
            found = tag("pre", str(error) or repr(error))
        self._show(f"Stack of {target.name} at {time.strftime('%H:%M:%S')}", found)
        ticker.wake()

    def _show(self, title: str, content: Html) -> None:
        self.html = tag("details.stack", tag("summary", title), content, open="")
