"""`nbc.peek`: finding the process that has an expression's variables as they are now, and asking it."""

import ast
import contextlib
import copy
import linecache
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nbcluster.api import session
from nbcluster.cells import calls
from nbcluster.cells.analysis import reads
from nbcluster.cells.objects.kinds import is_code
from nbcluster.cells.pickler import CellPickler
from nbcluster.cells.stand_ins import Gathered
from nbcluster.client import refs
from nbcluster.client.client import EXPLAIN_AFTER
from nbcluster.errors import ClusterError
from nbcluster.jupyter.execution.background import BackgroundRuns
from nbcluster.jupyter.execution.layouts import Key
from nbcluster.jupyter.execution.run import CellRun
from nbcluster.jupyter.execution.workspaces import Workspaces
from nbcluster.jupyter.output.status_line import StatusLine
from nbcluster.jupyter.variables.kept import KeptProcess
from nbcluster.jupyter.variables.locations import WorkspaceProcess
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import Version, version_of, versions_in
from nbcluster.protocol import messages as m
from nbcluster.protocol import steering
from nbcluster.protocol.amounts import listed
from nbcluster.protocol.ids import maker_of
from nbcluster.values import exceptions, pickling

_AGAIN = 0.05
_BUSY = (
    "Waiting for the worker, which is copying the value, or is in compiled code that lets nothing else run."
)


class _NotNow(Exception):
    """The cell has yet to begin or to assign a name, or its results are on their way."""


@dataclass
class _Target:
    workers: Mapping[Key, str]
    """For each copy, the id of its task, its actor or its process."""
    names: set[str]
    """Those that it has. The notebook sends the expression's others along."""
    run: CellRun | None = None


def _assigned(run: CellRun) -> set[str]:
    return run.cell.reads.assigned - run.cell.reads.imported


def _address(process: WorkspaceProcess) -> str:
    if isinstance(process, KeptProcess) and process.is_kept:
        return process.worker.id
    return process.actor.id if process.actor else ""


class Peeker:
    def __init__(self, variables: Variables, background: BackgroundRuns, workspaces: Workspaces) -> None:
        self._variables, self._background, self._workspaces = variables, background, workspaces
        self._told: list[str] = []
        """The cells that a notice last named as having a variable each."""

    def peek(self, expression: str, where: object) -> Any:
        code = compile(expression, "<peek>", "eval")
        linecache.cache["<peek>"] = len(expression), None, expression.splitlines(keepends=True), "<peek>"
        namespace = self._variables.namespace
        named = reads.find(ast.parse(expression), lambda text: text).names
        names = calls.follow(named, namespace.copy(), namespace)[0].names
        began = time.monotonic()
        with StatusLine(self._variables.frontend.here) as line:
            while True:
                with self._variables.lock:
                    target = self._target(named, names, where)
                if target is None:
                    self._bring(names)
                    return copy.deepcopy(eval(code, self._variables.namespace.copy()))
                try:
                    return self._ask(target, expression, names, line)
                except _NotNow as reason:
                    if time.monotonic() - began > EXPLAIN_AFTER:
                        line.say(str(reason))
                time.sleep(_AGAIN)

    def _bring(self, names: set[str]) -> None:
        """As a local cell that read them would."""
        variables = self._variables
        for name in names:
            variables.wait_for(name)
            if version := version_of(variables.namespace.get(name)):
                variables.fetch(version)

    def _target(self, named: set[str], names: set[str], where: object) -> _Target | None:
        """None if the notebook has the latest values. `names` adds what the `named` functions read."""
        runs, workspace = self._background.unfinished, self._workspaces.by_name.get(str(where))
        if where is not None:
            label = f"In[{where}]" if str(where).isdecimal() else str(where)
            runs = [
                it for it in runs if label in (it.label, it.name) or (workspace and it.workspace is workspace)
            ]
            if not (runs or workspace):
                known = [*(each.name for each in self._background.unfinished), *self._workspaces.by_name]
                raise ValueError(
                    f"No running cell or workspace is called {label!r}. "
                    f"There are: {listed(known) or 'none'}. Leave it out to read the notebook's variables."
                )
        else:
            runs = self._likeliest(runs, named) or self._likeliest(runs, names)
        if runs:
            run = [each for each in runs if each.tasks.refs][-1:] or runs[:1]
            return self._cell(run[0], names)
        residents = self._residents(names)
        processes = workspace.processes if workspace else self._holders(residents)
        workers = {key: _address(process) for key, process in processes.items()}
        return _Target(workers, set(residents)) if workers else None

    def _likeliest(self, runs: list[CellRun], names: set[str]) -> list[CellRun]:
        """The cells that write one of these names, or else that may change one unseen."""
        namespace = self._variables.namespace
        data = {name for name in names if not is_code(namespace.get(name))}
        found = [run for run in runs if data & (_assigned(run) | run.cell.changes)]
        found = found or [run for run in runs if run.tasks.refs and data & run.cell.inputs]
        running = [run for run in found if run.tasks.refs]
        labels = [run.label for run in running]
        if len(running) > 1 and labels != self._told:
            self._told = labels
            self._variables.frontend.notice(
                f"{listed(labels)} each have their own. This is {labels[-1]}'s; for another's, "
                f"use nbc.peek(..., {running[0].count})."
            )
        return found

    def _cell(self, run: CellRun, names: set[str]) -> _Target:
        cell = run.cell
        own = cell.inputs | cell.changes | cell.reads.assigned
        own |= {name for name, version in self._residents(names).items() if version.process in cell.processes}
        return _Target({key: ref.id for key, ref in run.tasks.refs.items()}, own, run)

    def _residents(self, names: set[str]) -> dict[str, Version]:
        """Those that live in a workspace or a kept worker."""
        values = {name: self._variables.namespace.get(name) for name in sorted(names)}
        return {name: version for name, version in versions_in(values) if version.process}

    def _holders(self, residents: dict[str, Version]) -> Mapping[Key, WorkspaceProcess]:
        for version in residents.values():
            for workspace in self._workspaces.by_name.values():
                if version.process in workspace.processes.values():
                    return workspace.processes
            assert version.process
            return {None: version.process}
        return {}

    def _ask(self, target: _Target, expression: str, names: set[str], line: StatusLine) -> Any:
        client, namespace, run = session.client(), self._variables.namespace, target.run
        if run and not target.workers:
            raise _NotNow(f"Waiting for {run.label} to start. {run.line.text}")
        others = (names - target.names) & namespace.keys()
        self._bring(others)
        own = {name: namespace[name] for name in others if name in namespace}
        extras = pickling.dumps(own, "A variable", "variables", lambda: CellPickler(namespace))
        stored = client.put(pickling.dumps(extras), "the variables of a peek")
        aliases = {name: version.name for name, version in self._residents(names & target.names).items()}
        if run:
            aliases = {name: theirs for name, theirs in aliases.items() if name not in run.cell.inputs}
        waits = {
            key: client.replies.ask_peer(to, steering.Peek(expression, to * bool(run), aliases, stored.id))
            for key, to in target.workers.items()
        }
        timer = threading.Timer(EXPLAIN_AFTER, line.say, [_BUSY])
        timer.start()
        try:
            values = {key: self._take(run, wait) for key, wait in waits.items()}
        finally:
            timer.cancel()
        return values[None] if None in values else Gathered(values)

    def _take(self, run: CellRun | None, wait: Callable[[None], str | None]) -> Any:
        client = session.client()
        try:
            found = wait(None)
        except LookupError as refusal:
            if str(refusal) != m.PEER_GONE:
                raise ClusterError(str(refusal)) from None
            found = None
        if found is None and run:
            raise _NotNow(f"Waiting for {run.label}. {run.line.text}")
        if found is None:
            raise ClusterError("The process that had these variables has ended.")
        ref = refs.restore(found, "a peek")
        with contextlib.suppress(LookupError, TimeoutError):  # It need not answer.
            client.replies.ask_peer(maker_of(found), steering.Peeked(found))(0)
        value, raised = ref.result()
        if raised is None:
            return value
        error = exceptions.unpack(raised)
        if run and isinstance(error, NameError):
            for name in run.cell.reads.assigned:
                if f"'{name}'" in str(error):
                    raise _NotNow(f"Waiting for {run.label} to assign `{name}`.")
        raise error
