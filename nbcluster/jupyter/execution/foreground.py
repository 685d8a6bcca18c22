"""Driving a cell while the kernel waits for it, and deciding what an interrupt means at each step."""

import contextlib
import queue
import time

from nbcluster.errors import ClusterLostError
from nbcluster.jupyter import interrupts
from nbcluster.jupyter.execution.background import BackgroundRuns
from nbcluster.jupyter.execution.run import CellRun, Ending, Phase
from nbcluster.jupyter.variables.namespace import Variables

_TICK = 0.5
_DOUBLE_CLICK = 1.0
_SHUTDOWN_FOLLOWS_WITHIN = 2.0


class _KernelEnds(Exception):
    """The interrupt was not the user's."""


class ForegroundRun:
    def __init__(self, run: CellRun, variables: Variables, background: BackgroundRuns) -> None:
        self._run, self._variables, self._background = run, variables, background
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._unanswered = 0
        """Interrupts that have not been passed on to the cell's code."""
        self._interrupted_at = -_DOUBLE_CLICK
        run.wake = lambda: self._wakes.put(None)

    def to_the_end(self) -> Ending:
        run = self._run
        with interrupts.handled_by(self._on_interrupt):
            try:
                run.start()
                self._drive()
            except BaseException as error:
                with interrupts.handled_by(lambda: None):
                    self._give_up(error)
                raise
            ending = run.close()
            run.line.say("")
        ending.missed_interrupt |= bool(self._unanswered)
        return ending

    def _on_interrupt(self) -> None:
        phase, now = self._run.phase, time.monotonic()
        if now < self._interrupted_at + _DOUBLE_CLICK:
            return
        self._interrupted_at = now
        if phase in (Phase.QUEUED, Phase.RESERVING) or (phase is Phase.ARRIVING and self._unanswered):
            raise KeyboardInterrupt
        self._unanswered += 1
        self._wakes.put(None)
        if phase is Phase.ARRIVING:
            self._run.line.say(
                "The cell has ended. Interrupt again to receive its results in the background."
            )

    def _drive(self) -> None:
        run = self._run
        while True:
            run.advance()
            if run.phase is Phase.DONE:
                return
            while self._unanswered and run.phase is Phase.RUNNING:
                if (
                    run.workspace
                    and run.workspace.detached
                    and not run.tasks.by_user
                    and self._kernel_is_ending()
                ):
                    raise _KernelEnds
                self._unanswered -= 1
                run.tasks.interrupt()
            if not self._wait():
                self._answer_prompts()
                run.report()

    def _answer_prompts(self) -> None:
        try:
            self._run.tasks.client.prompts.answer()
        except KeyboardInterrupt:
            self._on_interrupt()

    def _kernel_is_ending(self) -> bool:
        """Jupyter interrupts a kernel just before it asks it to shut down or restart."""
        shell, deadline = self._variables.frontend.shell, time.monotonic() + _SHUTDOWN_FOLLOWS_WITHIN
        while not shell.exit_now and time.monotonic() < deadline:
            time.sleep(0.02)
        return bool(shell.exit_now)

    def _wait(self) -> bool:
        """False if nothing has happened for a while."""
        if need := self._run.need:
            with self._variables.lock:
                return self._variables.lock.wait_for(lambda: bool(need.cell and need.cell.has_ended), _TICK)
        with contextlib.suppress(queue.Empty):
            return self._wakes.get(timeout=_TICK) is None
        return False

    def _give_up(self, error: BaseException) -> None:
        """A cell whose results may still come is not ended, but goes on in the background."""
        run = self._run
        is_outage = isinstance(error, ClusterLostError) and not run.tasks.client.ended
        if is_outage and run.phase in (Phase.RUNNING, Phase.ARRIVING):
            self._background.adopt(run)
            raise ClusterLostError(f"{error} Meanwhile this cell goes on in the background.") from None
        if isinstance(error, _KernelEnds):
            self._background.adopt(run)
            raise KeyboardInterrupt("The kernel is ending, and this detached cell goes on.") from None
        if isinstance(error, KeyboardInterrupt) and run.phase is Phase.ARRIVING:
            self._background.adopt(run)
            raise KeyboardInterrupt("The cell has ended, and its results arrive in the background.") from None
        run.close()
        run.line.say("")
