"""A remote cell's text, made into Python that keeps the cell's line numbers."""

import ast
from dataclasses import dataclass
from typing import Any

from nbcluster.cells.analysis import reads
from nbcluster.cells.analysis.compiling import compile_cell, parse_cell
from nbcluster.cells.analysis.reads import Reads


@dataclass
class Source:
    code: str
    filename: str
    flags: int
    reads: Reads
    quiet: bool
    """It ends in `;`."""


def prepare(shell: Any, line: str, body: str, count: int) -> Source:
    """Raises SyntaxError, so that nothing is started for a cell that cannot run."""
    blank = body[: len(body) - len(body.lstrip())].count("\n")
    code = f"# %%remote {line}".strip() + "\n" * (1 + blank) + shell.transform_cell(body)
    filename = shell.compile.cache(code, count, raw_code=code)
    flags = shell.compile.flags & ~ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    tree = parse_cell(code, filename, flags)
    compile_cell(tree, filename, flags)
    found = reads.find(tree, shell.transform_cell)
    return Source(
        code, filename, flags, found, ";" in code and shell.displayhook.semicolon_at_end_of_expression(code)
    )
