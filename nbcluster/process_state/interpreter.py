"""Settings of Python itself, such as warning filters and the decimal context."""

import sys
import warnings
from functools import cache
from typing import Any

from nbcluster.process_state.entry import Entry, memory_of
from nbcluster.values.introspection import full_name

_DECIMAL = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


class _ByName(type):
    """Of a stand-in for a warning category, whose library need then not be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return full_name(cls) in map(full_name, other.__mro__)


@cache
def _category(module: str, name: str) -> type:
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name) if module != "__main__" else None
    return found if isinstance(found, type) else _ByName(name, (Warning,), {"__module__": module})


def _get_filters() -> dict[str, Any]:
    return {
        "": [
            (action, message, [(each.__module__, each.__name__) for each in _listed(category)], *rest)
            for action, message, category, *rest in warnings.filters
        ]
    }


def _listed(category: Any) -> tuple[type, ...]:
    return category if isinstance(category, tuple) else (category,)


def _set_filters(key: str, filters: Any) -> None:
    warnings.resetwarnings()  # This also makes Python forget which warnings it has shown.
    for action, message, names, *rest in filters:
        categories = tuple(_category(*each) for each in names)
        warnings.filters.append(  # type: ignore[attr-defined]
            (action, message, categories[0] if len(categories) == 1 else categories, *rest)
        )


def _get_decimal() -> dict[str, Any]:
    """Without its flags, which every calculation may change."""
    context = sys.modules["decimal"].getcontext()
    traps = [signal.__name__ for signal, is_set in context.traps.items() if is_set]
    return {**{name: getattr(context, name) for name in _DECIMAL}, "traps": traps}


def _stamp_decimal() -> Any:
    context = sys.modules["decimal"].getcontext()
    return memory_of(context) if "_decimal" in sys.modules else repr(context)


def _set_decimal(key: str, value: Any) -> None:
    context = sys.modules["decimal"].getcontext()
    if key == "traps":
        value = {signal: signal.__name__ in value for signal in context.traps}
    setattr(context, key, value)


def _get_csv() -> dict[str, int]:
    return {"": sys.modules["csv"].field_size_limit()}


def _set_csv(key: str, limit: int) -> None:
    sys.modules["csv"].field_size_limit(limit)


ENTRIES = [
    Entry("warning filters", "warnings", _get_filters, _set_filters, lambda: list(warnings.filters)),
    Entry(
        "the decimal context",
        "decimal",
        _get_decimal,
        _set_decimal,
        _stamp_decimal,
    ),
    Entry(
        "the recursion limit",
        "sys",
        lambda: {"": sys.getrecursionlimit()},
        lambda key, limit: sys.setrecursionlimit(limit),
        sys.getrecursionlimit,
    ),
    Entry("csv's field size limit", "csv", _get_csv, _set_csv, _get_csv),
]
