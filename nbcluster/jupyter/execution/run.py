"""One run of a `%%remote` cell. Every kind of cell takes these same steps, on whichever thread drives it."""

import enum
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nbcluster.api import eager_map, session
from nbcluster.cells import pickler
from nbcluster.cells.faults import own_faults
from nbcluster.cells.messages import LARGE, CellRequest, Outcome, Retained
from nbcluster.cells.pickled_variables import collector_paused
from nbcluster.client.client import EXPLAIN_AFTER
from nbcluster.client.connection import Connection
from nbcluster.client.frontend import Origin
from nbcluster.errors import (
    ActorDiedError,
    MemoryLimitError,
    ObjectLostError,
    TimeLimitError,
    UnschedulableError,
    WorkerLostError,
)
from nbcluster.jupyter import interrupts
from nbcluster.jupyter.execution import gathering, killing, layouts, profiling, verdict
from nbcluster.jupyter.execution.arrival import Arrival
from nbcluster.jupyter.execution.commit import commit
from nbcluster.jupyter.execution.keeping import KeptWorkers
from nbcluster.jupyter.execution.layouts import CellOptions, Key
from nbcluster.jupyter.execution.planning import Plan, Planner
from nbcluster.jupyter.execution.source import Source
from nbcluster.jupyter.execution.state import CellState, NotebookState
from nbcluster.jupyter.execution.tasks import CellTasks
from nbcluster.jupyter.execution.warm import WarmWorkers
from nbcluster.jupyter.execution.workspaces import Workspace
from nbcluster.jupyter.output.destination import Destination, Labelled
from nbcluster.jupyter.output.status_line import StatusLine
from nbcluster.jupyter.variables import events as e
from nbcluster.jupyter.variables import foresight
from nbcluster.jupyter.variables.kept import KeptProcess
from nbcluster.jupyter.variables.namespace import NotReady, Variables
from nbcluster.jupyter.variables.versions import Cell, versions_in
from nbcluster.protocol.amounts import show_duration
from nbcluster.protocol.states import Status, checked_transition

_PROCESS_ENDED = (
    KeyboardInterrupt,
    CancelledError,
    WorkerLostError,
    ActorDiedError,
    TimeLimitError,
    MemoryLimitError,
)
_ADVISE_AFTER = 1.5
"""Seconds from an interrupt until a cell that is still running says why. Its worker reports sooner."""


class Phase(enum.Enum):
    QUEUED = "waits for its inputs"
    RESERVING = "has its inputs, and waits for its gang"
    RUNNING = "has been submitted"
    ARRIVING = "has ended, and its results are being loaded"
    DONE = "has its results in place, or has been given up"


TRANSITIONS: dict[Phase, set[Phase]] = {
    Phase.QUEUED: {Phase.RESERVING, Phase.DONE},
    Phase.RESERVING: {Phase.RUNNING, Phase.DONE},
    Phase.RUNNING: {Phase.ARRIVING, Phase.DONE},
    Phase.ARRIVING: {Phase.QUEUED, Phase.DONE},  # Once more, if a store had lost its copy of an input.
    Phase.DONE: set(),
}


@dataclass
class Ending:
    """What the cell shows."""

    value: Any = None
    shown: tuple[dict[str, Any], dict[str, Any]] | None = None
    error: BaseException | None = None
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    missed_interrupt: bool = False
    """The user's interrupt came when the cell's code had ended."""
    workspace_must_end: bool = False


class CellRun:
    def __init__(
        self,
        variables: Variables,
        state: NotebookState,
        kept: KeptWorkers,
        warm: WarmWorkers,
        options: CellOptions,
        source: Source,
        workspace: Workspace | None,
        destination: Destination,
    ) -> None:
        frontend = variables.frontend
        self._variables, self.options, self.source, self.workspace = variables, options, source, workspace
        self.label, self.count, self.destination = frontend.label, frontend.count, destination
        self.name = options.name or self.label
        self.line = StatusLine(self.destination)
        self.tasks = CellTasks(options, self.name, workspace)
        processes = frozenset(workspace.processes.values() if workspace else ())
        self.cell = Cell(self.label, source.reads, processes, has_results=not options.no_out)
        self._state = CellState(state, workspace.own_state if workspace else None)
        self._kept, self._warm = kept, warm
        self._may_keep = not workspace and None in self.tasks.requests
        self._process: KeptProcess | None = None
        """The kept worker that it runs in."""
        self.phase, self.ending = Phase.QUEUED, Ending()
        self.need: NotReady | None = None
        """What it waits for while it is queued."""
        self.wake: Callable[[], None] = lambda: None
        """Called from any thread when it may be able to advance."""
        self.adopts = False
        """Whether the workspace is to report every variable that it has."""
        self.is_cancelled = self._has_retried = False
        self._plans: dict[Key, Plan] = {}
        self._began, self._where = time.monotonic(), ""
        self._stopwatch = profiling.Stopwatch()

    def _move(self, phase: Phase) -> None:
        self.phase = checked_transition(TRANSITIONS, self.phase, phase)

    def start(self) -> None:
        with (
            self._variables.lock,
            own_faults("finding what the cell reads"),
            self._stopwatch.timing("sending"),
        ):
            self._variables.handle(e.CellStarted(self.cell))
            self._state.take(has_own_streams=self.options.background or None not in self.tasks.requests)
            if self.options.background or len(self._variables.table.cells) > 1:
                self._variables.foresee(self.cell)

    def detach(self) -> None:
        """The notebook goes on, and its readers wait for what this cell assigns or changes."""
        variables, cell = self._variables, self.cell
        with variables.atomically():
            if not self.options.background:
                variables.foresee(cell)
                variables.handle(e.CellForeseen(cell, cell.inputs, cell.changes | cell.inputs))
            for plan in self._plans.values():
                plan.expect_other_writers()
            variables.handle(e.CellDetached(cell, foresight.assigned_by(cell, variables.namespace)))

    def advance(self) -> None:
        """Take every step that needs no waiting for other work. An error that it raises ends the run."""
        steps = {
            Phase.QUEUED: self.plan,
            Phase.RESERVING: self._submit,
            Phase.RUNNING: self._watch,
            Phase.ARRIVING: self._arrive,
        }
        while (phase := self.phase) is not Phase.DONE:
            if self.is_cancelled and phase in (Phase.QUEUED, Phase.RESERVING):
                raise CancelledError("The cell was cancelled before it started.")
            steps[phase]()
            if self.phase is phase:
                return

    def plan(self) -> None:
        """Take the inputs, if they are ready."""
        if self.need and self.need.cell and not self.need.cell.has_ended:
            return
        variables = self._variables
        with variables.lock, variables.without_waiting(self.cell), own_faults("sending the cell's inputs"):
            try:
                self._route()
                self._wait_for_workspace()
                with self._stopwatch.timing("sending"):
                    self._plans, self.need = self._make_plans(), None
            except NotReady as need:
                self.need = need.with_traceback(None)
                return
            variables.handle(e.CellPlanned(self.cell))
            if self.cell.has_results and not self.cell.in_background:
                variables.warn_of_overtaking(self.source.reads)
        self._move(Phase.RESERVING)

    def _route(self) -> None:
        if not (self._may_keep and (self._process or self._kept.alive)):
            return
        cell, asked = self.cell, self.options.layout.request
        self._variables.handle(e.CellRouted(cell, None))
        process = self._process = self._kept.needed_by(cell, asked)
        if not (process or self.options.background or self._has_retried):
            process = self._process = self._kept.handy_for(cell, asked)
        self.tasks.requests = {None: process.request_for(asked) if process else asked}
        self._variables.handle(e.CellRouted(cell, process))

    def _wait_for_workspace(self) -> None:
        cell = self.cell
        users = self._variables.table.users_of(cell.processes) if cell.processes else ()
        if earlier := [it for it in users if it.time < cell.time or (it.is_planned and it is not cell)]:
            raise NotReady(earlier[-1])
        if not self._variables.fetching.isdisjoint(self.cell.processes):
            raise NotReady(None)

    def _make_plans(self) -> dict[Key, Plan]:
        variables, client, requests = self._variables, self.tasks.client, self.tasks.requests
        if isinstance(client, Connection):
            client.watcher.mentioned.update(name.partition(".")[0] for name in self.source.reads.imports)
        view, cell_id = variables.view(self.cell), uuid.uuid4().hex
        are_alike = not self.workspace and not gathering.entrywise(view, requests)
        plans: dict[Key, Plan] = {}
        for key, resources in requests.items():
            if are_alike and plans:
                plans[key] = next(iter(plans.values()))
                continue
            process = self.workspace.processes[key] if self.workspace else self._process
            plan = plans[key] = Plan(self._request(cell_id), process, is_rank=isinstance(key, int))
            Planner(variables, client, plan, resources).fill(
                self.cell, gathering.view_for(view, key, requests)
            )
            if resources.wants_gpu and key is None and not process:
                plan.near = self._warm.best_for(plan, self.source.reads.surely_assigned)
            if self.options.background or self.cell.in_background or len(variables.table.cells) > 1:
                plan.expect_other_writers()
        return plans

    def _request(self, cell_id: str) -> CellRequest:
        source, options, keep_alive = self.source, self.options, session.current().config.keep_alive
        return CellRequest(
            cell_id,
            source.code,
            source.filename,
            source.flags,
            result_name="" if source.quiet else f"_{self.count}",
            always_bound=[] if None in self.tasks.requests else sorted(source.reads.surely_assigned),
            sources={source.filename: source.code},
            limit=None if options.no_out else 0 if options.out else LARGE,
            retained=None if self.adopts else Retained(),
            is_one_of_many=None not in self.tasks.requests,
            keep_for=keep_alive if self._may_keep else 0.0,
            warm_for=keep_alive,
            widgets=self.destination.is_notebook,
            profile=options.profile,
        )

    def _submit(self) -> None:
        tasks, frontend = self.tasks, self._variables.frontend
        if not tasks.reserve(self._wake):
            return
        # It may take long, so an interrupt must be able to end it.
        with self._stopwatch.timing("sending"):
            runtime_env = tasks.client.runtime_env(self._state.settings())
        with interrupts.deferred(), self._stopwatch.timing("sending"):
            self._move(Phase.RUNNING)
            for key, plan in self._plans.items():
                origin = Origin(frontend.tag_for(tasks.client.id, self._output_of(key)), self.label)
                self._state.fill(plan.request, layouts.label(key))
                tasks.submit(key, plan, origin, runtime_env, self._wake)
        if self.is_cancelled:
            tasks.interrupt()

    def _wake(self) -> None:
        self.wake()

    def _output_of(self, key: Key) -> Destination | Labelled:
        return self.destination if key is None else Labelled(self.destination, layouts.label(key))

    def _watch(self) -> None:
        if self.tasks.watch():
            self._move(Phase.ARRIVING)

    def _arrive(self) -> None:
        variables, tasks = self._variables, self.tasks
        outcomes, failures = tasks.results()
        losses = (ObjectLostError, UnschedulableError) if self._process else ObjectLostError
        lost_inputs = not outcomes and all(isinstance(each, losses) for each in failures.values())
        if lost_inputs and not self._has_retried and not tasks.by_user:
            return self._queue_again()
        with own_faults("receiving the cell's results"), self._stopwatch.timing("returning"):
            self._note_kept_worker(outcomes.get(None))
            arrivals = {
                key: Arrival(variables, tasks.client, self._plans[key], each)
                for key, each in outcomes.items()
            }
            for arrival in arrivals.values():
                arrival.load(self.line)
            imports = self.source.reads.imports
            pickler.import_quietly(name for name in imports if name.partition(".")[0] in sys.modules)
            error, remarks = verdict.error_of(outcomes, failures, tasks.stopped, tasks.by_user)
            error = error or next((each.loss for each in arrivals.values() if each.loss), None)
            remarks += filter(None, [eager_map.adopt(error)] if error else [])
            if self.is_cancelled and isinstance(error, KeyboardInterrupt):
                error = CancelledError(str(error) or f"Cell {self.name} was cancelled.")
            remarks += verdict.overwritten(outcomes)
            # A collection runs Python code, which lets a local cell write to a dict while it is being read.
            with variables.atomically(), collector_paused():
                remarks += verdict.unnamed_variable(error, variables.view(self.cell), self.source.reads)
                if not outcomes and isinstance(error, _PROCESS_ENDED):
                    remarks += killing.nothing_arrived(variables, self.cell)
                self._move(Phase.DONE)
                for arrival in arrivals.values():
                    self._warm.after_cell(tasks.client, arrival)
                    if self.workspace and arrival.plan.process and arrival.outcome.gpu_has_failed:
                        arrival.plan.process.gpu_has_failed = True
                committed = commit(variables, self.cell, self._plans, arrivals, failed=error is not None)
                remarks += self._state.receive(list(outcomes.values()), self.cell.in_background)
                remarks += self._kept.after_cell(self._process) if self._process else ()
                self._end(outcomes, committed.updates, error, [*committed.warnings, *remarks])

    def _note_kept_worker(self, outcome: Outcome | None) -> None:
        if not (outcome and outcome.kept):
            return
        request, plan = self.tasks.requests[None], self._plans[None]
        if not self._process:
            self._process = KeptProcess(self.tasks.client, outcome.node, outcome.kept, request, self.label)
            plan.process, plan.is_first = self._process, True
        self._process.note_cell(outcome.kept, request)
        self._process.needs |= self.source.reads.later

    def _queue_again(self) -> None:
        variables = self._variables
        for location in {each for plan in self._plans.values() for each in plan.locations}:
            variables.is_lost(location)
        with variables.atomically():
            variables.handle(
                e.CopiesOutdated([each for each in variables.table.stored_copies if each.payload])
            )
            self.tasks.close()
            self._has_retried, self._plans = True, {}
            self._move(Phase.QUEUED)

    def _end(
        self,
        outcomes: dict[Key, Outcome],
        updates: dict[str, Any],
        error: BaseException | None,
        lines: list[str],
    ) -> None:
        if self.workspace and outcomes:
            self.workspace.note_run(self.source.reads, outcomes.values())
        for line in dict.fromkeys(lines):
            self.destination.write("stderr", f"nbcluster: {line}\n")
        self.ending = Ending(updates.get(f"_{self.count}"), None if error else verdict.shown(outcomes), error)
        reached_the_code = any(each.was_interrupted for each in outcomes.values())
        self.ending.workspace_must_end = bool(self.workspace and self.workspace.was_killed)
        self.ending.missed_interrupt = self.tasks.by_user and not reached_the_code
        for key, outcome in outcomes.items():
            show = self._output_of(key).show
            self.ending.afterwards += (partial(show, *message) for message in outcome.afterwards)
        if self.options.profile:
            name_of_cell = self._variables.frontend.name_of_cell
            profile = profiling.show_later(
                self._stopwatch, self._plans, outcomes, self.destination, name_of_cell
            )
            self.ending.afterwards.append(profile)

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    def cancel(self) -> None:
        """From any thread. Further calls do what further interrupts do."""
        self.is_cancelled = True
        if self.phase is Phase.RUNNING:
            self.tasks.interrupt()
        self.wake()

    def report(self) -> None:
        """Bring the status line up to date."""
        elapsed, refs = time.monotonic() - self._began, self.tasks.awaited()
        since_interrupt = time.monotonic() - self.tasks.interrupted_at
        if self.need:
            self.line.say(str(self.need))
        elif refs and self.tasks.interrupts == 1 and since_interrupt > _ADVISE_AFTER:
            report = self.destination.stop_report
            self.line.say(killing.advice(self._variables, self.cell, report, self.workspace))
        elif refs and self.tasks.interrupts > 1 and since_interrupt > _ADVISE_AFTER:
            self.line.say("Killing the cell, once what can be saved is. To give that up, interrupt it again.")
        elif refs and (elapsed >= EXPLAIN_AFTER or self.cell.in_background):
            story = self.tasks.client.glance(refs[0].id)
            if story and story.state is Status.RUNNING:
                self._where = story.place + (f" and {len(refs) - 1} more" if len(refs) > 1 else "")
                running = "Running in the background" if self.cell.in_background else "Running"
                state = "Stopping" if self.tasks.stopped else running
                self.line.say(f"{state} on {self._where} · {show_duration(int(elapsed))}", is_routine=True)
            elif story:
                self.line.say(self.tasks.client.frontend.tell(story), is_routine=not story.stalled)

    def end_killed_workspace(self) -> None:
        """It waits for the workspace's variables."""
        assert self.workspace
        text = killing.end_workspace(self._variables, self.cell, self.workspace)
        self.destination.write("stderr", f"nbcluster: {text}\n")

    def fetch_wanted(self, ending: Ending) -> None:
        """What `--out` names, once the results are in place."""
        for name in self.options.out:
            if name not in self._variables.namespace and not ending.error:
                self.destination.write(
                    "stderr", f"nbcluster: --out names `{name}`, which the cell did not assign.\n"
                )
            if any(
                version.location for _, version in versions_in({name: self._variables.namespace.get(name)})
            ):
                with self._stopwatch.timing("returning"):
                    self._variables.fetch_bound(name)

    def close(self) -> Ending:
        """Give back whatever it holds, however it ended."""
        with self._variables.atomically():
            if self.cell in self._variables.table.cells:
                plans = self._plans if self.tasks.refs else {}
                commit(self._variables, self.cell, plans, {}, failed=True)
            self.tasks.close()
            ending, self.ending, self._plans, self.need = self.ending, Ending(), {}, None
            if self.phase is not Phase.DONE:
                self._move(Phase.DONE)
        return ending

    def farewell(self, verb: str) -> str:
        where = f" on {self._where}" if self._where else ""
        return f"{verb}{where} after {show_duration(time.monotonic() - self._began)}."

    def show_value(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        if data:  # A value that displays itself, such as a plotly figure, has none.
            content = {"data": data, "metadata": metadata, "execution_count": self.count}
            self.destination.show("execute_result", content)
