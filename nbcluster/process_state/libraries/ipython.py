"""How IPython's shell shows values: `%precision`, and the settings of matplotlib's inline backend."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from nbcluster.process_state.entry import REMOVED, Contents, Entry

_BACKEND = "matplotlib_inline.backend_inline"
_DEFAULTS: dict[str, Any] = {
    "figure_format": "",  # It is set first, as it overwrites the next.
    "figure_formats": {"png"},
    "print_figure_kwargs": {"bbox_inches": "tight"},
    "close_figures": True,
    "rc": {},
}
_SYNONYMS = {"png2x": "retina", "jpeg": "jpg"}
Formats = tuple[list[str], dict[str, Any]]
"""The formats in which a figure is shown, and the arguments for `print_figure`."""


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


def _backend() -> Any:
    """None until the first figure. Until then, its settings wait in the shell's configuration."""
    backend = getattr(sys.modules.get("matplotlib_inline.config"), "InlineBackend", None)
    return backend.instance() if backend and backend.initialized() else None


def _inline_settings(shell: Any) -> dict[str, Any]:
    if backend := _backend():
        found = {name: getattr(backend, name) for name in _DEFAULTS}
    else:
        found = dict(_DEFAULTS)
        for name, value in shell.config.get("InlineBackend", {}).items():
            if name in found:  # After a call such as `.update(...)`, the configuration holds only the edit.
                found[name] = value.get_value(found[name]) if hasattr(value, "get_value") else value
        if found["figure_format"]:
            found["figure_formats"] = found["figure_format"]
    formats = found["figure_formats"]
    found["figure_formats"] = [formats] if isinstance(formats, str) else sorted(formats)
    return found


def _set_inline_settings(shell: Any, values: dict[str, Any]) -> None:
    values["figure_formats"] = set(values["figure_formats"])
    if backend := _backend():
        chosen = _chosen_formats()
        for name, value in values.items():
            setattr(backend, name, value)
        if chosen:
            _choose_formats("", chosen)
    else:
        if values["figure_formats"] != {values["figure_format"]}:
            del values["figure_format"]
        shell.config["InlineBackend"] = type(shell.config)(values)


def _get() -> dict[str, Any]:
    if (shell := _shell()) is None:
        return {}
    text = shell.display_formatter.formatters["text/plain"]
    return {"%precision": (text.float_precision, text.float_format), "InlineBackend": _inline_settings(shell)}


def _set(key: str, value: Any) -> None:
    if (shell := _shell()) is None or value is REMOVED:
        return
    if key == "InlineBackend":
        return _set_inline_settings(shell, value)
    text, numpy = shell.display_formatter.formatters["text/plain"], sys.modules.get("numpy")
    # IPython also sets numpy's precision, which travels by itself.
    with numpy.printoptions() if numpy else contextlib.nullcontext():
        text.float_precision, text.float_format = value


def _watched(shell: Any) -> list[Any]:
    """The backend joins the shell's `configurables` when it is loaded."""
    text, backend = shell.display_formatter.formatters["text/plain"], _backend()
    inline = vars(backend) if backend else shell.config.get("InlineBackend", {})
    return [vars(text), shell.configurables, shell.config, inline]


def _printer_tables(shell: Any) -> list[dict[type, Any]]:
    kinds = ("image/png", "image/jpeg", "image/svg+xml", "application/pdf")
    return [shell.display_formatter.formatters[kind].type_printers for kind in kinds]


def _configured_formats() -> Formats:
    values = _inline_settings(_shell())
    formats = {_SYNONYMS.get(each, each) for each in values["figure_formats"]}
    return sorted(formats - {"png"} if "retina" in formats else formats), values["print_figure_kwargs"]


def _chosen_formats() -> Formats | None:
    """What `set_matplotlib_formats` has put in place of the backend's settings. It keeps no other record."""
    figure, shell = sys.modules["matplotlib.figure"].Figure, _shell()
    found = [table.get(figure) for table in _printer_tables(shell)] if shell else []
    printers = [each.keywords for each in found if isinstance(each, partial)]
    if not printers:
        return None
    arguments = {name: each for name, each in printers[0].items() if name not in ("fmt", "base64")}
    chosen = sorted(each.get("fmt", "retina") for each in printers), arguments
    return None if chosen == _configured_formats() else chosen


def _choose_formats(key: str, chosen: Any) -> None:
    if shell := _shell():
        formats, arguments = chosen or _configured_formats()
        sys.modules[_BACKEND].select_figure_formats(shell, formats, **arguments)


def _stamp(find: Callable[[Any], list[Any]]) -> Callable[[], Any]:
    contents = Contents(lambda: find(_shell()))
    return lambda: sys.modules["IPython"].InteractiveShell.initialized() and contents()


SHELL = Entry("IPython's settings", "IPython", _get, _set, _stamp(_watched))
"""A process that starts its shell late must add this again then."""
_FORMATS = Entry(
    "the formats of figures",
    _BACKEND,
    lambda: {"": _chosen_formats()},
    _choose_formats,
    _stamp(_printer_tables),
)
ENTRIES = [SHELL, _FORMATS]
