"""A cell that does not stop when it is interrupted: saying why, and saving its results before a kill."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType

import msgspec

from nbcluster.errors import TimeLimitError
from nbcluster.protocol import messages as m
from nbcluster.protocol import steering
from nbcluster.worker.interrupts import Aborted, Interrupts, sleep_for_ever
from nbcluster.worker.streams import OutputPipe

_REPORT_EVERY = 0.5
_REPORTS_BEFORE_KILL = 3
"""An aborted cell has the time between these to leave its code, which spares its process."""
_KILLED = "The cell was killed, as it did not stop. What it had assigned is saved."


def _main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def _traceback_at(frame: FrameType | None) -> TracebackType | None:
    """As if an error had been raised there."""
    tb = None
    while frame:
        tb, frame = TracebackType(tb, frame, frame.f_lasti, frame.f_lineno or 0), frame.f_back
    while tb and tb.tb_next and not str(tb.tb_frame.f_globals.get("__name__")).startswith("nbcluster."):
        tb = tb.tb_next
    return tb


class Stopping:
    def __init__(self, interrupts: Interrupts, output_pipe: OutputPipe) -> None:
        self._interrupts, self._output_pipe = interrupts, output_pipe
        self._salvage: dict[str, Callable[[BaseException], None]] = {}
        """For the cell whose code is running. The thread that takes the entry out ends the cell."""
        self._watched = ""
        self._overruns: dict[str, str] = {}

    @contextmanager
    def cells_code(self, task: str, salvage: Callable[[BaseException], None]) -> Iterator[None]:
        """`salvage` ends the cell with that error from another thread, if this one cannot."""
        self._salvage = {task: salvage}
        try:
            yield
        finally:
            if self._salvage.pop(task, None) is None:
                sleep_for_ever()

    def past_limit(self, task: str) -> TimeLimitError | None:
        """The error of a cell that its node has aborted for its time limit."""
        overrun = self._overruns.get(task)
        return TimeLimitError(f"The cell {overrun} What it had assigned is kept.") if overrun else None

    def watch(self, interrupt: m.Interrupt) -> None:
        task = interrupt.id
        if interrupt.overrun:
            self._overruns = {task: interrupt.overrun}
        if task != self._watched:
            self._watched = task
            threading.Thread(target=self._watch, args=(task,), name="nbcluster-stopping", daemon=True).start()

    def _watch(self, task: str) -> None:
        interrupts, patience = self._interrupts, _REPORTS_BEFORE_KILL
        while patience:
            time.sleep(_REPORT_EVERY)
            if task not in self._salvage:
                return
            interrupts.wake()
            code = _main_frame().f_code
            place = f"{code.co_name} in {os.path.basename(code.co_filename)}" * os.path.isfile(
                code.co_filename
            )
            report = steering.StopReport(interrupts.has_raised_in(task), place)
            self._output_pipe.publish(steering.STOP_REPORT, msgspec.to_builtins(report), at_once=True)
            patience -= interrupts.wanted.get(task) is Aborted
        error = self.past_limit(task) or KeyboardInterrupt(_KILLED)
        error.with_traceback(_traceback_at(_main_frame()))
        if salvage := self._salvage.pop(task, None):
            interrupts.abandon()
            salvage(error)
