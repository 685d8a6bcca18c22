"""scikit-learn's `set_config`, and the estimators that importing from `sklearn.experimental` enables."""

import importlib
import sys
from typing import Any

from nbcluster.process_state.entry import REMOVED, Entry


def _get() -> Any:
    return sys.modules["sklearn"].get_config()


def _set(key: str, value: Any) -> None:
    if value is not REMOVED and key in _get():
        sys.modules["sklearn"].set_config(**{key: value})


def _enabled() -> dict[str, bool]:
    names = getattr(sys.modules.get("sklearn.experimental"), "__dict__", ())
    return {name: True for name in names if name.startswith("enable_")}


def _enable(name: str, value: Any) -> None:
    if value is not REMOVED:
        importlib.import_module(f"sklearn.experimental.{name}")


ENTRIES = [
    Entry("scikit-learn's options", "sklearn", _get, _set, _get),
    Entry("scikit-learn's experiments", "sklearn", _enabled, _enable, _enabled),
]
