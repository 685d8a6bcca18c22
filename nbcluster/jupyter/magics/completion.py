"""Tab completion for the magics' flags and commands."""

import re
from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher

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


def install(notebook: Notebook) -> None:
    @context_matcher(identifier="nbcluster")  # type: ignore[untyped-decorator]
    def match(context: Any) -> dict[str, Any]:
        found = []
        if typed := re.fullmatch(r"\s*(%%remote|%cluster)(.*\s)(\S*)", context.text_until_cursor):
            known = _candidates(notebook, typed[1], typed[2].split())
            found = [SimpleCompletion(word, type="param") for word in known if word.startswith(typed[3])]
        return {"completions": found, "suppress": bool(found)}

    notebook.shell.Completer.custom_matchers.append(match)
