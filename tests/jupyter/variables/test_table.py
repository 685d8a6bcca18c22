"""The real `VariableTable` against a plain dict, in which every cell runs at once and in order.

The machine plays the notebook and the cluster. Remote cells end in any order, fail, are interrupted at every
step and lose their workers, while local cells rebind, delete and fetch. Every value is unique, so a value
from the wrong cell cannot pass for the right one.
"""

from dataclasses import dataclass, field
from itertools import count

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nbcluster.cells.messages import Result
from nbcluster.errors import ObjectLostError
from nbcluster.jupyter.variables import events as e
from nbcluster.jupyter.variables.locations import InWorkspace, Location, WorkspaceProcess
from nbcluster.jupyter.variables.table import VariableTable
from nbcluster.jupyter.variables.versions import UNBOUND, Cell, State, Version, latest, version_of
from tests.support.fuzzing import seeded

NAMES = "xy"
names = st.sampled_from(NAMES)
name_sets = st.sampled_from(["x", "", "y", "xy"]).map(set)
few_names = st.sampled_from(["", "", "", "x", "y"]).map(set)
places = st.sampled_from(["", "w"])
picks = st.integers(0, 5)


class Store(Location):
    where, subject = "in a store", None

    def __init__(self, values):
        super().__init__(Result({}))
        self.values, self.is_gone = values, False

    def loss(self, name):
        return ObjectLostError(f"`{name}` is lost.") if self.is_gone else None


@dataclass(eq=False)
class Entry:
    """A local or remote cell, in the order in which the user ran them."""

    writes: dict = field(default_factory=dict)
    """Filled in when it ends."""
    cell: Cell | None = None
    reads: set = field(default_factory=set)
    assigns: set = field(default_factory=set)
    changes: set = field(default_factory=set)
    process: WorkspaceProcess | None = None
    versions: dict = field(default_factory=dict)
    """Those that it read."""
    retained: set = field(default_factory=set)


class Notebook(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.table, self.namespace = VariableTable(fetch=None), {}
        self.log, self.running = [], []
        self.process = WorkspaceProcess("w")
        self.in_workspace = {self.process: {}}
        self.lost = set()
        """The values that a fault has destroyed."""
        self.numbers = count()

    # The plain dict.

    def expected(self, before=None):
        plain = {}
        for entry in self.log[: self.log.index(before) if before else None]:
            plain |= entry.writes
        return plain

    def new_value(self):
        return f"value {next(self.numbers)}"

    def check(self, binding, expected):
        """A name gives the plain dict's value, or says that it is lost if a fault has destroyed that."""
        binding = latest(binding)
        version = version_of(binding)
        if not version:
            assert binding == expected
        elif version.problem():
            assert expected in self.lost, version.problem()
        else:
            assert self.values_at(version.location)[version.name] == expected

    def values_at(self, location):
        return self.in_workspace[location.process] if location.process else location.values

    # The notebook.

    def handle(self, event):
        for instruction in self.table.handle(event, self.namespace):
            match instruction:
                case e.Bind(name, value, expected):
                    assert self.namespace.pop(name, UNBOUND) is expected
                    self.namespace |= {} if value is UNBOUND else {name: value}
                case e.Release(process, retained):
                    self.retain(process, retained.names)

    def retain(self, process, kept):
        values = self.in_workspace[process]
        self.in_workspace[process] = {name: values[name] for name in kept if name in values}

    def foreground(self):
        return next((each for each in self.running if not each.cell.in_background), None)

    def is_idle(self):
        return not self.foreground()

    def those(self, planned):
        return [each for each in self.running if each.cell.is_planned == planned]

    @initialize(wheres=st.lists(places, min_size=2, max_size=2))
    def begin_with_values_in_the_cluster(self, wheres):
        for name, where in zip(NAMES, wheres, strict=True):
            self.start(set(), {name}, set(), where, waits=True)
            self.finish(0, set(), set(), {name}, failed=False)

    @precondition(is_idle)
    @rule(name=names, deletes=st.booleans())
    def local_cell(self, name, deletes):
        if deletes and name in self.namespace:
            del self.namespace[name]
        else:
            self.namespace[name] = self.new_value()
        self.log.append(Entry({name: self.namespace.get(name, UNBOUND)}))
        self.handle(e.KernelIdle())

    @precondition(is_idle)
    @rule(name=names)
    def local_cell_fetches(self, name):
        value = self.namespace.get(name)
        version = version_of(value)
        if not version or self.table.awaited(name, value) or version.problem():
            return
        location = version.location
        if not any(location.process in each.cell.processes for each in self.those(planned=True)):
            values = self.values_at(location)
            self.handle(
                e.Fetched(location, {v.name: values[v.name] for v in self.table.versions_at(location)})
            )
            assert self.namespace[name] == self.expected()[name]
            self.handle(e.KernelIdle())

    @precondition(is_idle)
    @rule(
        reads=name_sets,
        assigns=name_sets,
        changes=name_sets,
        where=places,
        waits=st.booleans(),
    )
    def start(self, reads, assigns, changes, where, waits):
        process = self.process if where else None
        cell = Cell(f"In[{len(self.log)}]", processes=frozenset([process] if process else []))
        entry = Entry({}, cell, reads, assigns, changes & reads - assigns, process)
        self.log.append(entry)
        self.running.append(entry)
        self.handle(e.CellStarted(cell))
        if not waits or len(self.running) > 1:
            self.handle(e.CellForeseen(cell, reads, entry.changes))
        if not waits:
            self.handle(e.CellDetached(cell, assigns))
            self.handle(e.KernelIdle())
        self.plan(entry)

    @precondition(is_idle)
    @rule(awaited=names, written=names, in_place=st.booleans(), where=places)
    def let_a_writer_overtake_a_queued_reader(self, awaited, written, in_place, where):
        self.start(set(), {awaited}, set(), "", waits=False)
        self.start(set(NAMES), set(), set(), "", waits=False)
        reads, assigns = ({written}, set()) if in_place else (set(), {written})
        self.start(reads, assigns, reads, where, waits=False)

    @precondition(lambda self: self.running)
    @rule(stay=name_sets, data=st.data())
    def finish_all_newest_first(self, stay, data):
        while self.running:
            for entry in self.those(planned=False):
                self.plan(entry)
            if self.running:
                self.finish(-1, data.draw(few_names), set(), stay, failed=False)

    @precondition(lambda self: self.those(planned=False))
    @rule(pick=picks)
    def plan_a_queued_cell(self, pick):
        self.plan(_pick(self.those(planned=False), pick))

    def plan(self, entry):
        cell, view = entry.cell, self.table.view(entry.cell, self.namespace)
        if any(self.table.awaited(name, view.get(name, UNBOUND), cell) for name in entry.reads):
            return
        if any(each.time < cell.time for each in self.table.users_of(cell.processes)):
            return
        if entry.reads & cell.missing.keys():
            return self.end(entry, failed=True)
        expected = self.expected(before=entry)
        for name in entry.reads:
            self.check(view.get(name, UNBOUND), expected.get(name, UNBOUND))
        entry.versions = {name: each for name in entry.reads if (each := version_of(latest(view.get(name))))}
        if any(version.problem() for version in entry.versions.values()):
            return self.end(entry, failed=True)
        if entry.process:
            entry.retained = set(self.table.retained(entry.process, view, self.namespace).names)
            self.retain(entry.process, entry.retained)
        self.handle(e.CellPlanned(cell))

    @precondition(lambda self: self.those(planned=True))
    @rule(pick=picks, skipped=few_names, unseen=few_names, stay=name_sets, failed=st.booleans())
    def finish(self, pick, skipped, unseen, stay, failed):
        """An error, an interrupt or an `if` skips assignments. `exec` makes some that were not foreseen."""
        entry = _pick(self.those(planned=True), pick)
        if entry.process and entry.process.ending:
            return self.end(entry, failed=True)
        stored = {name for name, version in entry.versions.items() if version.state is State.STORED}
        changed = entry.changes & stored
        assigned = entry.assigns - skipped | (unseen - entry.changes)
        entry.writes = {name: self.new_value() for name in sorted(assigned | changed)}
        staying = {name: value for name, value in entry.writes.items() if name in stay or name in changed}
        location = InWorkspace(Result({}), entry.process) if entry.process else Store(staying)
        updates = entry.writes | {
            name: self.table.stand_in(Version.at(location, name, "")) for name in staying
        }
        if entry.process:
            self.in_workspace[entry.process] |= entry.writes
            returned = {name: value for name, value in entry.writes.items() if name not in staying}
            self.handle(e.WorkspaceRan(entry.process, entry.retained - entry.writes.keys(), returned))
        self.end(entry, failed, updates, {entry.versions[name]: updates[name] for name in changed})

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def end_without_results(self, pick):
        """It is interrupted while it is queued, or its worker is killed or lost."""
        self.end(_pick(self.running, pick), failed=True)

    @precondition(lambda self: self.foreground() and self.foreground().cell.is_planned)
    @rule()
    def interrupt_while_results_arrive(self):
        entry = self.foreground()
        self.handle(e.CellForeseen(entry.cell, entry.reads, entry.reads))
        self.handle(e.CellDetached(entry.cell, entry.assigns))
        self.handle(e.KernelIdle())

    def end(self, entry, failed, updates=None, successors=None):
        self.running.remove(entry)
        self.handle(e.CellEnded(entry.cell, updates or {}, successors or {}, failed))
        if self.is_idle():
            self.handle(e.KernelIdle())

    @rule(name=names)
    def lose_the_node_or_workspace_of(self, name):
        version = version_of(self.namespace.get(name))
        if location := version and version.location:
            self.lost.update(self.values_at(location).values())
            if location.process:
                location.process.ending = "It was killed."
                self.process = WorkspaceProcess("w")
                self.in_workspace[self.process] = {}
            else:
                location.is_gone = True
            self.handle(e.Lost(location))

    @invariant()
    def a_name_is_awaited_or_has_the_plain_dicts_value(self):
        expected = self.expected()
        for name in NAMES:
            value = self.namespace.get(name, UNBOUND)
            if cell := self.table.awaited(name, value):
                assert cell in [each.cell for each in self.running if name in each.assigns | each.reads]
            else:
                self.check(value, expected.get(name, UNBOUND))

    @invariant()
    def a_result_is_awaited_until_a_later_cell_replaces_it(self):
        for entry in (each for each in self.running if each.cell.in_background):
            later = self.log[self.log.index(entry) + 1 :]
            for name in entry.assigns.difference(*(each.writes for each in later)):
                assert self.table.awaited(name, self.namespace.get(name, UNBOUND))

    @invariant()
    def a_change_in_place_is_awaited_until_a_later_cell_replaces_the_value(self):
        for entry in (each for each in self.those(planned=True) if each.cell.in_background):
            for name, version in entry.versions.items():
                if name in entry.changes and version_of(self.namespace.get(name)) is version:
                    assert self.table.awaited(name, self.namespace[name])

    @invariant()
    def an_idle_workspace_keeps_only_values_that_have_a_name(self):
        if not self.running:
            assert set(self.in_workspace[self.process].values()) <= set(self.expected().values())


def _pick(entries, number):
    return entries[number % len(entries)]


TestNotebook = Notebook.TestCase
TestNotebook.settings = settings(seeded(200), stateful_step_count=40, phases=[Phase.generate])
