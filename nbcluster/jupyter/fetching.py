"""Fetching what a local cell reads before it runs, and what would be lost before something ends."""

import ast
from collections.abc import Callable, Iterable
from typing import Any

from IPython.core.error import InputRejected

from nbcluster.cells import reach, reads
from nbcluster.cells.reads import Reads
from nbcluster.cells.stand_ins import Home, RemoteVariable
from nbcluster.errors import ClusterError
from nbcluster.jupyter import background
from nbcluster.jupyter.homes import Away
from nbcluster.jupyter.keepers import HISTORY_NAME
from nbcluster.jupyter.ledger import Ledger, stand_ins


def fetch_for(ledger: Ledger, found: Reads) -> None:
    namespace = ledger.namespace
    todo = sorted(found.names)
    for name in todo:
        background.wait_for(ledger, name)
        value = namespace.get(name)
        if type(value) is RemoteVariable:
            if problem := value._home.problem(value._name):
                if name in found.needed:
                    raise problem
                continue
            value = value._home.fetch(value._name)
        for code in reach.code_in(value, namespace):
            todo += sorted(reads.names_in(code)[0].difference(todo))


class Fetcher(ast.NodeTransformer):
    """It changes nothing. It is a transformer because no other hook of IPython's can stop a cell."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def visit(self, node: ast.AST) -> ast.AST:
        ledger, shell = self._ledger, self._ledger.front.shell
        try:
            if ledger.background or any(True for _ in stand_ins(ledger.namespace)):
                found = reads.find(node, shell.transform_cell)
                if not _is_inspector(shell, found):
                    fetch_for(ledger, found)
        except (Exception, KeyboardInterrupt) as error:
            # IPython drops a transformer that raises anything else, and runs the cell regardless.
            name, text = type(error).__name__, str(error) or "The cell was not run."
            raise type(name, (InputRejected,), {"_render_traceback_": lambda _: [f"{name}: {text}"]})(
                text
            ) from None
        return node


def _is_inspector(shell: Any, found: Reads) -> bool:
    """Front ends run code of their own to list variables: silently, or through functions so named."""
    request = shell.kernel.get_parent().get("content", {}) if getattr(shell, "kernel", None) else {}
    theirs = any(name.startswith(("_VSCODE_", "_jupyterlab_")) for name in found.names | found.assigned)
    return theirs or bool(request.get("silent"))


def fetch_names(ledger: Ledger, names: Iterable[str]) -> None:
    """Whatever their size."""
    for name in names:
        background.wait_for(ledger, name)
        for each in [each for bound, each in stand_ins(ledger.namespace) if bound == name]:
            each._home.fetch(each._name, limited=False)


def rescue(ledger: Ledger, doomed: Callable[[Home], bool]) -> None:
    """Fetch every variable whose home is about to end. Raises if one can be neither fetched nor is lost."""
    tried = set()
    for name, each in list(stand_ins(ledger.namespace)):
        home = each._home
        if isinstance(home, Away) and doomed(home) and home not in tried and not HISTORY_NAME.fullmatch(name):
            tried.add(home)
            try:
                if not home.spent:
                    home.fetch(each._name)
            except ClusterError:
                if not home.is_lost():
                    raise
