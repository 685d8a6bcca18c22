"""A notebook's type variables, `NewType`s and `type` aliases, which pickle would look up by their names."""

import sys
import typing
from collections.abc import Callable
from typing import Any

from cloudpickle import cloudpickle as internals

from nbcluster.values.introspection import class_name, module_name

_VARIABLE_OPTIONS = ("bound", "covariant", "contravariant", "infer_variance")


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    if module_name(kind) not in ("typing", "typing_extensions"):
        return None
    return _reduce if class_name(kind) in _DESCRIBERS else None


def _reduce(form: Any) -> Any:
    module = form.__module__
    if module != "__main__" and getattr(sys.modules.get(module), form.__name__, None) is form:
        return NotImplemented
    arguments, options = _DESCRIBERS[class_name(type(form))](form)
    token = internals._get_or_create_tracker_id(form) if type(form).__weakrefoffset__ else None
    return _make, (token, type(form), (form.__name__, *arguments), options, module)


def _variable(form: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    options = {name: value for name in _VARIABLE_OPTIONS if (value := getattr(form, f"__{name}__", None))}
    if options.get("bound") is type(None) and type(form) is typing.ParamSpec:
        del options["bound"]  # That is how it keeps `bound=None`.
    if sys.version_info >= (3, 13) and form.has_default():
        options["default"] = form.__default__
    return getattr(form, "__constraints__", ()), options


_DESCRIBERS: dict[str, Callable[[Any], tuple[tuple[Any, ...], dict[str, Any]]]] = {
    "TypeVar": _variable,
    "ParamSpec": _variable,
    "TypeVarTuple": _variable,
    "NewType": lambda form: ((form.__supertype__,), {}),
    "TypeAliasType": lambda form: ((form.__value__,), {"type_params": form.__type_params__}),
}


def _make(
    token: str | None, kind: Any, arguments: tuple[Any, ...], options: dict[str, Any], module: str
) -> Any:
    # Each takes its `__module__` from its caller's globals, and an alias's cannot be set afterwards.
    names = {"__name__": module, "kind": kind, "arguments": arguments, "options": options}
    return internals._lookup_class_or_track(token, eval("kind(*arguments, **options)", names))
