"""The cards that have been shown. The latest are kept up to date, and the oldest are let go."""

import threading
from dataclasses import dataclass, replace
from typing import Any

from nbcluster.api import session
from nbcluster.errors import ClusterLostError
from nbcluster.jupyter.kernel import link
from nbcluster.jupyter.panel import card_views, ticker
from nbcluster.jupyter.panel.card_views import CardView, Look
from nbcluster.jupyter.panel.markup import join
from nbcluster.jupyter.panel.saved_text import SavedText
from nbcluster.jupyter.panel.widgets import WidgetFactory, set_class, view_of

MOST_LIVE, MOST_OPEN = 30, 200


@dataclass(eq=False)
class _Card:
    widget: Any
    view: CardView
    look: Look
    saved: SavedText

    def show(self, look: Look) -> None:
        if link.current().is_ending:
            return  # Its cluster stops next, which must not replace the last state.
        self.look = look
        self.widget.value = join([self.saved.hiding_style(), card_views.draw(self.view, look)])
        self.saved.update(card_views.describe(self.view, look))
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
        if _factory is None:
            link.current().on_ending.append(_kernel_ends)
        elif not _factory.intact:
            _factory.close()
        if _factory is None or not _factory.intact:
            _factory = WidgetFactory()
            _cards.clear()
        key = view.key or object()
        before = _cards.pop(key, None)
        widget = before.widget if before else _factory.html("holder")
        saved = before.saved if before else SavedText(widget.model_id, has_plain_form=False)
        card = _cards[key] = _Card(widget, view, Look(), saved)
        card.refresh()
        saved.show(card_views.describe(view, card.look))
        for old in [each for each in _cards.values() if not each.look.final][:-MOST_LIVE]:
            old.show(Look(text="This card is no longer kept up to date. Show it again.", final=True))
        if len(_cards) > MOST_OPEN:
            finished = next(key for key, each in _cards.items() if each.look.final)
            _factory.abandon(_cards.pop(finished).widget)
    if not card.look.final:
        ticker.add(_refresh)
    return view_of(card.widget)


def _kernel_ends() -> None:
    """Without the lock, which a slow head may keep for longer than the kernel has left."""
    for card in list(_cards.values()):
        set_class(card.widget, "ended", True)


def _refresh() -> bool:
    with _lock:
        if _factory and _factory.intact:
            _factory.serve()
        live = [card for card in reversed(_cards.values()) if not card.look.final and card.widget.comm]
        all(card.refresh() for card in live)
        return bool(live)
