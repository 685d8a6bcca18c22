"""The notebook's namespace with its `VariableTable`: the lock, the waiting and the I/O around the table."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from nbcluster.api import session
from nbcluster.cells.analysis.reads import Reads
from nbcluster.cells.faults import own_faults
from nbcluster.cells.pickler import Namespace
from nbcluster.cells.stand_ins import Gathered, entries_of
from nbcluster.client.refs import client_of
from nbcluster.errors import (
    ActorDiedError,
    ClusterError,
    ObjectLostError,
    SerializationError,
    UnschedulableError,
)
from nbcluster.jupyter import interrupts
from nbcluster.jupyter.frontend import NotebookFrontend
from nbcluster.jupyter.output.status_line import StatusLine
from nbcluster.jupyter.variables import events as e
from nbcluster.jupyter.variables import fetching, foresight
from nbcluster.jupyter.variables.locations import InWorkspace, Location, Stored, WorkspaceProcess
from nbcluster.jupyter.variables.table import VariableTable
from nbcluster.jupyter.variables.versions import (
    UNBOUND,
    Cell,
    State,
    Version,
    latest,
    version_of,
    versions_in,
)

_HISTORY_NAME = re.compile(r"_{1,3}|_\d+")
_on_behalf_of: ContextVar[Cell | None] = ContextVar("nbcluster_on_behalf_of", default=None)


class NotReady(BaseException):
    """Another cell must end first. It is no `Exception`, so that no pickling code catches it."""

    def __init__(self, cell: Cell | None, name: str = "") -> None:
        """With no name it is the cell's workspace that is needed, and with no cell a fetch is using that."""
        self.cell, self.name = cell, name

    def __str__(self) -> str:
        if self.cell is None:
            return "Waiting for a fetch from this workspace."
        what = f"computing `{self.name}`" if self.name else "using this workspace"
        return f"Waiting for {self.cell.label}, which is {what} in the background."


def not_assigned(name: str, label: str) -> ClusterError:
    return ClusterError(f"This cell was not run: it reads `{name}`, and {label} failed before assigning it.")


class Variables:
    def __init__(self, frontend: NotebookFrontend) -> None:
        self.frontend = frontend
        self.table = VariableTable(self.fetch)
        self.lock = threading.Condition()
        """Held for every use of the table, and while variables are pickled or written into."""
        self.fetching: set[WorkspaceProcess] = set()
        self.told_withheld: set[str] = set()
        """The large variables of which the user knows that a cell which computes names does not get them."""

    @property
    def namespace(self) -> Namespace:
        namespace: Namespace = self.frontend.shell.user_ns
        return namespace

    @contextlib.contextmanager
    def atomically(self) -> Iterator[None]:
        with self.lock, interrupts.deferred():
            yield

    @contextlib.contextmanager
    def previewing(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Bind these names for the length of a block, for code that runs before a cell's results are in."""
        namespace = self.namespace
        with self.lock:
            old = {name: namespace.get(name, UNBOUND) for name in values}
            try:
                namespace.update(values)
                yield
            finally:
                with interrupts.deferred():
                    for name, value in values.items():
                        self._carry_out(e.Bind(name, old[name], expected=value))

    def handle(self, event: e.Event) -> None:
        with self.atomically():
            for instruction in self.table.handle(event, self.namespace):
                self._carry_out(instruction)
            self.lock.notify_all()

    def _carry_out(self, instruction: e.Instruction) -> None:
        namespace = self.namespace
        match instruction:
            case e.Bind(name, value, expected) if namespace.get(name, UNBOUND) is expected:
                if value is UNBOUND:
                    del namespace[name]
                else:
                    namespace[name] = value
            case e.Replace(versions) if versions:
                self._replace_stand_ins()
            case e.Foresee(cell):
                self.foresee(cell)
            case e.Release(process, retained, collect):
                if process.actor and not client_of(process.actor).lost:
                    process.call("retain", "freeing variables", retained, collect)

    def _replace_stand_ins(self) -> None:
        """IPython stops setting `_` once that differs from its own records, so those are changed too."""
        shell, history = self.frontend.shell, self.namespace.get("_oh", {})
        values = [*self.namespace.copy().values(), *history.values()]
        values += (binding.value for cell in self.table.cells for binding in cell.view.values())
        gathered = [entries_of(value) for value in values if type(value) is Gathered]
        for holder in (history, shell.user_ns_hidden, vars(shell.displayhook), *gathered):
            for key, value in list(holder.items()):
                if version_of(value) and latest(value) is not UNBOUND:
                    holder[key] = latest(value)

    def view(self, cell: Cell) -> dict[str, Any]:
        return self.table.view(cell, self.namespace.copy())

    def foresee(self, cell: Cell) -> None:
        self.handle(foresight.foresee(cell, self.view(cell), self.namespace))

    def warn_of_overtaking(self, found: Reads) -> None:
        with self.lock:
            for text in foresight.overtaking(found, self.table.cells, self.namespace):
                self.frontend.notice(text)

    def tidy(self) -> None:
        if self.table.is_empty:
            return
        with self.lock:
            copies = self.table.stored_copies
            if gone := [each for each in copies if each.payload and client_of(each.payload).ended]:
                self.handle(e.CopiesOutdated(gone))
            self.handle(e.KernelIdle(self.fetching))

    def is_lost(self, location: Location) -> bool:
        """Asks the cluster."""
        lost = location.is_lost()
        if lost:
            self.handle(e.Lost(location))
        return lost

    @contextlib.contextmanager
    def without_waiting(self, cell: Cell) -> Iterator[None]:
        """A fetch inside the block raises `NotReady` where it would wait, as the caller may be in its way."""
        token = _on_behalf_of.set(cell)
        try:
            yield
        finally:
            _on_behalf_of.reset(token)

    def _wait(self, need: NotReady, line: StatusLine) -> None:
        cell = need.cell
        if reader := _on_behalf_of.get():
            if cell and need.name and cell.time >= reader.time:
                raise ClusterError(f"It holds `{need.name}`, which {cell.label} has yet to compute.")
            raise need
        while True:
            with self.lock:
                if self.lock.wait_for(lambda: cell.has_ended if cell else not self.fetching, 0.5):
                    break
            line.say(str(need))
            if session.active:
                session.active.client.prompts.answer()  # Other cells' results arrive while the user types.
        if cell and need.name in cell.failed_to_assign:
            raise not_assigned(need.name, cell.label)

    def wait_for(self, name: str) -> None:
        """Until no background cell is to produce this name."""
        with StatusLine(self.frontend.here) as line:
            while cell := self._awaited(name):
                self._wait(NotReady(cell, name), line)

    def _awaited(self, name: str) -> Cell | None:
        with self.lock:
            return self.table.awaited(name, self.namespace.get(name, UNBOUND))

    def fetch(self, version: Version, limited: bool = True) -> Any:
        """Every stand-in for it, and for the values that it shares objects with, is replaced."""
        with StatusLine(self.frontend.here) as line:
            while version.state is not State.LOCAL:
                if problem := version.problem():
                    raise problem
                try:
                    version = self._fetch_step(version, line, limited)
                except NotReady as need:
                    self._wait(need, line)
        if version.successor is UNBOUND:
            raise NameError(f"name {version.name!r} is not defined: its background cell did not assign it")
        return version.successor

    def _fetch_step(self, version: Version, line: StatusLine, limited: bool) -> Version:
        """Returns the version to go on with."""
        location, producer = version.location, version.producer
        if producer:
            raise NotReady(producer, version.name)
        if location and not self.is_lost(location):
            try:
                with self._turn_at(location), own_faults(f"fetching `{version.name}`"):
                    if version.location is location:
                        self.handle(self._download(location, version.name, line, limited))
            except (ActorDiedError, ObjectLostError, UnschedulableError):
                if not self.is_lost(location):
                    raise
        return version_of(version.successor) or version

    @contextlib.contextmanager
    def _turn_at(self, location: Location) -> Iterator[None]:
        """A workspace's replicas change with each cell and each fetch, so it serves one at a time."""
        process = location.process
        with contextlib.ExitStack() as stack:
            with self.atomically():
                running = [cell for cell in self.table.cells if cell.is_planned and process in cell.processes]
                if running or process in self.fetching:
                    raise NotReady(running[-1] if running else None)
                if process:
                    self.fetching.add(process)
                    stack.callback(self._end_turn, process)
            yield

    def _end_turn(self, process: WorkspaceProcess) -> None:
        with self.atomically():
            self.fetching.discard(process)
            self.lock.notify_all()

    def _download(self, location: Location, name: str, line: StatusLine, limited: bool) -> e.Fetched:
        with self.lock:
            names = list(
                dict.fromkeys([name, *sorted(each.name for each in self.table.versions_at(location))])
            )
            copies = self.table.copies_in(location.process)
        if isinstance(location, InWorkspace):
            return fetching.from_workspace(location, names, copies, self.namespace, line, limited)
        assert isinstance(location, Stored)
        return fetching.from_store(location, names, self.namespace, line, limited)

    def fetch_names(self, names: Iterable[str]) -> None:
        """Whatever their size."""
        for name in names:
            self.wait_for(name)
            self.fetch_bound(name)

    def fetch_bound(self, name: str) -> None:
        for _, version in versions_in({name: self.namespace.get(name)}):
            self.fetch(version, limited=False)

    def named(self) -> dict[str, Any]:
        """The namespace without the output history."""
        pairs = self.namespace.copy().items()
        return {key: each for key, each in pairs if not _HISTORY_NAME.fullmatch(str(key))}

    def rescue(self, doomed: Callable[[Location], bool]) -> None:
        """Fetch every value whose location is about to end. Raises if one exists but cannot be fetched."""
        for _, version in versions_in(self.named()):
            self._rescue(version, doomed)
        for number, version in versions_in(self.namespace.get("_oh", {})):
            try:
                self._rescue(version, doomed)
            except SerializationError as error:  # The user may not even know that `Out` holds it.
                self.frontend.notice(f"Out[{number}] is given up. {error}")

    def _rescue(self, version: Version, doomed: Callable[[Location], bool]) -> None:
        location = version.location
        if location and doomed(location) and not location.spent:
            try:
                self.fetch(version)
            except ClusterError:
                if not self.is_lost(version.location or location):
                    raise
