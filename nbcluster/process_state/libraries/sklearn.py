"""scikit-learn's `set_config`."""

import sys
from typing import Any

from nbcluster.process_state.entry import REMOVED, Entry


def _get() -> Any:
    return sys.modules["sklearn"].get_config()


def _set(key: str, value: Any) -> None:
    if value is not REMOVED and key in _get():
        sys.modules["sklearn"].set_config(**{key: value})


ENTRIES = [Entry("scikit-learn's options", "sklearn", _get, _set, _get)]
