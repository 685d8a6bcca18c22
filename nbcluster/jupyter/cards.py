"""Showing actors, groups, Refs and remote variables as live cards."""

from typing import Any

_FACES = {
    ("nbcluster.api.actors", "ActorHandle"): "actor",
    ("nbcluster.api.groups", "PlacementGroup"): "group",
    ("nbcluster.client.refs", "Ref"): "ref",
    ("nbcluster.cells.stand_ins", "RemoteVariable"): "variable",
}


def register(shell: Any) -> None:
    """Types are registered by name, so nothing is imported until a card is shown."""
    if getattr(shell, "kernel", None) is None:
        return  # A terminal shows the repr.
    for (module, name), face in _FACES.items():
        shell.display_formatter.mimebundle_formatter.for_type_by_name(
            module, name, lambda thing, face=face: _show(face, thing)
        )


def _show(face: str, thing: Any) -> dict[str, Any]:
    from nbcluster.jupyter.panel import deck

    return deck.show(face, thing)
