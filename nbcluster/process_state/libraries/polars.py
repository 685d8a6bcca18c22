"""`polars.Config`. Most of it is environment variables, which travel anyway, but which polars caches."""

import json
import sys
from typing import Any

from nbcluster.process_state import environment
from nbcluster.process_state.entry import REMOVED, Entry

_VARIABLES = "environment"
_cached: dict[str, str] = {}


def _reload_variables() -> None:
    sys.modules["polars"].Config.load("{}")


def _get() -> dict[str, Any]:
    saved = json.loads(sys.modules["polars"].Config.save())
    variables = {name: value for name, value in saved["environment"].items() if value is not None}
    if variables != _cached:  # In a worker they are already as wanted by now, so `_set` is not called.
        _cached.clear()
        _cached.update(variables)
        _reload_variables()
    return {_VARIABLES: variables, **saved["direct"]}


def _set(key: str, value: Any) -> None:
    if key == _VARIABLES:
        _reload_variables()
    elif value is not REMOVED and (setter := getattr(sys.modules["polars"].Config, key, None)):
        setter(value)


def _stamp() -> Any:
    """`Config.save` is too slow for this, so it calls the private getters that `save` calls."""
    getters = sys.modules["polars.config"]._POLARS_CFG_DIRECT_VARS.values()
    return environment.ENTRY.stamp and environment.ENTRY.stamp(), [get() for get in getters]


ENTRIES = [Entry("polars's options", "polars", _get, _set, _stamp)]
