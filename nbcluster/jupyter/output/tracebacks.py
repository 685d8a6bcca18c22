"""Tracebacks with the user's lines and none of ours. `NBCLUSTER_DEBUG=1` leaves ours in."""

import os
import sys
import traceback
from types import TracebackType
from typing import Any

from nbcluster.values.exceptions import is_ours, users_frames


def _cleaned(tb: TracebackType | None) -> TracebackType | None:
    """Also without the line that IPython wrote to call a magic of ours."""
    step = tb
    while step:
        if step.tb_frame.f_globals.get("__name__") == "nbcluster.jupyter.magics":
            tb = step
        step = step.tb_next
    return users_frames(tb)


def install(shell: Any) -> None:
    show = shell.showtraceback

    def showtraceback(exc_tuple: Any = None, *args: Any, **options: Any) -> Any:
        raised: Any = exc_tuple or sys.exc_info()
        kind, error, tb = raised
        ours = any(is_ours(frame) for frame, _ in traceback.walk_tb(tb))
        if ours and not args and not os.environ.get("NBCLUSTER_DEBUG"):
            tb = _cleaned(tb)
            if issubclass(kind, SyntaxError) or (tb is None and not hasattr(error, "_render_traceback_")):
                remember(error.with_traceback(tb))
                shell._showtraceback(kind, error, render(shell, error))
                return None
            exc_tuple, options = (kind, error.with_traceback(tb), tb), options | {"tb_offset": 0}
        return show(exc_tuple, *args, **options)

    shell.showtraceback = showtraceback


def remember(error: BaseException) -> None:
    """As the last error, for `%debug` and `%tb`."""
    error = error.with_traceback(users_frames(error.__traceback__))
    vars(sys).update(last_type=type(error), last_value=error, last_traceback=error.__traceback__)
    if sys.version_info >= (3, 12):
        sys.last_exc = error


def render(shell: Any, error: BaseException) -> list[str]:
    """As IPython would print it."""
    kind, tb = type(error), users_frames(error.__traceback__)
    if isinstance(error, SyntaxError):
        lines = shell.SyntaxTB.structured_traceback(kind, error, traceback.extract_tb(tb))
    elif tb is None and error.__cause__ is None:
        lines = shell.InteractiveTB.get_exception_only(kind, error)
    else:
        lines = shell.InteractiveTB.structured_traceback(kind, error, tb, tb_offset=0)
    return list(lines)
