"""A kernel's remote cells, variables and workspaces, and their ties to IPython."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbcluster.cells.faults import own_faults
from nbcluster.errors import ClusterError
from nbcluster.jupyter.execution import source
from nbcluster.jupyter.execution.background import BackgroundRuns
from nbcluster.jupyter.execution.foreground import ForegroundRun
from nbcluster.jupyter.execution.keeping import KeptWorkers
from nbcluster.jupyter.execution.layouts import CellOptions
from nbcluster.jupyter.execution.peeking import Peeker
from nbcluster.jupyter.execution.run import CellRun, Ending, Phase
from nbcluster.jupyter.execution.state import NotebookState
from nbcluster.jupyter.execution.warm import WarmWorkers
from nbcluster.jupyter.execution.workspaces import Workspace, Workspaces
from nbcluster.jupyter.frontend import NotebookFrontend
from nbcluster.jupyter.output.destination import Destination
from nbcluster.jupyter.output.remote_comms import CommMessage
from nbcluster.jupyter.variables.local_cells import Fetcher
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import latest
from nbcluster.protocol.amounts import listed

_CALLBACK = "a widget"
"""The name of a cell that hands a front end's message to a workspace."""


class Notebook:
    def __init__(self, frontend: NotebookFrontend) -> None:
        self.shell = shell = frontend.shell
        self.variables = Variables(frontend)
        self.workspaces = Workspaces(self.variables)
        self.kept = KeptWorkers(self.variables)
        self._warm = WarmWorkers(self.variables)
        self.background = BackgroundRuns(self.variables)
        self._state = NotebookState(frontend.notice)
        self._afterwards: list[Callable[[], None]] = []
        frontend.on_shutdown, frontend.on_close = self._before_shutdown, self.workspaces.close
        frontend.on_kept_worker_ended = self.kept.worker_ended
        frontend.on_peek = Peeker(self.variables, self.background, self.workspaces).peek
        self._foreground: CellRun | None = None
        frontend.comms.on_message = self._pass_to_widget
        frontend.comms.waits_for_kernel = self._is_between_cells
        self.fetcher = Fetcher(self.variables, self._state.catch_up)
        shell.ast_transformers.append(self.fetcher)
        shell.events.register("post_execute", self._cell_ends)

    @property
    def unfinished(self) -> list[CellRun]:
        """Oldest first. It takes no lock."""
        return [*self.background.unfinished, *filter(None, [self._foreground])]

    def prepare(self, options: CellOptions, line: str, body: str) -> CellRun:
        """Raises ValueError for a bad workspace, and SyntaxError for bad code. Nothing runs yet."""
        code = source.prepare(self.shell, line, body, self.variables.frontend.count)
        code.reads.names.update(options.also_in)
        workspace = self.workspaces.for_cell(options) if options.workspace else None
        if (
            options.background
            and not (workspace and workspace.detached)
            and self.background.is_refused(options.name)
        ):
            options = replace(options, background=False)
        if workspace is None:
            return self._new_run(options, code, None)
        workspace.files = workspace.files if options.files is None else options.files
        return self._new_run(
            replace(options, layout=workspace.layout, files=workspace.files), code, workspace
        )

    def _new_run(
        self,
        options: CellOptions,
        code: source.Source,
        workspace: Workspace | None,
        under: Destination | None = None,
    ) -> CellRun:
        under = under or self.variables.frontend.here
        return CellRun(self.variables, self._state, self.kept, self._warm, options, code, workspace, under)

    def run(self, run: CellRun) -> Any:
        """The cell's last value."""
        if run.options.background:
            return self.background.start(run)
        self._foreground = run
        try:
            ending = ForegroundRun(run, self.variables, self.background).to_the_end()
        finally:
            self._foreground = None
        self._afterwards += ending.afterwards
        if ending.workspace_must_end:
            run.end_killed_workspace()
        if not ending.missed_interrupt:
            run.fetch_wanted(ending)
        if ending.error:
            raise ending.error
        value = self._value_to_show(run, ending)
        if ending.missed_interrupt:  # The cells that are queued in the kernel must not run.
            self.shell.displayhook(value)
            raise KeyboardInterrupt("The cell had already ended, and its results are in place.")
        return value

    def _value_to_show(self, run: CellRun, ending: Ending) -> Any:
        value, shown = latest(ending.value), ending.shown
        if shown and value is None:
            run.show_value(*shown)
        elif shown:
            # Its own formatting would show a stand-in, or need the packages that only the node has.
            hook = self.shell.displayhook
            usual = type(hook).compute_format_data
            hook.compute_format_data = lambda result: shown if result is value else usual(hook, result)
        return value

    def _is_between_cells(self, worker: str) -> bool:
        """Whether it is a workspace that runs none of the user's cells. It takes no lock."""
        workspace = self.workspaces.with_worker(worker)
        return bool(workspace) and not any(
            run.workspace is workspace and run.phase is Phase.RUNNING and run.name != _CALLBACK
            for run in self.unfinished
        )

    def _pass_to_widget(self, message: CommMessage) -> None:
        """An idle workspace takes it as a cell, so that callbacks share the notebook's variables."""
        workspace = self.workspaces.with_worker(message.worker)
        if workspace is None or self.workspaces.is_busy(workspace) or workspace.ending():
            return self.variables.frontend.comms.pass_to_worker(message)
        options = CellOptions(
            workspace.layout, name=_CALLBACK, workspace=workspace.name, files=workspace.files
        )
        code = source.for_widget(message.pickled, workspace.names_read)
        try:
            self._state.catch_up()
            self.run(self._new_run(options, code, workspace, message.destination))
        except (Exception, KeyboardInterrupt) as error:
            message.destination.write("stderr", f"nbcluster: A widget's callback did not finish: {error!r}\n")
        self._cell_ends()

    def attach(self, name: str) -> list[str]:
        """Bind a detached workspace's variables, and return their names."""
        known = self.workspaces.by_name.get(name)
        if known and not known.ending():
            raise ValueError(f"Workspace {name!r} belongs to this kernel already.")
        workspace, namespace = self.workspaces.adopt(name), self.variables.namespace
        options = CellOptions(workspace.layout, name=f"attaching {name}", workspace=name, files=())
        nothing = source.prepare(self.shell, "", "", self.variables.frontend.count)
        run, before = self._new_run(options, nothing, workspace), namespace.copy()
        run.adopts = True
        self.run(run)
        self.workspaces.by_name[name] = workspace
        bound = (key for key, value in namespace.items() if key not in before or before[key] is not value)
        return sorted(key for key in bound if not key.startswith("_"))

    def keep(self, name: str) -> Workspace:
        """Turn a kept worker into a workspace of this name."""
        process = self.kept.find(name)
        if self.kept.is_in_use(process):
            raise ClusterError(f"A background cell is using {process.title}. Try again when it has ended.")
        return self.workspaces.take_over(name, process)

    def _cell_ends(self) -> None:
        vars(self.shell.displayhook).pop("compute_format_data", None)
        self.fetcher.later = []
        afterwards, self._afterwards = self._afterwards, []
        for show in afterwards:
            show()
        with own_faults("freeing variables"):
            self.workspaces.forget_unstarted()
            self.kept.tidy()
            self.variables.tidy()
            self._warm.tidy()

    def _before_shutdown(self, discard: bool) -> None:
        if not discard:
            try:
                self._save_all()
            except ClusterError as error:
                raise ClusterError(
                    f"The cluster was not stopped. {error} `%cluster stop --discard` or "
                    "nbc.shutdown(discard=True) stops it anyway."
                ) from None
        for run in self.background.unfinished:
            run.is_cancelled = True
        self.kept.leave()
        self.workspaces.leave()

    def _save_all(self) -> None:
        runs = self.background.unfinished
        if labels := [run.label for run in runs if not (run.workspace and run.workspace.detached)]:
            raise ClusterError(f"{listed(labels)} is still running in the background.")
        detached = (each for each in self.workspaces.by_name.values() if each.detached)
        staying = [process for each in detached for process in each.processes.values()]
        kept = self.kept.alive
        self.variables.rescue(
            lambda it: it.process not in staying and not (it.process in kept and it.unpicklable)
        )
