"""plotly's templates, its default renderer, and the defaults of Plotly Express."""

import sys
from functools import cache
from typing import Any

from nbcluster.process_state.entry import REMOVED, Contents, Entry

_DEFAULT = ""
"""The key of `templates.default`. The others are the templates' names."""


def _templates() -> Any:
    return sys.modules["plotly.io"].templates


@cache
def _built_in() -> Any:
    return type(_templates())()


def _table(templates: Any) -> dict[str, Any]:
    """Private, since the public ways load each template that they touch."""
    table: dict[str, Any] = templates._templates
    return table


def _properties(template: Any) -> Any:
    """Private, since `to_plotly_json` copies them. None for a built-in one that has not been loaded."""
    return getattr(template, "_props", None)


def _loaded() -> dict[str, Any]:
    templates = _templates()
    found = {name: each for name, one in _table(templates).items() if (each := _properties(one)) is not None}
    found[_DEFAULT] = _properties(templates.default) or templates.default
    return found


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except ValueError:  # They hold different arrays.
        return False


def _get_templates() -> dict[str, Any]:
    built_in = _built_in()
    return {
        name: each
        for name, each in _loaded().items()
        if name not in built_in or not _are_equal(each, _properties(built_in[name]))
    }


def _set_template(name: str, value: Any) -> None:
    templates = _templates()
    if name == _DEFAULT:
        # The public setter refuses the name of a template that is yet to be set.
        vars(templates)["_default"] = type(_built_in()["none"])(value) if isinstance(value, dict) else value
    elif value is not REMOVED:
        templates[name] = value
    elif name in _built_in():
        _table(templates)[name] = _table(type(templates)())[name]
    else:
        _table(templates).pop(name, None)


def _copy(value: Any) -> Any:
    """The leaves are shared, which makes comparing quick."""
    if type(value) is dict:
        return {key: _copy(each) for key, each in value.items()}
    return list(map(_copy, value)) if type(value) is list else value


class _TemplatesStamp:
    """Templates are edited in place, and are too large for `Contents`."""

    def __init__(self) -> None:
        self._last: Any = None
        self._changes = 0

    def __call__(self) -> int:
        if not _are_equal(loaded := _loaded(), self._last):
            self._last = _copy(loaded)
            self._changes += 1
        return self._changes


def _get_renderer() -> dict[str, Any]:
    """Its name, and whether the page has been sent the 5 MB of plotly.js that it needs.

    The name is None if plotly chose to open a browser, which only suits the process that chose it.
    """
    module = sys.modules["plotly.io._renderers"]
    renderers = module.renderers
    name = renderers.default
    if name == (module.default_renderer or "") and name in ("", "browser"):
        name = None
    with_script = [each for each in renderers._default_renderers if getattr(each, "global_init", False)]
    has_sent_script = bool(with_script) and not any(each in renderers._to_activate for each in with_script)
    return {"": (name, has_sent_script)}


def _set_renderer(key: str, value: Any) -> None:
    module = sys.modules["plotly.io._renderers"]
    name, has_sent_script = value
    module.renderers.default = module.default_renderer if name is None else name
    if has_sent_script:
        module.renderers._to_activate = []


def _defaults() -> Any:
    return sys.modules["plotly.express"].defaults


def _get_defaults() -> dict[str, Any]:
    return {name: getattr(_defaults(), name) for name in _defaults().__slots__}


def _set_default(name: str, value: Any) -> None:
    if value is not REMOVED and name in _defaults().__slots__:
        setattr(_defaults(), name, value)


ENTRIES = [
    Entry("plotly's templates", "plotly.io", _get_templates, _set_template, _TemplatesStamp()),
    Entry("plotly's renderer", "plotly.io._renderers", _get_renderer, _set_renderer, _get_renderer),
    Entry("px.defaults", "plotly.express", _get_defaults, _set_default, Contents(lambda: [_defaults()])),
]
