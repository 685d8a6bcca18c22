"""Filling the registries."""

import importlib
from functools import cache

from nbcluster._imports import when_imported
from nbcluster.process_state import (
    environment,
    folders,
    generators,
    interpreter,
    libraries,
    local_modules,
    registry,
    users_entries,
)


@cache
def register() -> None:
    """Values are set in this order. The folders come first, as loading any other value may import."""
    settings = registry.settings
    settings.add(*folders.ENTRIES, environment.ENTRY, *interpreter.ENTRIES, users_entries.ENTRY)
    when_imported("logging", lambda _: settings.add(importlib.import_module(f"{__package__}.logs").ENTRY))
    settings.add(*libraries.ENTRIES)
    registry.generators.add(*generators.ENTRIES)
    local_modules.track_those_loaded()
