"""A remote cell's text, made into Python that keeps the cell's line numbers."""

import ast
import io
import tokenize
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
    return Source(code, filename, flags, found, ";" in code and _ends_in_semicolon(code))


def for_widget(message: bytes, names: set[str]) -> Source:
    """It hands a front end's message to a widget, whose callbacks may use any of these names."""
    code = f"__import__('importlib').import_module('nbcluster.worker.comms').deliver({message!r})"
    return Source(code, "<a widget's message>", 0, Reads(names=set(names)), quiet=True)


def _ends_in_semicolon(code: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(code).readline)
    unseen = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT)
    return [token.string for token in tokens if token.type not in unseen][-1:] == [";"]
