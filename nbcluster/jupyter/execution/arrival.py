"""One copy's results in the notebook: first loaded, which changes nothing, and then put in place."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

from nbcluster.cells import pickled_variables
from nbcluster.cells.analysis.mentions import Mentions
from nbcluster.cells.inputs import quoted
from nbcluster.cells.messages import Changes, NewReplica, Outcome, Result, changes_name, is_variable
from nbcluster.cells.objects import patches
from nbcluster.cells.pickled_variables import LoadedVariables
from nbcluster.client.client import Client
from nbcluster.client.refs import Ref
from nbcluster.errors import ClusterLostError, ObjectLostError, SerializationError
from nbcluster.jupyter.execution.planning import MOVE_AGAIN, Plan
from nbcluster.jupyter.output.status_line import StatusLine
from nbcluster.jupyter.variables import fetching
from nbcluster.jupyter.variables.copies import Copy
from nbcluster.jupyter.variables.events import WorkspaceRan
from nbcluster.jupyter.variables.locations import InWorkspace, Location, Stored
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import UNBOUND, State, Version, version_of
from nbcluster.protocol import messages as m
from nbcluster.values import pickling


@dataclass
class _Returned:
    result: Result
    loaded: LoadedVariables


class Arrival:
    def __init__(self, variables: Variables, client: Client, plan: Plan, outcome: Outcome) -> None:
        self._variables, self._client, self.outcome = variables, client, outcome
        self.plan = plan.without(outcome.not_loaded)
        self.assigned: dict[str, Any] = dict.fromkeys(outcome.deleted, UNBOUND)
        """For each name its new value, its stand-in, or `UNBOUND`."""
        self.changes: dict[str, Changes] = {}
        """By the key of the input."""
        self.warnings = list(outcome.warnings)
        self.loss: ObjectLostError | None = None
        """It fails the cell, or later cells would go on with the values from before it."""
        self._returned: list[_Returned] = []
        self._is_complete = True
        self._written: set[int] = set()
        self._lent: list[Any] = []

    def load(self, line: StatusLine) -> None:
        if any(result.borrowed for result in self.outcome.results) or self.outcome.replicas:
            self._lent = list(chain.from_iterable(each.bundle.objects for each in self.plan.inputs.values()))
        for result in self.outcome.results:
            if result.stays or not self._load(result, line):
                self._leave(result)

    def _load(self, result: Result, line: StatusLine) -> bool:
        names = list(filter(is_variable, result.about))
        keys = [key for key in self.outcome.changed if changes_name(key) in result.about]
        try:
            pickled = result.payload
            if isinstance(pickled, Ref):
                pickled = fetching.download(pickled, names, line)
            with self._with_earlier_results(result):
                loaded = pickled_variables.load(pickled, self._variables.namespace, self._lent)
        except Exception as error:  # Such as a module that only the node has. Remote cells can still use it.
            if isinstance(error, ClusterLostError) and not self._client.ended:
                raise
            self._is_complete = False
            self._do_without_changes(keys, error)
            return False
        self._returned.append(_Returned(result, loaded))
        self.assigned |= {name: loaded.values[name] for name in names}
        self.changes |= {key: loaded.values[changes_name(key)] for key in keys}
        return True

    def _with_earlier_results(self, result: Result) -> AbstractContextManager[None]:
        """The notebook's code may run as a result loads, and must see the globals that the cell has left."""
        if not (result.classes or result.mentions.files):
            return nullcontext()
        values = {name: value for name, value in self.assigned.items() if value is not UNBOUND}
        return self._variables.previewing(values)

    def _do_without_changes(self, keys: list[str], error: Exception) -> None:
        is_lost = isinstance(error, ObjectLostError | ClusterLostError)
        verb = "were lost" if is_lost else "cannot be loaded in the notebook"
        for key in keys:
            names = quoted(self.plan.inputs[key].bundle.values)
            text = (
                f"The changes to {names} {verb}, so it keeps what it had ({type(error).__name__}: {error})."
            )
            if is_lost and not (self.loss or self.outcome.error):
                self.loss = ObjectLostError(text)
            else:
                self.warnings.append(text)

    def _leave(self, result: Result) -> None:
        """The values stay where they are, and their names get stand-ins."""
        location = self._location_of(result)
        for name in filter(is_variable, result.about):
            if location:
                version = Version.at(location, name, result.about[name])
            else:
                version = Version(name, result.about[name], State.LOST, error=_never_left(name, result))
            self.assigned[name] = self._variables.table.stand_in(version)

    def _location_of(self, result: Result) -> Location | None:
        stored = self._stored(result) if result.payload is not None else None
        if self.plan.process and result.is_resident:
            return InWorkspace(result, self.plan.process, stored)
        return stored

    def _stored(self, result: Result) -> Stored | None:
        if self.plan.process and not self.plan.process.is_kept:
            return None
        ref = result.payload
        if not isinstance(ref, Ref):
            ref = self._client.put(pickling.dumps(ref), "a cell's result")
        elif limit := self._client.backup_limit:
            self._client.send(m.BackUp(ref.id, limit, quoted(list(filter(is_variable, result.about)))))
        return Stored(
            result, ref, {number: self._lent[number] for number in result.borrowed}, self.outcome.node
        )

    def successors(self) -> dict[Version, Any]:
        """What became of the values in the cluster that the cell read and may have changed."""
        in_place = [name for result in self.outcome.results for name in result.in_place]
        versions = {name: self.plan.versions[name] for name in in_place if name in self.plan.versions}
        found = {version: self.assigned[name] for name, version in versions.items()}
        found |= {version: self.assigned[name] for name, version in versions.items() if version.name == name}
        self.assigned |= {name: found[version] for name, version in versions.items()}  # Aliases stay aliases.
        self.warnings += (
            f"This cell changed a copy of `{each.name}`. The values that hold it in {each.process.title} "
            f"keep the old one. To avoid that, change it in {each.process.its_cells}."
            for each in self.plan.held_elsewhere
            if each in found and each.process
        )
        self.warnings += self._changes_to_stored(versions)
        return found

    def _changes_to_stored(self, versions: dict[str, Version]) -> Iterator[str]:
        """Each cell stores a whole new value, so it can neither be joined nor keep a GPU that it lacked."""
        if overtaken := [name for name, each in versions.items() if each.state is State.SUPERSEDED]:
            yield (
                f"Another cell changed {quoted(overtaken)} while this one ran, and only one cell's changes "
                "are kept. Run such cells one after the other, or in one --workspace."
            )
        moved = sorted(name for name, each in versions.items() if each.location and each.location.gpu)
        if moved and not self.outcome.has_gpu:
            yield (
                f"This cell has no GPU and changed {quoted(moved)}, so later cells get the CPU copy. "
                f"{MOVE_AGAIN}"
            )

    def write_back(self, key: str) -> dict[str, Any]:
        """Put one input's changes into the notebook's objects. Returns the names to rebind instead."""
        sent, changes = self.plan.inputs[key], self.changes[key]
        names = quoted(sent.bundle.values)
        if sent.base:
            sent.base.prepare(changes.patches)
        for patch in changes.patches:
            if id(patch.target) in self._written:
                continue
            self._written.add(id(patch.target))
            try:
                if not sent.base:
                    patches.apply(patch)
                elif sent.base.apply(patch):
                    self.warnings.append(
                        f"Another cell changed the same part of {names} while this one ran. That change is "
                        "lost, and this cell's is kept. Give each cell its own variable or key."
                    )
            except Exception as error:
                self.warnings.append(
                    f"A change to {names} could not be written back: {type(error).__name__}: {error}"
                )
        return {name: value for name, value in changes.values.items() if is_variable(name)}

    def edited_meanwhile(self) -> set[str]:
        """The keys of the replaced copies that other code has changed. To be asked before any write-back."""
        replaced = {key for replica in self.outcome.replicas for key in replica.replaces}
        sent = ((key, self.plan.inputs[key]) for key in replaced)
        if self.plan.is_first:  # There is no copy to tell by.
            return {key for key, each in sent if each.base}
        return {key for key, each in sent if each.base and each.copy and not each.copy.is_current()}

    def workspace_event(self, drifted: set[str], rebound: dict[str, Any]) -> WorkspaceRan:
        """After the write-back. `drifted` has the inputs whose objects differ between the two sides."""
        sent = {
            name: value for each in self.plan.inputs.values() for name, value in each.bundle.values.items()
        }
        values = sent | rebound | self.assigned
        event = workspace_event_without_results(self.plan)
        in_place = {name for result in self.outcome.results for name in result.in_place}
        overwritten = self.assigned.keys() - (in_place & self.plan.request.residents.keys())
        copies = [each.copy for each in self.plan.inputs.values() if each.copy and not each.bundle.same_as]
        copies = [each for each in copies if not each.payload]
        replaced = {key for given in self.plan.request.inputs for key in given.updates}
        for replica in self.outcome.replicas if self._is_complete else ():
            replaced.update(replica.replaces)
            if replica.names:
                copies.append(self._copy_of(replica, values, drifted))
        return WorkspaceRan(
            event.process,
            set(event.untouched) - overwritten,
            {
                name: value
                for name, value in values.items()
                if is_variable(name) and value is not UNBOUND and not version_of(value)
            },
            copies,
            replaced,
            drifted=self.outcome.changed,
            stored_keys=event.stored_keys,
        )

    def _copy_of(self, replica: NewReplica, values: dict[str, Any], drifted: set[str]) -> Copy:
        own = {name: values[name] for name in replica.names}
        wanted = {*replica.names, *map(changes_name, replica.replaces)}
        returned = [each for each in self._returned if not wanted.isdisjoint(each.result.about)]
        keys = {*replica.replaces, *(key for each in returned for key in each.result.lenders)}
        bundles = [self.plan.inputs[key].bundle for key in keys]
        classes = [cls for each in bundles for cls in each.classes]
        classes += (cls for each in returned for cls in each.loaded.classes)
        mentions = [*(each.mentions for each in bundles), *(each.result.mentions for each in returned)]
        listed = [*self._lent, *chain.from_iterable(each.loaded.listing.objects for each in self._returned)]
        extended = self.plan.inputs[key].copy if (key := replica.objects.extends) else None
        patched = [patch.target for each in self.changes.values() for patch in each.patches]
        copy = Copy(
            replica.key,
            own,
            pickled_variables.selected_replica(
                own,
                replica.objects,
                listed,
                self._variables.namespace,
                extended.replica if extended else None,
                patched,
            ),
            Mentions.union(mentions),
            list(dict.fromkeys(classes)),
        )
        older = [older for key in replica.replaces if (older := self.plan.inputs[key].copy)]
        copy.take_over(older)
        copy.has_drifted = not drifted.isdisjoint(replica.replaces) or any(each.has_drifted for each in older)
        return copy


def workspace_event_without_results(plan: Plan) -> WorkspaceRan:
    """For a cell that may or may not have run. Its inputs are sent in full the next time."""
    request = plan.request
    assert plan.process
    given = {name for each in request.inputs for name in each.names}
    aliases = {name for name, theirs in request.residents.items() if name != theirs}
    retained = set(request.retained.names if request.retained else ())
    return WorkspaceRan(
        plan.process,
        retained - given - aliases - request.unusable.keys(),
        {},
        drifted=[copy.key for each in plan.inputs.values() for copy in each.bundle.updates],
        stored_keys=[each.key for each in request.inputs if not each.in_notebook],
    )


def _never_left(name: str, result: Result) -> SerializationError:
    return SerializationError(
        f"`{name}` was made in a remote cell and could not come back, as it cannot be pickled: "
        f"{result.unpicklable}. Run the cells that use it with `--workspace NAME`, where it stays alive."
    )
