"""Cells that run while the notebook goes on, and the waiting of cells that read their results."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from nbcluster.cells import reach, tracking
from nbcluster.cells.reads import Reads
from nbcluster.cells.stand_ins import Home, RemoteVariable
from nbcluster.cells.tracking import Kind
from nbcluster.cells.visit import CODE
from nbcluster.errors import ClusterError, ClusterLostError
from nbcluster.jupyter import tracebacks
from nbcluster.jupyter.destination import StatusLine
from nbcluster.jupyter.homes import Away, Kept, WorkspaceProcess
from nbcluster.jupyter.ledger import Ledger, stand_ins
from nbcluster.jupyter.unpacking import DELETED

if TYPE_CHECKING:
    from nbcluster.jupyter.job import Job, Result
    from nbcluster.jupyter.workspaces import Workspace

_CHANGEABLE = (Kind.ARRAY, Kind.TENSOR, Kind.TABLE, Kind.OPAQUE)


class NotReady(Exception):
    """A cell reads something that a background cell has yet to produce."""

    def __init__(self, earlier: Background, name: str) -> None:
        self.earlier, self.name = earlier, name


def commit(
    updates: dict[str, Any], namespace: dict[str, Any], expected: dict[str, Any] | None = None
) -> None:
    """With `expected`, a name that has been rebound since keeps its value."""
    for name, value in updates.items():
        if expected is None or namespace.get(name, DELETED) is expected.get(name, DELETED):
            namespace.pop(name, None) if value is DELETED else namespace.__setitem__(name, value)


class Background(Home):
    """A background cell. It is also the home of the names that it will assign."""

    def __init__(self, ledger: Ledger, job: Job) -> None:
        super().__init__()
        self.job, self._ledger = job, ledger
        self.where = f"being computed by {job.label} in the background"
        self.done = threading.Event()
        self.failed = self.cancelled = False
        self.assigned: set[str] = set()
        self.expected: dict[str, Any] = {}
        """The bindings that its results may replace."""
        self._earlier: list[Background] = []
        self._view: dict[str, Any] = {}
        self._previous: dict[str, Any] = {}
        self._updates: dict[str, Any] = {}
        self._changes: dict[str, Any] = {}
        """The variables that it seems to change, other than by assigning them."""
        self._sources: set[WorkspaceProcess] = set()
        """The workspaces that hold its inputs."""
        self._packed = self._submitted = False

    def start(self, submitted: bool = False) -> None:
        """Inputs that are ready are read at once. Otherwise it is queued, with the bindings as they are."""
        found, ledger, namespace = self.job.source.reads, self._ledger, self._ledger.namespace
        with ledger.lock:
            self._earlier, self._view = list(ledger.background), namespace.copy()
            self._packed = self._submitted = submitted
            if not submitted:
                with contextlib.suppress(NotReady):
                    self._pack()
            self._foresee(namespace)
            if not self.job.options.no_out:
                again = {name for name in found.imported if isinstance(namespace.get(name), CODE)}
                for name in found.assigned - again:
                    self._previous[name] = namespace.get(name, DELETED)
                    namespace[name] = RemoteVariable(name, self, "a result")
            self.expected = namespace.copy()
            ledger.background.append(self)
        threading.Thread(target=self._run, name="nbcluster-background", daemon=True).start()

    def _foresee(self, view: dict[str, Any]) -> None:
        found = self.job.source.reads
        reads, rebinds = reach.names(found.names, view, self._ledger.namespace)
        homes = (each._home for name, each in stand_ins(view) if name in reads)
        self._sources = {home.process for home in homes if isinstance(home, Kept)}
        if not self.job.options.no_out:
            self._changes = {name: view.get(name) for name in rebinds | _changed(found, view)}

    def may_produce(self, name: str, value: Any) -> bool:
        """Whether a reader of this name, which is bound to this value, should wait."""
        if type(value) is RemoteVariable and value._home is self:
            return True
        return name in self._changes and self._changes[name] is value

    def needs(self, workspace: Workspace | None) -> bool:
        """Whether it runs there, or has yet to take an input from there."""
        if workspace is None:
            return False
        takes = not self._packed and not self._sources.isdisjoint(workspace.processes.values())
        return takes or workspace is self.job.workspace

    def fallback(self, stand_in: RemoteVariable) -> Any:
        value = self._previous.get(stand_in._name, DELETED)
        return value._home.fallback(value) if type(value) is RemoteVariable else value

    def _pack(self) -> None:
        for earlier in self._earlier:
            if earlier.needs(self.job.workspace):
                raise NotReady(earlier, "")
        self.job.pack(self._view, lambda name: check(self._earlier, self._view, name))
        self._packed = True

    def _queue(self) -> None:
        while not self._packed:
            self._earlier = [each for each in self._earlier if not each.done.is_set()]
            try:
                self._pack()
            except NotReady as need:
                need.earlier.wait(need.name, self.job.line, lambda: self.cancelled)

    def _hand_over(self) -> None:
        """To the notebook, and to the cells that are queued behind this one."""
        commit(self._updates, self._ledger.namespace, self.expected)
        for later in self._ledger.background:
            if self in later._earlier and not later._packed:
                for names in (later._view, later.expected):
                    commit(self._updates, names, self.expected)
                later._foresee(later._view)

    def _run(self) -> None:
        job, result, error = self.job, None, None
        try:
            self._queue()
            if not self._submitted:
                job.submit()
            self._wait_through_outages()
            if job.lost_an_input():
                job.forget_inputs()
                self._pack()
                job.submit()
                self._wait_through_outages()
            result = job.unpack()
        except BaseException as caught:
            error = caught
        error = error or (result.error if result else None)
        if self.cancelled and isinstance(error, KeyboardInterrupt):
            error = CancelledError(str(error) or f"Cell {job.name} was cancelled.")
        self._finish(result, error)

    def _wait_through_outages(self) -> None:
        while True:
            try:
                return self.job.wait()
            except ClusterLostError as error:
                self.job.line.say(str(error))
                time.sleep(1)

    def _finish(self, result: Result | None, error: BaseException | None) -> None:
        job, ledger = self.job, self._ledger
        try:
            with ledger.lock:
                updates = result.updates if result else {}
                self.failed, self.assigned = error is not None, set(updates)
                self._updates = {name: _settled(value) for name, value in self._previous.items()} | updates
                self._hand_over()
            if result:
                job.fetch_wanted(result)
        except Exception as caught:
            error = error or caught
        finally:
            self._show(result, error)
            job.close(
                "Finished"
                if error is None
                else "Cancelled"
                if isinstance(error, CancelledError)
                else "Failed"
            )
            with ledger.lock:
                ledger.background.remove(self)
            # Its stand-ins are among these, and a cycle would keep its results in the cluster.
            self._view, self._earlier, self._previous, self._changes, self.expected = {}, [], {}, {}, {}
            self.done.set()

    def _show(self, result: Result | None, error: BaseException | None) -> None:
        job, shell = self.job, self._ledger.front.shell
        if error:
            lines = tracebacks.render(shell, error)
            job.destination.show(
                "error", {"ename": type(error).__name__, "evalue": str(error), "traceback": lines}
            )
        elif result and result.shown:
            if result.value is not None:
                shell.user_ns["_oh"][job.count] = shell.user_ns[f"_{job.count}"] = result.value
            job.show_value(*result.shown)
        for show in result.afterwards if result else ():
            show()

    def cancel(self) -> None:
        self.cancelled = True
        self.job.interrupt()

    def wait(self, name: str, line: StatusLine, given_up: Any = lambda: False) -> None:
        """Raises if the cell fails without producing the name. An empty name waits for its workspace."""
        what = f"computing `{name}`" if name else "using this workspace"
        while not self.done.wait(0.5):
            if given_up():
                raise CancelledError("The cell was cancelled before it started.")
            line.say(f"Waiting for {self.job.label}, which is {what} in the background.")
        if self.failed and name in self.job.source.reads.assigned - self.assigned:
            raise ClusterError(
                f"This cell was not run: it reads `{name}`, and {self.job.label} failed before assigning it."
            )

    def fetch(self, name: str, limited: bool = True) -> Any:
        with StatusLine(self._ledger.front.here) as line:
            self.wait(name, line)
        value = self._updates[name]
        if value is DELETED:
            raise NameError(f"name {name!r} is not defined: {self.job.label} did not assign it")
        return value._home.fetch(value._name, limited) if type(value) is RemoteVariable else value


def _changed(found: Reads, namespace: dict[str, Any]) -> set[str]:
    """The variables that a cell seems to change in place. Data that is only handed over is not among them."""
    names, homes = set(), set()
    for name in (found.changed | found.handed_over) & found.names & namespace.keys():
        value = namespace[name]
        if type(value) is not RemoteVariable:
            if tracking.is_holder(value) or (
                name in found.changed and tracking.kind_of(value) in _CHANGEABLE
            ):
                names.add(name)
        elif isinstance(value._home, Away) and (name in found.changed or value._name in value._home.holders):
            homes.add(value._home)
    return names | {name for name, each in stand_ins(namespace) if each._home in homes}


def _settled(value: Any) -> Any:
    """What became of a name that was waiting for an earlier background cell."""
    while (
        type(value) is RemoteVariable
        and isinstance(value._home, Background)
        and value._name in value._home._updates
    ):
        value = value._home._updates[value._name]
    return value


def check(cells: list[Background], namespace: dict[str, Any], name: str) -> None:
    value = namespace.get(name)
    for each in reversed(cells):
        if each.may_produce(name, value):
            raise NotReady(each, name)


def wait_for(ledger: Ledger, name: str) -> None:
    """Until no background cell is to produce this name."""
    with StatusLine(ledger.front.here) as line:
        while True:
            try:
                return check(list(ledger.background), ledger.namespace, name)
            except NotReady as need:
                need.earlier.wait(name, line)
