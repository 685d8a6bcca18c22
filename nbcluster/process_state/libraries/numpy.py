"""numpy's options for printing and for floating-point errors."""

import sys
from typing import Any

from nbcluster.process_state.entry import Entry


def _get() -> dict[str, Any]:
    numpy = sys.modules["numpy"]
    # As one value, since setting any print option resets the formatter.
    return {"printing": numpy.get_printoptions(), "errors": numpy.geterr(), "on error": numpy.geterrcall()}


def _set(key: str, value: Any) -> None:
    numpy = sys.modules["numpy"]
    if key == "printing":
        numpy.set_printoptions(**{name: value[name] for name in value.keys() & numpy.get_printoptions()})
    elif key == "errors":
        numpy.seterr(**value)
    else:
        numpy.seterrcall(value)


ENTRIES = [Entry("numpy's options", "numpy", _get, _set, _get)]
