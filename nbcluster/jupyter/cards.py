"""Showing actors, groups, Refs and remote variables as live cards."""

from typing import Any

_VIEWS = {
    ("nbcluster.api.actors", "ActorHandle"): "actor",
    ("nbcluster.api.groups", "PlacementGroup"): "group",
    ("nbcluster.client.refs", "Ref"): "ref",
    ("nbcluster.cells.stand_ins", "RemoteVariable"): "variable",
}


def register(shell: Any) -> None:
    """Types are registered by name, so nothing is imported until a card is shown."""
    if getattr(shell, "kernel", None) is None:
        return  # A terminal shows the repr.
    for (module, name), view in _VIEWS.items():
        shell.display_formatter.mimebundle_formatter.for_type_by_name(
            module, name, lambda thing, view=view: _show(view, thing)
        )


def _show(view: str, thing: Any) -> dict[str, Any]:
    from nbcluster.jupyter.panel import live_cards

    return live_cards.show(view, thing)
