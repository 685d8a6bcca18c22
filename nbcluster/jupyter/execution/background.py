"""Driving the cells that run while the notebook goes on. One thread serves them all."""

import contextlib
import queue
import threading
import time
from concurrent.futures import CancelledError

from nbcluster.errors import ClusterLostError
from nbcluster.jupyter.execution.run import CellRun, Ending, Phase
from nbcluster.jupyter.output import tracebacks
from nbcluster.jupyter.variables.namespace import NotReady, Variables

_TICK = 0.5
_REPORTS_PER_TICK = 20


class BackgroundRuns:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._runs: list[CellRun] = []
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_thread = False
        self._reported = 0

    @property
    def unfinished(self) -> list[CellRun]:
        """Oldest first."""
        return [run for run in self._runs if not run.cell.has_ended]

    def start(self, run: CellRun) -> None:
        """Inputs that are ready are taken at once. Otherwise it is queued, with the bindings as they are."""
        try:
            with self._variables.lock:
                run.start()
                run.plan()
                self.adopt(run)
        finally:
            if not run.cell.is_detached:
                run.close()

    def adopt(self, run: CellRun) -> None:
        with self._variables.atomically():
            run.detach()
            run.wake = lambda: self._wakes.put(None)
            self._runs = [*self._runs, run]
            run.wake()
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._serve, name="nbcluster-background", daemon=True).start()

    def _serve(self) -> None:
        """It ends with the last cell."""
        due = time.monotonic() + _TICK
        while self._advance_all():
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=max(0, due - time.monotonic()))
                while True:
                    self._wakes.get_nowait()
            if time.monotonic() >= due:
                self._report()
                due = time.monotonic() + _TICK

    def _advance_all(self) -> bool:
        for run in self._runs:
            self._advance(run)
        with self._variables.lock:
            self._runs = [run for run in self._runs if run.phase is not Phase.DONE]
            self._has_thread = bool(self._runs)
            return self._has_thread

    def _report(self) -> None:
        """Each report asks the head, so with many cells they take turns."""
        runs = self._runs
        for _ in range(min(len(runs), _REPORTS_PER_TICK)):
            self._reported += 1
            if not (run := runs[self._reported % len(runs)]).tasks.client.lost:
                run.report()

    def _advance(self, run: CellRun) -> None:
        try:
            run.advance()
        except BaseException as error:
            is_outage = isinstance(error, ClusterLostError) and not run.tasks.client.ended
            if is_outage and run.phase in (Phase.RUNNING, Phase.ARRIVING):
                return run.line.say(str(error))
            run.close()
            return self._show(run, Ending(error=error))
        if run.phase is Phase.DONE:
            ending = run.close()
            try:
                with self._variables.without_waiting(run.cell), contextlib.suppress(NotReady):
                    run.fetch_wanted(ending)
            except Exception as error:
                ending.error = ending.error or error
            self._show(run, ending)

    def _show(self, run: CellRun, ending: Ending) -> None:
        shell, error = self._variables.frontend.shell, ending.error
        if run.is_cancelled and isinstance(error, KeyboardInterrupt):
            error = CancelledError(str(error) or f"Cell {run.name} was cancelled.")
        if error:
            lines = tracebacks.render(shell, error)
            run.destination.show(
                "error", {"ename": type(error).__name__, "evalue": str(error), "traceback": lines}
            )
        elif ending.shown:
            if ending.value is not None:
                shell.user_ns["_oh"][run.count] = shell.user_ns.get(f"_{run.count}", ending.value)
            run.show_value(*ending.shown)
        for show in ending.afterwards:
            show()
        if error is None:
            run.say_farewell("Finished")
        else:
            run.say_farewell("Cancelled" if isinstance(error, CancelledError) else "Failed")
