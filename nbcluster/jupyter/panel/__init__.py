"""The live panel, and the cards of handles.

`board` and `live_cards` own the widgets, and `ticker` the one thread that refreshes them. The modules that
draw (`header`, `nodes`, `work`, `timeline`, `processes`, `charts`, `card_views`, `text`) turn views into HTML
or text, and know nothing of widgets.
"""

import sys
from typing import Any

from nbcluster.api import session
from nbcluster.jupyter.panel import reading, text


class Panel:
    """What `nbc.panel()` returns. A notebook shows it live; anywhere else it is text."""

    def __repr__(self) -> str:
        return text.describe(reading.read())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        ipython = sys.modules.get("IPython")
        in_kernel = ipython and getattr(ipython.get_ipython(), "kernel", None)
        if not in_kernel or (session.active and session.active.client.in_worker):
            return {}
        from nbcluster.jupyter.panel import board

        return board.show()

    def close(self) -> None:
        """Take the panel off the page, and stop refreshing it."""
        if board := sys.modules.get(f"{__name__}.board"):
            board.close()


def panel() -> Panel:
    """The live view of the cluster: what runs where, what waits and why. `%cluster` shows the same.

    nbc.panel()         # as the last line of a cell
    print(nbc.panel())  # as text
    """
    # A cluster that was lost is reported, not replaced: the user may be looking to find out what happened.
    if session.active is None:
        session.current()
    return Panel()
