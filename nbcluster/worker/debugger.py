"""IPython's debugger in a worker, for `breakpoint()` and `%debug`. It prompts through the notebook."""

import ast
import contextlib
import linecache
import sys
from types import FrameType, TracebackType
from typing import Any

import IPython
from IPython.core import debugger

from nbcluster.protocol import steering
from nbcluster.values.exceptions import is_ours
from nbcluster.worker.channel import WorkerFrontend

_NOT_KEPT = "nbcluster: The notebook does not see what you assign here. To keep it, assign it in a cell."


def _assigns(line: str) -> bool:
    with contextlib.suppress(SyntaxError):
        statements = ast.parse(line.removeprefix("!").strip()).body
        return any(
            isinstance(it, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete) for it in statements
        )
    return False


class Debugger(debugger.InterruptiblePdb):
    def __init__(self, work: WorkerFrontend, console: steering.Console, has_callers: bool = False) -> None:
        """While it is in use, this thread prints to the console, which may be far from the work's cell."""
        work.console_tag.set(console.tag)
        for filename, source in console.sources.items():
            linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        # With pdb's own handler for SIGINT, Stop would no longer reach this worker's later tasks.
        super().__init__(skip=["nbcluster.*"], nosigint=True)
        self._work, self._has_callers = work, has_callers
        self.has_gone_up = self._cell_has_ended = False

    def default(self, line: str) -> None:
        if self._cell_has_ended and _assigns(line):
            self.message(_NOT_KEPT)
        super().default(line)  # type: ignore[no-untyped-call]

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[Any, int]:
        """Without our frames, and without those that started the worker."""
        stack, index = super().get_stack(f, t)  # type: ignore[no-untyped-call]
        first = next((number for number, (frame, _) in enumerate(stack) if is_ours(frame)), 0)
        users = [each for each in stack[first:] if not is_ours(each[0])]
        return (users, len(users) - 1) if users else (stack, index)

    def set_continue(self) -> None:
        if not self.breaks:
            self._work.console_tag.set("")
        super().set_continue()

    def do_up(self, arg: str) -> Any:
        """u(p) [count]
        Move to an older frame. Above the worker's oldest are those of the code that waited for it.
        """
        if self._has_callers and self.curindex == 0:
            self.has_gone_up = True
            return self.do_quit("")
        return super().do_up(arg)  # type: ignore[no-untyped-call]

    do_u = do_up

    def post_mortem(self, error: BaseException, tb: TracebackType) -> None:
        self._cell_has_ended = self._work.current()[0].kind == "cell"
        self.reset()
        self.botframe = tb.tb_frame
        # From 8.16 it takes an exception, and can then move along its chain.
        subject = error.with_traceback(tb) if IPython.version_info >= (8, 16) else tb
        self.interaction(None, subject)  # type: ignore[no-untyped-call]
        sys.stdout.flush()
