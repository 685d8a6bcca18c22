"""Patches for tables and for other objects whose insides only their own pickling knows."""

from typing import Any

from nbcluster.cells.objects.kinds import is_plain
from nbcluster.values import overwriting, torch_modules
from nbcluster.values.introspection import class_attribute, full_name


def is_artist(cls: type) -> bool:
    return any(full_name(base) == "matplotlib.artist.Artist" for base in cls.__mro__)


def has_a_state(cls: type) -> bool:
    """Whether its pickled state can be written into it, as into any instance."""
    return is_plain(cls) and not torch_modules.is_script(cls)


def is_patchable(obj: Any) -> bool:
    cls = type(obj)
    # A traced module's copy is of another class, or has its code in C.
    return has_a_state(cls) or (overwriting.can_overwrite(cls) and not torch_modules.is_module(cls))


def take_copy(obj: Any, copy: Any) -> None:
    if copy is not None and copy is not obj:
        overwriting.overwrite(obj, copy)


def what_stays(obj: Any, state: Any) -> dict[str, Any]:
    """Before a state is written: the attributes to put back. A figure keeps its canvas, and its window."""
    if not (is_artist(type(obj)) and class_attribute(type(obj), "savefig") and isinstance(state, dict)):
        return {}
    state.pop("_restore_to_pylab", None)
    return {name: value for name, value in vars(obj).items() if name in ("canvas", "number", "_number")}
