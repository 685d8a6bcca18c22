"""A kernel's remote cells: running one in the foreground, and tidying up after every cell."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from nbcluster.errors import ClusterError, ClusterLostError
from nbcluster.jupyter import background, fetching, options, source, workspaces
from nbcluster.jupyter.background import Background, NotReady
from nbcluster.jupyter.front import NotebookFrontend
from nbcluster.jupyter.homes import Kept, quoted
from nbcluster.jupyter.job import Job, Result
from nbcluster.jupyter.ledger import Ledger
from nbcluster.jupyter.options import CellOptions
from nbcluster.jupyter.workspaces import Workspace, Workspaces
from nbcluster.protocol.amounts import listed


class Notebook:
    def __init__(self, front: NotebookFrontend) -> None:
        self.shell = shell = front.shell
        self.ledger = Ledger(front)
        self.workspaces = Workspaces(self.ledger)
        self._afterwards: list[Callable[[], None]] = []
        workspaces.current[:] = [self.workspaces]
        front.on_shutdown = self._before_shutdown
        shell.ast_transformers.append(fetching.Fetcher(self.ledger))
        shell.events.register("post_execute", self._cell_ends)

    def prepare(self, line: str, body: str) -> Job:
        """Raises ValueError or TypeError for a bad line, and SyntaxError for bad code. Nothing runs yet."""
        asked = options.parse(line, self.ledger.namespace)
        if unknown := [name for name in asked.also_in if name not in self.ledger.namespace]:
            raise ValueError(f"--in names {quoted(unknown)}, which the notebook does not have.")
        code = source.prepare(self.shell, line, body, self.ledger.front.count)
        code.reads.names.update(asked.also_in)
        return self._job(asked, code, self.workspaces.for_cell(asked) if asked.workspace else None)

    def _job(self, asked: CellOptions, code: source.Source, workspace: Workspace | None) -> Job:
        return Job(
            self.ledger, replace(asked, layout=workspace.layout) if workspace else asked, code, workspace
        )

    def run(self, job: Job) -> Any:
        """The cell's last value."""
        if job.options.background:
            return Background(self.ledger, job).start()
        try:
            self._submit_and_wait(job)
            if job.lost_an_input():
                job.forget_inputs()
                self._submit_and_wait(job)
            result = job.unpack()
        except ClusterLostError as error:
            if job.client.ended or not job.is_submitted:
                job.close()
                raise
            job.options = replace(job.options, background=True)
            Background(self.ledger, job).start(submitted=True)
            raise ClusterLostError(f"{error} Meanwhile this cell goes on in the background.") from None
        except BaseException:
            job.close()
            raise
        job.close()
        return self._conclude(job, result)

    def _submit_and_wait(self, job: Job) -> None:
        ledger = self.ledger
        while True:
            cells = list(ledger.background)
            try:
                for earlier in cells:
                    if earlier.needs(job.workspace):
                        raise NotReady(earlier, "")
                job.pack(ledger.namespace, partial(background.check, cells, ledger.namespace))
                break
            except NotReady as need:
                earlier, name = need.earlier, need.name
            earlier.wait(name, job.line)
        job.submit()
        while True:
            try:
                return job.wait()
            except KeyboardInterrupt:
                job.interrupt()

    def _conclude(self, job: Job, result: Result) -> Any:
        with self.ledger.lock:
            background.commit(result.updates, self.ledger.namespace)
        self._afterwards += result.afterwards
        job.fetch_wanted(result)
        if result.error:
            raise result.error
        if result.shown and result.value is None:
            job.show_value(*result.shown)
        elif result.shown:
            # Its own formatting would show a stand-in, or need the packages that only the node has.
            hook = self.shell.displayhook
            usual = type(hook).compute_format_data
            hook.compute_format_data = lambda value: (
                result.shown if value is result.value else usual(hook, value)
            )
        return result.value

    def attach(self, name: str) -> list[str]:
        """Bind a detached workspace's variables, and return their names."""
        known = self.workspaces.by_name.get(name)
        if known and not known.ending():
            raise ValueError(f"Workspace {name!r} belongs to this kernel already.")
        workspace, namespace = self.workspaces.adopt(name), self.ledger.namespace
        asked = replace(options.parse("", namespace), workspace=name, name=f"attaching {name}")
        job, before = (
            self._job(asked, source.prepare(self.shell, "", "", self.ledger.front.count), workspace),
            namespace.copy(),
        )
        job.adopts = True
        self.run(job)
        self.workspaces.by_name[name] = workspace
        return sorted(
            key for key, value in namespace.items() if before.get(key, job) is not value and key[0] != "_"
        )

    def _cell_ends(self) -> None:
        vars(self.shell.displayhook).pop("compute_format_data", None)
        afterwards, self._afterwards = self._afterwards, []
        for show in afterwards:
            show()
        with self.ledger.lock:
            self.ledger.prune()
            self.workspaces.prune()

    def _before_shutdown(self, discard: bool) -> None:
        staying = [
            p for each in self.workspaces.by_name.values() if each.detached for p in each.processes.values()
        ]
        running = [each.job for each in self.ledger.background]
        running = [job for job in running if not (job.workspace and job.workspace.detached)]
        try:
            if running and not discard:
                raise ClusterError(
                    f"{listed(job.label for job in running)} is still running in the background."
                )
            if not discard:
                fetching.rescue(
                    self.ledger, lambda home: not (isinstance(home, Kept) and home.process in staying)
                )
        except ClusterError as error:
            raise ClusterError(
                f"The cluster was not stopped. {error} `%cluster stop --discard` or "
                "nbc.shutdown(discard=True) stops it anyway."
            ) from None
        for each in list(self.ledger.background):
            each.cancelled = True
        for workspace in self.workspaces.by_name.values():
            for process in workspace.processes.values():
                process.ending = (
                    f"This kernel has left its cluster; `%cluster attach {workspace.name}` brings it back."
                    if workspace.detached
                    else "Its cluster was stopped."
                )
        self.workspaces.by_name.clear()
