"""Reading a magic's line as people type it: quotes, `--flag=value`, `{expression}`, `$name`, a comment."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from nbcluster.protocol.request import as_flag, unknown_option

_REPEATED = {"resource": "resources", "label": "labels", "env": "env"}
_LISTS = ("files", "packages")
_PIECE = re.compile(
    r"""(?P<space>\s+)|'(?P<literal>[^']*)'|"(?P<quoted>[^"]*)"|(?P<plain>(?:\{[^{}]*\}|[^\s'"])+)"""
)
_EXPANDED = re.compile(r"\{\{|\}\}|\$\$|\$([^\W\d]\w*)|\{([^{}]*)\}")
_FLAG = re.compile(r"--[^\s=]*=?|-[a-zA-Z]+=?")


class Word(NamedTuple):
    value: Any
    """The object itself, if the word is one `{expression}` and nothing else."""
    flag: str = ""


def _evaluate(code: str, namespace: dict[str, Any]) -> Any:
    try:
        return eval(code.strip(), namespace)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise ValueError(f"Cannot fill in {{{code}}}: {problem}. Single quotes keep text as it is.") from None


def _expand(text: str, namespace: dict[str, Any]) -> list[Any]:
    parts: list[Any] = []
    end = 0
    for match in _EXPANDED.finditer(text):
        code = match[1] or match[2]
        parts += [text[end : match.start()], match[0][0] if code is None else _evaluate(code, namespace)]
        end = match.end()
    return [part for part in (*parts, text[end:]) if not (isinstance(part, str) and not part)]


def split(line: str, namespace: dict[str, Any]) -> list[Word]:
    words: list[Word] = []
    parts: list[Any] | None = None
    position, line = 0, line + " "
    while position < len(line):
        match = _PIECE.match(line, position)
        if match is None:
            raise ValueError(f"The quote in {line[position:].strip()!r} is never closed.")
        position = match.end()
        if match["space"]:
            if parts is not None:
                words.append(Word(parts[0] if len(parts) == 1 else "".join(map(str, parts))))
            parts = None
        elif match["literal"] is not None:
            parts = [*(parts or ()), match["literal"]]
        elif match["quoted"] is not None:
            parts = [*(parts or ()), "".join(map(str, _expand(match["quoted"], namespace)))]
        elif parts is None and match["plain"].startswith("#"):
            break
        elif parts is None and (flag := _FLAG.match(match["plain"])):
            words.append(Word(None, flag[0]))
            position = match.start() + flag.end()
            parts = [] if flag[0].endswith("=") else None
        else:
            parts = [*(parts or ()), *_expand(match["plain"], namespace)]
    return words


def parse(
    words: list[Word],
    known: Collection[str] | None,
    switches: Collection[str] = (),
    short: Mapping[str, str] | None = None,
) -> tuple[list[Any], dict[str, Any]]:
    """The words that belong to no flag, and the flags under their keywords' names.

    With no `known`, any flag is taken, and may be repeated.
    """
    loose: list[Any] = []
    given: dict[str, list[list[Any]]] = {}
    values = loose
    for word in words:
        if not word.flag:
            values.append(word.value)
            continue
        typed = word.flag.rstrip("=")
        option = (short or {}).get(typed) or typed[2:].replace("-", "_")
        option = _REPEATED.get(option, option)
        if not typed.startswith("--") and typed not in (short or ()):
            raise ValueError(f"There is no option {typed}. Long options begin with two dashes.")
        if known is not None and option not in known and option not in switches:
            raise ValueError(unknown_option(option, [*known, *switches], as_flag))
        if option in switches and word.flag.endswith("="):
            raise ValueError(f"{as_flag(option)} takes no value.")
        given.setdefault(option, []).append([])
        values = loose if option in switches else given[option][-1]
    return loose, {
        option: True if option in switches else _value(option, uses, known is None)
        for option, uses in given.items()
    }


def _value(option: str, uses: list[list[Any]], may_repeat: bool) -> Any:
    if not all(uses):
        raise ValueError(f"{as_flag(option)} needs a value.")
    if option in _REPEATED.values():
        items = [item for use in uses for item in use]
        dicts = [item for item in items if isinstance(item, dict)]
        pairs = [f"{key}={value}" for each in dicts for key, value in each.items()]
        return pairs + [item for item in items if not isinstance(item, dict)]
    if option in _LISTS:
        return [
            each
            for use in uses
            for it in use
            for each in (it if isinstance(it, list | tuple | set) else [it])
        ]
    # Several words are one value, as in `--memory 4 GiB` and `--in a, b`.
    values = [use[0] if len(use) == 1 else " ".join(map(str, use)) for use in uses]
    if len(values) > 1 and not may_repeat:
        raise ValueError(f"{as_flag(option)} is given twice. Keep one.")
    return values if len(values) > 1 else values[0]
