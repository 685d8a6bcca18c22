"""Before a local cell runs: waiting for what it reads, and fetching that."""

import ast
from collections.abc import Callable
from typing import Any

from IPython.core.error import InputRejected

from nbcluster.cells import calls
from nbcluster.cells.analysis import reads
from nbcluster.cells.analysis.mentions import mentions_of
from nbcluster.cells.analysis.reads import Reads
from nbcluster.cells.faults import own_faults
from nbcluster.jupyter.variables import lookups
from nbcluster.jupyter.variables.events import CopiesOutdated
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import version_of, versions_in


class Fetcher(ast.NodeTransformer):
    """It changes nothing. It is a transformer because no other hook of IPython's can stop a cell."""

    def __init__(self, variables: Variables, catch_up: Callable[[], None]) -> None:
        """`catch_up` sets the process state that background cells have left."""
        self._variables, self._catch_up = variables, catch_up
        self.later: list[ast.stmt] = []
        """What follows a `%cluster cancel` or `wait` in the running cell. Its reads wait for that."""

    def go_on(self) -> None:
        """Such a command has run."""
        statements, self.later = self.later, []
        if statements:
            self.visit(ast.Module(statements, []))

    def visit(self, node: ast.AST) -> ast.AST:
        try:
            with own_faults("finding what the cell reads"):
                if not self._variables.table.is_empty:
                    self._prepare(self._up_to_a_command(node))
                self._catch_up()
        except (Exception, KeyboardInterrupt) as error:
            # IPython drops a transformer that raises anything else, and runs the cell regardless.
            name, text = type(error).__name__, str(error) or "The cell was not run."
            rejection = type(name, (InputRejected,), {"_render_traceback_": lambda _: [f"{name}: {text}"]})
            raise rejection(text) from None
        return node

    def _up_to_a_command(self, tree: ast.AST) -> ast.AST:
        for end, statement in enumerate(tree.body if isinstance(tree, ast.Module) else (), 1):
            match statement:
                case ast.Expr(
                    ast.Call(
                        ast.Attribute(attr="run_line_magic"),
                        [ast.Constant("cluster"), ast.Constant(str(line))],
                    )
                ) if line.split()[:1] in (["cancel"], ["wait"]):
                    assert isinstance(tree, ast.Module)
                    self.later = tree.body[end:]
                    return ast.Module(tree.body[:end], [])
        return tree

    def _prepare(self, tree: ast.AST) -> None:
        variables, table = self._variables, self._variables.table
        shell = variables.frontend.shell
        has_absent_values = bool(table.cells) or any(versions_in(variables.namespace))
        if not (has_absent_values or table.stored_copies):
            return
        found = reads.find(tree, shell.transform_cell)
        if _is_inspector(shell, found):
            return
        if has_absent_values:
            self._fetch(found)
            variables.warn_of_overtaking(found)
        # A copy holds its values, and `del data` must free them at once.
        rebound = found.surely_assigned | found.deleted
        if outdated := [each for each in table.stored_copies if rebound.issuperset(each.values)]:
            variables.handle(CopiesOutdated(outdated))

    def _fetch(self, found: Reads) -> None:
        namespace, code = self._variables.namespace, found.mentions()
        done: set[str] = set()
        while todo := code.names - done:
            for name in sorted(todo):
                for each in calls.code_in(self._value_of(name, name in found.needed), namespace):
                    code.add(mentions_of(each))
            done |= todo
            code.names.update(*(found.when_used.get(name, ()) for name in todo))
            code.names |= lookups.tables_in_sql(code, namespace.copy())

    def _value_of(self, name: str, is_needed: bool) -> Any:
        variables = self._variables
        variables.wait_for(name)
        value = variables.namespace.get(name)
        version = version_of(value)
        return variables.fetch(version) if version and (is_needed or not version.problem()) else value


def _is_inspector(shell: Any, found: Reads) -> bool:
    """Front ends run code of their own to list variables: silently, or through functions so named."""
    request = shell.kernel.get_parent().get("content", {}) if getattr(shell, "kernel", None) else {}
    theirs = any(name.startswith(("_VSCODE_", "_jupyterlab_")) for name in found.names | found.assigned)
    return theirs or bool(request.get("silent"))
