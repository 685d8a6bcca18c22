"""Driving the cells that run while the notebook goes on. One thread serves them all."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Collection
from concurrent.futures import CancelledError

from nbcluster.api import session
from nbcluster.errors import ClusterLostError
from nbcluster.jupyter.execution.run import CellRun, Ending, Phase
from nbcluster.jupyter.kernel import link
from nbcluster.jupyter.output import tracebacks
from nbcluster.jupyter.output.background_line import BackgroundLine
from nbcluster.jupyter.output.status_line import StatusLine, bundle
from nbcluster.jupyter.variables.namespace import NotReady, Variables
from nbcluster.protocol.amounts import listed

_TICK = 0.5
_REPORTS_PER_TICK = 20
_RECORDS = 50
"""How many ended cells' output is kept."""
_IN_THE_FOREGROUND = (
    "nbcluster: No one attends this notebook, so --background cells run in the foreground. If they must run "
    "beside later cells, set NBCLUSTER_BACKGROUND=always, and end the notebook with `%cluster wait`."
)


class BackgroundRuns:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._runs: list[CellRun] = []
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_thread = False
        self._reported = 0
        self._lines: dict[int, BackgroundLine] = {}
        """By the cell's number, the oldest first."""
        self._failures: dict[int, tuple[str, BaseException]] = {}
        """Likewise, those that `wait` has yet to raise, each with the id of its cell in the page."""
        self._refused: list[int] = []
        self._numbers: dict[str, int] = {}
        """Of the latest cell with each `--name`."""
        variables.frontend.shell.events.register("pre_run_cell", self._show_what_was_missed)
        variables.frontend.shell.events.register("pre_run_cell", self._forget_earlier_failure)
        link.of(variables.frontend.shell).on_ending.append(self._warn_of_unfinished)

    @property
    def unfinished(self) -> list[CellRun]:
        """Oldest first."""
        return [run for run in self._runs if not run.cell.has_ended]

    def is_refused(self, name: str) -> bool:
        """Whether the running cell must stay in the foreground, as no one attends the notebook.

        Such a client takes a cell's output and status only until it returns, and then ends the kernel.
        """
        frontend = self._variables.frontend
        self._numbers[name] = frontend.count
        if frontend.here.is_attended or os.environ.get("NBCLUSTER_BACKGROUND") == "always":
            return False
        if not self._refused:
            frontend.shell.kernel.log.warning(_IN_THE_FOREGROUND)
        self._refused.append(frontend.count)
        return True

    def number_of(self, word: object) -> int:
        """The cell that `7`, `In[7]` or a name means."""
        text = str(word).removeprefix("In[").removesuffix("]")
        if not (text.isdecimal() or text in self._numbers):
            raise ValueError(f"No background cell is called {text!r}. Give its --name, or its number.")
        return int(text) if text.isdecimal() else self._numbers[text]

    def wait(self, counts: Collection[int] | None) -> None:
        """For the cells with these numbers, or all. Raises the first error that it has not raised before."""
        frontend, lock = self._variables.frontend, self._variables.lock

        def left() -> list[str]:
            return [run.label for run in self._runs if counts is None or run.count in counts]

        if unknown := set(counts or ()) - {*self._lines, *self._refused}:
            raise ValueError(f"In[{min(unknown)}] is not among the last {_RECORDS} background cells.")
        with StatusLine(frontend.here) as line:
            while True:
                with lock:
                    if lock.wait_for(lambda: not left(), _TICK):
                        break
                line.say(f"Waiting for {listed(left())}.")
                if session.active:
                    session.active.client.prompts.answer()
        chosen = [count for count in self._lines if counts is None or count in counts]
        for count in () if frontend.here.is_attended else chosen:
            if not self._lines[count].was_shown_again:
                self.show_output(count)
        failed = {count: self._failures.pop(count)[1] for count in chosen if count in self._failures}
        if failed:
            frontend.notice(f"{listed(f'In[{count}]' for count in failed)} failed in the background.")
            raise next(iter(failed.values()))

    def _warn_of_unfinished(self) -> None:
        """In the kernel's log, as no cell is left to say it in."""
        if lost := [it.label for it in self.unfinished if not (it.workspace and it.workspace.detached)]:
            self._variables.frontend.shell.kernel.log.warning(
                f"nbcluster: The kernel ends with {listed(lost)} unfinished. `%cluster wait` waits for them."
            )

    def _forget_earlier_failure(self, info: object) -> None:
        """A cell that is run again, perhaps mended, answers for itself."""
        for count, (cell_id, _) in list(self._failures.items()):
            if cell_id and cell_id == self._variables.frontend.here.cell_id:
                del self._failures[count]

    def start(self, run: CellRun) -> None:
        """Inputs that are ready are taken at once. Otherwise it is queued, with the bindings as they are."""
        try:
            with self._variables.lock:
                run.start()
                run.plan()
                self.adopt(run)
        finally:
            if not run.cell.in_background:
                run.close()

    def adopt(self, run: CellRun) -> None:
        with self._variables.atomically():
            run.detach()
            self._give_line(run)
            run.wake = lambda: self._wakes.put(None)
            self._runs = [*self._runs, run]
            run.wake()
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._serve, name="nbcluster-background", daemon=True).start()

    def _give_line(self, run: CellRun) -> None:
        run.line.say("")
        line = run.line = self._lines[run.count] = BackgroundLine(
            run.destination, self._variables.frontend.shell, run.count
        )
        line.open()
        ended = [count for count, each in self._lines.items() if each.has_ended]
        first_failure = min(self._failures, default=None)
        for count in [count for count in ended[:-_RECORDS] if count != first_failure]:
            self._lines.pop(count).close()
            self._failures.pop(count, None)

    def show_output(self, count: int | None) -> None:
        """Again, under the running cell. With no number, that of the latest cell."""
        count = max([*self._lines, *self._refused], default=0) if count is None else count
        if count in self._refused:
            return print(f"In[{count}] ran in the foreground, so its output is under it.")
        line = self._lines.get(count)
        if line is None:
            known = listed(f"In[{each}]" for each in reversed(self._lines)) or "none"
            raise ValueError(f"Output is kept for the last {_RECORDS} background cells, which are: {known}.")
        here, line.was_shown_again = self._variables.frontend.here, line.has_ended
        here.show("display_data", {"data": bundle(line.text or "It has just started."), "metadata": {}})
        here.replay(line.record.outputs)

    def _show_what_was_missed(self, info: object) -> None:
        """A page that was reloaded before it had saved a cell's line has heard nothing more of that cell."""
        here = self._variables.frontend.here
        for count, line in list(self._lines.items()):
            if line.has_ended and not line.is_seen:
                line.is_seen = True
                if line.session != here.session:
                    here.write("stderr", f"nbcluster: In[{count}] has ended since this page was loaded:\n")
                    self.show_output(count)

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
            self._variables.lock.notify_all()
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
        self._variables.frontend.show_reports()
        if error:
            lines = tracebacks.render(shell, error)
            if not run.is_cancelled:
                tracebacks.remember(error)
                self._failures[run.count] = run.destination.cell_id, error
            run.destination.show(
                "error", {"ename": type(error).__name__, "evalue": str(error), "traceback": lines}
            )
        elif ending.shown:
            if ending.value is not None:
                shell.user_ns["_oh"][run.count] = shell.user_ns.get(f"_{run.count}", ending.value)
            run.show_value(*ending.shown)
        for show in ending.afterwards:
            show()
        verb = "Finished" if error is None else "Cancelled" if isinstance(error, CancelledError) else "Failed"
        assert isinstance(run.line, BackgroundLine)
        run.line.end(run.farewell(verb))
        if ending.workspace_must_end:
            threading.Thread(target=run.end_killed_workspace, name="nbcluster-saving", daemon=True).start()
