"""The cards that have been shown. The latest are kept up to date, and the oldest are let go."""

import threading
from dataclasses import dataclass, replace
from typing import Any

from nbcluster.api import session
from nbcluster.errors import ClusterLostError
from nbcluster.jupyter.panel import card_views, ticker
from nbcluster.jupyter.panel.card_views import CardView, Look
from nbcluster.jupyter.panel.widgets import WidgetFactory, view_of

MOST_LIVE, MOST_OPEN = 30, 200


@dataclass(eq=False)
class _Card:
    widget: Any
    view: CardView
    look: Look

    def show(self, look: Look) -> None:
        self.look = look
        self.widget.value = card_views.draw(self.view, look)
        if look.final:
            self.view = replace(self.view, look=Look, client=None)

    def refresh(self) -> bool:
        """False if the head is slow, so that the other cards need not wait for it too."""
        try:
            self.show(self.view.look())
        except TimeoutError:
            self.show(
                replace(self.look, state="slow", text="The head is busy or out of reach. Still trying.")
            )
            return False
        except ClusterLostError as error:
            client = self.view.client
            self.show(Look("disconnected", str(error), final=client is None or client.ended))
        except Exception as error:
            self.show(Look(text=f"This card could not be drawn: {error!r}", final=True))
        return True


_lock = threading.Lock()
_cards: dict[object, _Card] = {}
"""Oldest first."""
_factory: WidgetFactory | None = None


def show(kind: str, thing: Any) -> dict[str, Any]:
    global _factory
    if session.active and session.active.client.in_worker:
        return {}
    view: CardView = getattr(card_views, kind)(thing)
    with _lock:
        if _factory is None or not _factory.intact:
            _factory = WidgetFactory()
            _cards.clear()
        key = view.key or object()
        before = _cards.pop(key, None)
        card = _cards[key] = _Card(before.widget if before else _factory.html("holder"), view, Look())
        card.refresh()
        for old in [each for each in _cards.values() if not each.look.final][:-MOST_LIVE]:
            old.show(Look(text="This card is no longer kept up to date. Show it again.", final=True))
        if len(_cards) > MOST_OPEN:
            finished = next(key for key, each in _cards.items() if each.look.final)
            _factory.abandon(_cards.pop(finished).widget)
    if not card.look.final:
        ticker.add(_refresh)
    return view_of(card.widget)


def _refresh() -> bool:
    with _lock:
        live = [card for card in reversed(_cards.values()) if not card.look.final and card.widget.comm]
        all(card.refresh() for card in live)
        return bool(live)
