"""What outlives a cell and would go on working in the notebook: threads, asyncio tasks and controls."""

import sys
import threading
from typing import Any, NamedTuple

from nbcluster.cells import calls
from nbcluster.cells.pickler import Namespace
from nbcluster.cells.results import Home
from nbcluster.worker import process


def users_threads() -> list[threading.Thread]:
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    return [each for each in others if not each.name.startswith("nbcluster")]


class Running(NamedTuple):
    threads: set[threading.Thread]
    """Those that run the notebook's code, or are about to."""
    tasks: set[Any]
    widgets: set[str]


def running(namespace: Namespace) -> Running:
    import asyncio

    return Running(
        {each for each in users_threads() if _runs_code_of(each, namespace)},
        asyncio.all_tasks(process.runner.event_loop()),
        set(_widgets()),
    )


def _widgets() -> dict[str, Any]:
    return dict(getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {}))


def _is_control(widget: Any) -> bool:
    """Only those that take input can be disabled."""
    return bool(widget.has_trait("disabled") and not widget.disabled)


def _runs_code_of(thread: threading.Thread, namespace: Namespace) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    while frame and frame.f_globals is not namespace:
        frame = frame.f_back
    return bool(frame or calls.code_in(vars(thread).get("function"), namespace))  # A `Timer` waits first.


def settle(namespace: Namespace, earlier: Running, home: Home) -> list[str]:
    """Returns warnings for those that were not running `earlier`. A task that loses its variables ends."""
    now, texts, keeps_variables = running(namespace), [], home is not Home.PLAIN
    threads = now.threads - earlier.threads
    if threads:
        fate = (
            "What it changes reaches the notebook only when a later cell in that process reads it."
            if keeps_variables
            else "It loses the cell's variables now, and what it changes does not reach the notebook."
        )
        texts.append(
            f"The thread {min(each.name for each in threads)!r} has outlived this cell. {fate} "
            "Join it in the cell, or use --background to go on while a cell runs."
        )
    for task in () if keeps_variables else now.tasks:
        task.cancel()
    if now.tasks - earlier.tasks:
        texts.append(
            "An asyncio task has outlived this cell, and a worker runs none between cells. "
            "Await it in the cell, or use --background to go on while a cell runs."
        )
    new = (each for key, each in _widgets().items() if key not in earlier.widgets)
    if home is not Home.WORKSPACE and any(map(_is_control, new)):
        texts.append("This cell's widgets hear no more clicks. To keep them working, add --workspace NAME.")
    return texts
