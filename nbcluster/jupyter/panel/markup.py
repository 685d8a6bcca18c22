"""Building HTML in which users' text stays text: whatever is not `Html` already is escaped."""

import re
from collections.abc import Iterable
from functools import cache
from html import escape
from importlib import resources
from typing import Union

from nbcluster.protocol.states import NodeState, Status, WorkerStatus

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")
_MARKS: dict[str, str] = {
    **dict.fromkeys((Status.RUNNING, Status.ALIVE, Status.READY, WorkerStatus.BUSY, "live"), "on"),
    **dict.fromkeys((Status.WAITING, Status.STARTING, Status.RESTARTING, "slow"), "wait"),
    **dict.fromkeys((NodeState.PREPARING, NodeState.DRAINING), "wait"),
    **dict.fromkeys((Status.FAILED, Status.DEAD, NodeState.LOST, "disconnected"), "bad"),
    Status.DONE: "done",
}


class Html(str):
    """Markup that is safe to show. Nothing of a user's may be in it unescaped."""

    __slots__ = ()


Content = Union[str, None, Iterable["Content"]]  # noqa: UP007


def join(content: Content) -> Html:
    return Html(_flat(content))


def _flat(content: Content) -> str:
    if isinstance(content, str):
        return content if type(content) is Html else escape(content)
    return "".join(map(_flat, content)) if content else ""


def tag(selector: str, *content: Content, **attributes: str) -> Html:
    """`tag("b.name.dim", text)` is `<b class="nbc-name nbc-dim">`. A selector must never hold users' text."""
    name, opening = _opening(selector)
    for key, text in attributes.items():
        opening += f' {key.replace("_", "-")}="{escape(text)}"'
    return Html(f"<{opening}>{_flat(content)}</{name}>")


@cache
def _opening(selector: str) -> tuple[str, str]:
    name, *classes = selector.split(".")
    name = name or "div"
    return name, f'{name} class="{" ".join(f"nbc-{each}" for each in classes)}"' if classes else name


@cache
def style(*sheets: str) -> Html:
    css = "".join((resources.files(__package__) / f"{sheet}.css").read_text("utf-8") for sheet in sheets)
    return Html(f"<style>{' '.join(re.sub(r'(?s)/[*].*?[*]/', '', css).split())}</style>")


def percent(part: float, whole: float) -> str:
    """Coarse enough that noise in a measurement does not change the page."""
    return f"{round(min(1, max(0, part / whole)) * 400) / 4 if whole else 0:g}%"


def dotted(*parts: str | None) -> str:
    return " · ".join(filter(None, parts))


def badge(state: str) -> Html:
    """A state as a word and a shape, so that colour is never the only sign."""
    return tag(f"span.state.{_MARKS.get(state, 'off')}", state.capitalize())


def sentences(text: str) -> Html:
    """The scheduler's sentences, in which `backticks` mark what to type."""
    parts = re.split(r"`([^`]+)`", text)
    return join(tag("code", part) if number % 2 else part for number, part in enumerate(parts))


def printable(text: str) -> str:
    return _TERMINAL_CODES.sub("", text)
