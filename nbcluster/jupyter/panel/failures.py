"""A worker's traceback, as the notebook's user should read it."""

import linecache
import re

from nbcluster.api import session
from nbcluster.jupyter.panel.markup import Html, printable, tag

_FRAME = re.compile(r'^(?P<indent>[ |]*  )File "(?P<file>[^"\n]+)", line (?P<line>\d+)(?P<rest>.*)$', re.M)


def readable(failure: str) -> str:
    """A worker knows a cell only by a temporary path, and for a task it does not have the cell's code."""
    return _FRAME.sub(_in_a_cell, printable(failure)).strip()


def _in_a_cell(frame: re.Match[str]) -> str:
    cell = session.frontend.name_of_cell(frame["file"])
    if not cell:
        return frame[0]
    indent = frame["indent"]
    heading = f"{indent}Cell {cell}, line {frame['line']}{frame['rest'].removesuffix(', in <module>')}"
    has_code = frame.string.startswith(f"\n{indent}  ", frame.end())
    code = "" if has_code else linecache.getline(frame["file"], int(frame["line"])).strip()
    return f"{heading}\n{indent}  {code}" if code else heading


def error_line(failure: str) -> str:
    """The line of a traceback that names the error; the first line of any other message."""
    lines = printable(failure).strip().splitlines() or [""]
    frames = [number for number, line in enumerate(lines) if line.startswith("  File ")]
    after = lines[frames[-1] :] if frames else lines
    return next((line for line in after if line[:1].strip()), lines[-1])[:300]


def traceback(failure: str) -> Html:
    """One line that opens to the whole. The browser opens it, so that works while the kernel is busy."""
    summary = tag("summary", error_line(failure))
    return tag("details.failure", summary, tag("pre", readable(failure))) if failure else Html()
