"""A cell's code as two parts: its statements, and the last expression, whose value is shown."""

import ast
from types import CodeType


def parse_cell(code: str, filename: str, flags: int) -> ast.Module:
    tree: ast.Module = compile(code, filename, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    return tree


def compile_cell(tree: ast.Module, filename: str, flags: int) -> list[CodeType]:
    """Evaluate each part in turn. One that uses `await` gives a coroutine."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        return [compile(tree, filename, "exec", flags, dont_inherit=True)]
    return [
        compile(ast.Module(tree.body[:-1], []), filename, "exec", flags, dont_inherit=True),
        compile(ast.Expression(last.value), filename, "eval", flags, dont_inherit=True),
    ]
