"""The methods, such as `progress_apply`, that `tqdm.pandas()` gives to pandas."""

import inspect
import sys
from typing import Any

from nbcluster.process_state.entry import REMOVED, Entry


def _method() -> Any:
    return vars(sys.modules["pandas"].DataFrame).get("progress_apply")


def _get() -> dict[str, Any]:
    method = _method()
    if getattr(method, "__module__", "") != "tqdm.std":
        return {}
    given = inspect.getclosurevars(method).nonlocals
    is_automatic = given["cls"] is getattr(sys.modules.get("tqdm.auto"), "tqdm", None)
    return {"": (None if is_automatic else given["cls"], given["tqdm_kwargs"])}


def _set(key: str, value: Any) -> None:
    if value is not REMOVED:
        from tqdm import auto

        (value[0] or auto.tqdm).pandas(**value[1])


ENTRIES = [Entry("tqdm's methods in pandas", "pandas", _get, _set, _method)]
