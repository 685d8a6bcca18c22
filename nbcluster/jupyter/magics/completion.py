"""Tab completion for the magics' flags and commands."""

import re
from typing import Any

from IPython.core import completer

from nbcluster.jupyter.magics import options
from nbcluster.jupyter.magics.commands import COMMANDS
from nbcluster.jupyter.notebook import Notebook


def _candidates(notebook: Notebook, magic: str, before: list[str]) -> list[str]:
    last = before[-1] if before else ""
    if last in ("-w", "--workspace") or before == ["close"]:
        return list(notebook.workspaces.by_name)
    if before == ["keep"]:
        return [name for each in notebook.kept.alive for name in notebook.kept.names_in(each)]
    if magic == "%%remote":
        return ["node", "gpu"] if last == "--each" else options.FLAGS
    if not before:
        return list(COMMANDS)
    return COMMANDS[before[0]].flags if before[0] in COMMANDS else []


def _matches(notebook: Notebook, text_until_cursor: str) -> list[str]:
    typed = re.fullmatch(r"\s*(%%remote|%cluster)(.*\s)(\S*)", text_until_cursor)
    if not typed:
        return []
    return [word for word in _candidates(notebook, typed[1], typed[2].split()) if word.startswith(typed[3])]


def install(notebook: Notebook) -> None:
    """Where ours has something to offer, no other matcher is heard."""
    matchers = notebook.shell.Completer
    if not hasattr(completer, "context_matcher"):  # Before IPython 8.6.
        matchers.magic_arg_matchers.append(lambda line: _matches(notebook, matchers.text_until_cursor))
        return

    @completer.context_matcher(identifier="nbcluster")  # type: ignore[untyped-decorator]
    def match(context: Any) -> dict[str, Any]:
        words = _matches(notebook, context.text_until_cursor)
        found = [completer.SimpleCompletion(word, type="param") for word in words]
        return {"completions": found, "suppress": bool(found)}

    matchers.custom_matchers.append(match)
