"""Packing what a cell made and changed: which values travel together, and which stay in the cluster."""

import enum
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from nbcluster.cells import attributes, calls, pickled_variables, syncing
from nbcluster.cells.analysis.mentions import mentions_of
from nbcluster.cells.changes import InputChanges
from nbcluster.cells.inputs import quoted
from nbcluster.cells.messages import Input, Outcome, Result, changes_name, is_variable
from nbcluster.cells.objects import referents, sharing
from nbcluster.cells.objects.kinds import DATA, HOLDERS, is_code, is_notebook_class, kind_of
from nbcluster.cells.objects.replica import Lenders
from nbcluster.cells.pickled_variables import PickledVariables
from nbcluster.cells.scope import CellScope
from nbcluster.cells.spent import is_spent
from nbcluster.protocol.amounts import show_size
from nbcluster.protocol.messages import INLINE_LIMIT
from nbcluster.values import classes
from nbcluster.values.introspection import class_name
from nbcluster.values.pickling import Pickled

Group = list[PickledVariables]


class Home(enum.Enum):
    """What kind of process a cell has run in."""

    PLAIN = "keeps no variable"
    KEPT = "keeps what cannot be pickled, and what that holds"
    WORKSPACE = "keeps every variable"


class ResultPacker:
    def __init__(self, scope: CellScope, outcome: Outcome, home: Home) -> None:
        self._scope, self._outcome = scope, outcome
        self.home = home
        """A plain worker becomes a kept one if a result calls for that."""
        self._namespace, self._limit = scope.namespace, scope.request.limit or 0
        self._values = scope.take_assigned()
        """All that is reported by name."""
        outcome.deleted = scope.deleted()
        self._rebound = {*self._values, *outcome.deleted}
        self._report_in_place(scope.request.residents)
        own = [given for given in scope.request.inputs if given.in_notebook]
        self._lenders = Lenders({given.key: scope.inputs[given.key].replica.objects for given in own})
        self._changes = [
            InputChanges(given, scope.inputs[given.key], self._rebound, self._lenders) for given in own
        ]
        if scope.request.is_one_of_many:  # The notebook takes only one copy's changes.
            self._lenders.unreliable.update(key for each in self._changes for key in each.diff.patched)
        self._stored = [given for given in scope.request.inputs if not given.in_notebook]
        """The inputs from a store that can go on living there."""
        self.left_out: set[str] = set()
        """The names that hold memory of a GPU which has failed."""

    def _report_in_place(self, names: Iterable[str]) -> None:
        self._values |= {name: self._scope.before[name] for name in names if name not in self._rebound}

    def pack(self, put: Callable[[Pickled], Any]) -> None:
        """Fill in the outcome. `put` gives a pickle to the node's store."""
        outcome = self._outcome
        outcome.changed = [each.given.key for each in self._changes if each.has_changed]
        for each in self._changes:
            if each.has_changed and each.given.stay:
                self._values |= each.move(each.given.stay, self._namespace)
        for given in list(self._stored):
            if not self._scope.inputs[given.key].replica.is_unchanged():
                self._store_again(given)
        groups, unpicklable = self._sort()
        is_first = self.home is Home.PLAIN and any(map(self._is_worth_keeping, unpicklable))
        if is_first:
            self.home = Home.KEPT
        groups.sort(key=_loading_order)
        returned = []
        for group in groups:
            result, pickled = self._ship(group, put)
            outcome.results.append(result)
            if pickled and not result.stays:
                returned.append(pickled)
        outcome.results += (self._unpicklable(self._describe([each]), each) for each in unpicklable)
        if self.home is Home.PLAIN:
            return
        if keeps_any := len(returned) < len(outcome.results):
            self._note_what_is_held([*groups, *([each] for each in unpicklable)])
        outcome.replicas = syncing.after_cell(
            self._scope, self._changes, returned, self._lenders, keeps_any, is_first
        )
        self._choose_residents()

    def list_attributes(self, notebooks_modules: Collection[str]) -> None:
        attributes.add_to(self._outcome.results, self._values, notebooks_modules)

    def _is_worth_keeping(self, unpicklable: PickledVariables) -> bool:
        """The last expression's value is not, as the user may not even know that `Out` holds it."""
        request = self._scope.request
        named = (value for name, value in unpicklable.values.items() if name != request.result_name)
        return bool(request.keep_for) and not self._outcome.gpu_has_failed and not all(map(is_spent, named))

    def _choose_residents(self) -> None:
        results = self._outcome.results
        held = {name for each in results if each.unpicklable for name in each.mentions.names}
        held |= self._scope.request.residents.keys() - self._rebound
        for result in results:
            is_held = bool(result.unpicklable) or not held.isdisjoint(result.about)
            result.is_resident = self.home is Home.WORKSPACE or (result.stays and is_held)
            for name in result.about if result.stays and not result.is_resident else ():
                self._namespace.pop(name, None)

    def _store_again(self, given: Input) -> None:
        self._stored.remove(given)
        self._outcome.changed.append(given.key)
        self._report_in_place(given.names)

    def _sort(self) -> tuple[list[Group], list[PickledVariables]]:
        """The results in groups that share objects, and those that cannot be pickled."""
        while True:
            changed = [each for each in self._changes if each.diff]
            for each in changed:
                self._lenders.withdraw(each.diff.replaced)
            trials = [self._try({name: value}) for name, value in self._values.items()]
            for trial in trials:
                if self._scope.request.result_name in trial.values:
                    trial.footprint.data = ()  # Looking at a slice must not tie it to a large base.
            of_changes = {self._try_changes(each): each for each in changed}
            everything = [*trials, *of_changes]
            if self._outcome.gpu_has_failed and any(each.gpu for each in everything):
                self._leave_out([each for each in everything if each.gpu], of_changes)
                continue
            picklable = [each for each in everything if not each.error]
            groups = sharing.groups(picklable, lambda each: each.footprint, self._lenders)
            on_gpu = {each for group in groups if any(each.gpu for each in group) for each in group}
            stuck = [
                (trial, changes)
                for trial, changes in of_changes.items()
                if trial.error or (trial in on_gpu and changes.movable)
            ]
            shared = [given for given in self._stored if self._is_shared(given, everything)]
            if not (stuck or shared):
                return groups, [each for each in trials if each.error]
            for given in shared:
                self._store_again(given)
            for trial, changes in stuck:
                self._keep_here(changes, trial, [each for each in trials if each.error])

    def _leave_out(self, on_gpu: Group, of_changes: dict[PickledVariables, InputChanges]) -> None:
        """They cannot be read any more, so the notebook keeps what it had."""
        for trial in on_gpu:
            if changes := of_changes.get(trial):
                self.left_out.update(changes.values)
                changes.give_up()
                continue
            together = (it.names for it in self._scope.request.inputs if trial.values.keys() & it.names)
            sharers = {name for names in together for name in names} - self._rebound
            for name in (trial.values.keys() | sharers) & self._values.keys():
                self.left_out.add(name)
                self._rebound.discard(name)
                self._scope.unbind(name)
                del self._values[name]

    def _try(self, values: dict[str, Any]) -> PickledVariables:
        limit = max(self._limit, INLINE_LIMIT) if self.home is Home.WORKSPACE else sys.maxsize
        return pickled_variables.dump(values, self._namespace, self._lenders, limit)

    def _try_changes(self, changes: InputChanges) -> PickledVariables:
        try:
            values = {changes_name(changes.given.key): changes.as_message()}
        except Exception as error:  # Its own `__getstate__` has refused.
            return PickledVariables({}, error=error.with_traceback(None))
        return pickled_variables.dump(values, self._namespace, self._lenders, sys.maxsize)

    def _is_shared(self, given: Input, trials: list[PickledVariables]) -> bool:
        loaded = self._scope.inputs[given.key]
        footprint = sharing.footprint(loaded.replica.graph, loaded.values.values())
        return any(footprint.shares_with(each.footprint, self._lenders) for each in trials)

    def _keep_here(self, changes: InputChanges, trial: PickledVariables, unpicklable: Group) -> None:
        """An input that now holds what cannot go back stays here, as a new value would."""
        names = [name for name in changes.movable if name in changes.values]
        kept = (each.footprint.objects for each in unpicklable if self._is_worth_keeping(each))
        is_held = any(id(changes.values[name]) in objects for objects in kept for name in names)
        if trial.error and not (names and (is_held or self.home is Home.WORKSPACE)):
            why = PickledVariables(changes.values, error=trial.error).why_unpicklable(self._namespace)
            self._outcome.warnings.append(
                f"The changes to {quoted(names) or 'an input'} cannot come back, so the notebook keeps what "
                f"it had: {why}. Use --workspace NAME to keep such a value."
            )
            changes.give_up()
            return
        self._values |= changes.move(names, self._namespace)
        changes.movable = []  # Any that are left are held by a class, which cannot stay behind.
        for given in [given for given in self._stored if given.borrowed in names]:
            self._store_again(given)

    def _describe(self, group: Group) -> Result:
        result = Result({}, size=max(each.size for each in group), gpu=any(each.gpu for each in group))
        result.is_larger = not all(each.whole for each in group)
        for each in group:
            size = "" if each.error else f", {'' if each.whole else 'over '}{show_size(each.size)}"
            result.about |= {name: _summary(value) + size for name, value in each.values.items()}
            result.holders += (name for name, value in each.values.items() if kind_of(value) in HOLDERS)
            result.mentions.add(each.mentions)
            for cls in each.classes:
                classes.mark_as_copy(cls)  # From now on the notebook's is the original.
        result.classes = list({class_name(cls): None for each in group for cls in each.classes})
        result.in_place = [name for name in filter(is_variable, result.about) if name not in self._rebound]
        return result

    def _ship(self, group: Group, put: Callable[[Pickled], Any]) -> tuple[Result, PickledVariables | None]:
        values = {name: value for each in group for name, value in each.values.items()}
        result = self._describe(group)
        may_stay = all(map(is_variable, values)) and not all(map(is_code, values.values()))
        result.stays = may_stay and (result.gpu or result.size > self._limit)
        if result.stays and self.home is Home.WORKSPACE:
            return result, None
        whole = group[0]
        if len(group) > 1 or not whole.pickled:
            whole = pickled_variables.dump(values, self._namespace, self._lenders)
        if whole.pickled is None:
            return self._unpicklable(result, whole), None
        result.size, result.is_larger, result.borrowed = whole.size, False, list(whole.borrowed)
        result.lenders = self._lenders.keys_of(whole.borrowed, ignore=is_notebook_class)
        result.stays = may_stay and (result.gpu or result.size > self._limit)
        if not (result.stays and self.home is Home.WORKSPACE):
            alone = result.stays or result.size > INLINE_LIMIT
            result.payload = put(whole.pickled) if alone else whole.pickled
        return result, whole

    def _unpicklable(self, result: Result, trial: PickledVariables) -> Result:
        result.stays, result.unpicklable = True, trial.why_unpicklable(self._namespace)
        result.spent = all(map(is_spent, trial.values.values()))
        return result

    def _note_what_is_held(self, groups: list[Group]) -> None:
        """A cell that uses a value which stays in this process must also get all that the value holds."""
        others = [(each.values, sharing.footprint(each.replica.graph, ())) for each in self._changes]
        others += ((each.values, each.footprint) for group in groups for each in group)
        for result, group in zip(self._outcome.results, groups, strict=True):
            if not result.stays:
                continue
            values = [value for each in group for value in each.values.values()]
            held = referents.reachable(values)
            footprint = sharing.Footprint(held, {}, (), 0, held.values())
            for names, other in others:
                if not held.keys().isdisjoint(other.objects) or footprint.shares_memory_with(other):
                    result.mentions.names.update(names)
            for code in calls.code_in(values, self._namespace):
                result.mentions.add(mentions_of(code))


def _loading_order(group: Group) -> int:
    """A `__setstate__` may use the other results, so plain data and code load before instances."""
    if not any(each.classes or each.mentions.files for each in group):
        return 0
    return 1 if all(is_code(value) for each in group for value in each.values.values()) else 2


def _summary(value: Any) -> str:
    name = str(class_name(type(value)))
    return f"{name} {tuple(value.shape)}" if kind_of(value) in DATA else name
