"""A cell's variables in the worker: putting them in place, and packing what the cell made of them."""

import contextlib
import io
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from nbcluster.cells import parcels, patches, pickler, stand_ins, tracking
from nbcluster.cells.changes import Watched, fingerprint
from nbcluster.cells.orders import Changes, Input, Order, Outcome, Shipment, changes_name, is_variable
from nbcluster.cells.parcels import Parcel
from nbcluster.cells.pickler import Namespace, Token
from nbcluster.cells.tracking import Kind
from nbcluster.errors import ClusterError, SerializationError
from nbcluster.protocol.amounts import listed, show_size
from nbcluster.protocol.messages import INLINE_LIMIT
from nbcluster.values import classes
from nbcluster.values.pickling import Pickled

CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_MISSING = object()
_PYTHONS = ("__annotations__", "__warningregistry__")


def describe(value: Any) -> str:
    kind = type(value).__name__
    shape = value.shape if tracking.kind_of(value) in (Kind.ARRAY, Kind.TENSOR, Kind.TABLE) else None
    return kind if shape is None else f"{kind} {tuple(shape)}"


class Visit:
    def __init__(self, order: Order, namespace: Namespace, furniture: Namespace, workspace: bool) -> None:
        """`furniture` is what the shell itself puts in a namespace."""
        self._order, self._namespace, self._furniture = order, namespace, furniture
        self._workspace = workspace
        self._before: Namespace = {}
        self._watched: list[Watched] = []
        self._residents: list[tuple[dict[str, Any], bytes | None]] = []
        self._unaligned: set[str] = set()

    def arrive(self, payloads: Sequence[Pickled]) -> None:
        order, namespace = self._order, self._namespace
        edited = {each.names[0]: namespace.get(each.names[0]) for each in order.inputs if each.edited}
        if order.retain is not None:
            retain(namespace, self._furniture, order.retain)
        pickler.import_quietly(order.modules)
        with classes.refreshing():
            loaded = [self._load_input(each, payloads, edited) for each in order.inputs]
        everything = {name: value for values, _ in loaded for name, value in values.items()}
        residents = []
        for each in order.residents:
            held = namespace
            if each.payload is not None:
                (held,) = self._load(each.names, payloads[each.payload], everything.get(each.borrowed, ()), 1)
            residents.append({name: held[theirs] for name, theirs in each.names.items() if theirs in held})
            everything |= residents[-1]
        namespace.update((name, value) for name, value in everything.items() if is_variable(name))
        namespace.update((name, stand_ins.lost(name, "", why)) for name, why in order.unusable.items())
        namespace.update((name, object()) for name in order.only_deleted if name not in namespace)
        self._before = dict(self._furniture if order.retain is None else namespace)
        if order.limit is not None:
            self._watched = [Watched(values, tracked, namespace) for values, tracked in loaded]
            # What a workspace holds is not hashed, as that would copy it off the GPU. It counts as changed.
            self._residents = [
                (values, fingerprint(values, namespace) if each.payload is not None or each.fetched else None)
                for each, values in zip(order.residents, residents, strict=True)
            ]

    def _load(self, names: Any, payload: Pickled, borrowed: Sequence[Any], count: int) -> list[Any]:
        try:
            return pickler.load(payload, self._namespace, borrowed, count)
        except (ClusterError, ModuleNotFoundError):
            raise
        except Exception as error:
            what = listed(f"`{name}`" for name in names if is_variable(name)) or "An input"
            raise SerializationError(
                f"{what} was pickled, but cannot be loaded in the worker: {type(error).__name__}: {error}"
            ) from None

    def _load_input(
        self, given: Input, payloads: Sequence[Pickled], edited: Namespace
    ) -> tuple[dict[str, Any], list[Any]]:
        namespace = self._namespace
        if given.payload is None:
            values = {name: namespace[name] for name in given.names if name in namespace}
        else:
            values, tracked = self._load(given.names, payloads[given.payload], (), 2)
        if given.outline is not None:
            parcel = parcels.pack(values, namespace)
            tracked = parcel.tracked
            if parcel.outline() != given.outline:
                self._unaligned.update(values)
                return values, []
        elif given.edited:
            # Into the object that is here already, which values that never leave may hold.
            (name,), old = given.names, edited[given.names[0]]
            if type(old) is type(values[name]) and tracking.is_holder(old):
                if tracked and tracked[0] is values[name]:
                    patches.apply(old, patches.make(values[name]))
                    values[name] = tracked[0] = old
        return values, tracked

    def depart(self, outcome: Outcome, put: Callable[[Pickled], Any]) -> None:
        order, namespace, before = self._order, self._namespace, self._before
        if order.limit is None:
            namespace.update(before)
            retain(namespace, self._furniture, list(before))
            return
        outcome.deleted = [name for name in before if name not in namespace and name not in self._furniture]
        results = {
            name: value
            for name, value in list(namespace.items())
            if before.get(name, _MISSING) is not value
            or name in order.always_bound
            or name in self._unaligned
            if isinstance(name, str)
            and not (name.startswith("__") and (name in self._furniture or name in _PYTHONS))
        }
        for name, value in results.items():
            if isinstance(value, io.TextIOWrapper | io.BufferedWriter):
                with contextlib.suppress(OSError, ValueError):
                    value.flush()
            if isinstance(value, type) and value.__module__ == "__main__":
                classes.set_token(value, f"{order.id} {name}")
        untouched = {name for name in before if name in namespace and name not in results}
        for values, _ in self._residents:
            results |= {name: value for name, value in values.items() if name in untouched}
        changes = {}
        for index, watched in enumerate(self._watched):
            if found := watched.compare({name for name in watched.values if name in untouched}):
                changes[index] = found
                outcome.changed[index] = watched.digest
        tokens, groups, unpicklable = self._sort(results, changes, outcome)
        for group in groups:
            if not self._is_as_it_came(parcels.values_of(group), untouched):
                outcome.shipments.append(self._ship(group, tokens, put))
        for parcel in unpicklable:
            shipment = self._label([parcel])
            shipment.stays, shipment.unpicklable = True, parcels.why_unpicklable(parcel, namespace)
            shipment.spent = all(
                isinstance(each, io.IOBase) and each.closed for each in parcel.values.values()
            )
            held = (other for group in groups for other in group if other.memo.keys() & parcel.memo.keys())
            shipment.needs += (name for other in held for name in other.values if is_variable(name))
            outcome.shipments.append(shipment)

    def _sort(
        self, results: Namespace, changes: dict[int, Changes], outcome: Outcome
    ) -> tuple[dict[int, Token], list[list[Parcel]], list[Parcel]]:
        """The inputs' objects by id, the results in groups that share, and those that cannot be pickled."""
        namespace = self._namespace
        limit = max(self._order.limit or 0, INLINE_LIMIT) if self._workspace else sys.maxsize
        moved: set[int] = set()
        while True:
            tokens = {
                id(obj): (index, number)
                for index, watched in enumerate(self._watched)
                for number, obj in enumerate(watched.tracked)
                if index not in moved and number not in watched.replaced
            }
            trials = [
                parcels.pack({name: value}, namespace, tokens, limit) for name, value in results.items()
            ]
            of_change = {
                parcels.pack({changes_name(index): found}, namespace, tokens, sys.maxsize): index
                for index, found in changes.items()
            }
            groups = parcels.sharing([each for each in (*trials, *of_change) if not each.error])
            on_gpu = (each for group in groups if any(each.gpu for each in group) for each in group)
            stuck = [
                each for each in (*on_gpu, *(each for each in of_change if each.error)) if each in of_change
            ]
            if not stuck:
                return tokens, groups, [each for each in trials if each.error]
            # An input that now holds what cannot go back stays here, as a new value would.
            for parcel in stuck:
                index = of_change[parcel]
                values = changes.pop(index).values
                if parcel.error and not self._workspace:
                    outcome.warnings.append(self._changes_are_lost(index, parcel))
                    self._watched[index].replaced.clear()
                else:
                    moved.add(index)
                    results |= values

    def _changes_are_lost(self, index: int, parcel: Parcel) -> str:
        parcel.values = self._watched[index].values
        names = listed(f"`{name}`" for name in parcel.values if is_variable(name)) or "an input"
        return (
            f"The changes to {names} cannot come back, so the notebook keeps what it had: "
            f"{parcels.why_unpicklable(parcel, self._namespace)}. Use --workspace NAME to keep such a value."
        )

    def _is_as_it_came(self, values: Namespace, untouched: set[str]) -> bool:
        return values.keys() <= untouched and any(
            before and values.keys() <= came.keys() and fingerprint(came, self._namespace) == before
            for came, before in self._residents
        )

    def _label(self, group: list[Parcel]) -> Shipment:
        shipment = Shipment({}, size=max(each.size for each in group), gpu=any(each.gpu for each in group))
        for parcel in group:
            size = "" if parcel.error else f", {'over ' * (not parcel.whole)}{show_size(parcel.size)}"
            shipment.about |= {name: describe(value) + size for name, value in parcel.values.items()}
            shipment.holders += (name for name, value in parcel.values.items() if tracking.is_holder(value))
            shipment.needs += (*parcel.mentions.names, *(cls.__name__ for cls in parcel.classes))
            if self._workspace:
                lenders = {index for index, _ in parcel.borrowed}
                shipment.needs += (name for index in lenders for name in self._watched[index].values)
            for cls in parcel.classes:
                classes.mark_as_copy(cls)  # From now on the notebook's is the original.
        return shipment

    def _ship(self, group: list[Parcel], tokens: dict[int, Token], put: Callable[[Pickled], Any]) -> Shipment:
        values, shipment, limit = parcels.values_of(group), self._label(group), self._order.limit or 0
        may_stay = all(map(is_variable, values)) and not all(
            isinstance(each, CODE) for each in values.values()
        )
        shipment.stays = may_stay and (shipment.gpu or shipment.size > limit)
        if shipment.stays and self._workspace:
            return shipment
        parcel = (
            group[0]
            if len(group) == 1 and group[0].pickled
            else parcels.pack(values, self._namespace, tokens)
        )
        if parcel.pickled is None:
            shipment.stays, shipment.unpicklable = True, parcels.why_unpicklable(parcel, self._namespace)
            return shipment
        shipment.size, shipment.borrowed = parcel.size, parcel.borrowed
        shipment.stays = may_stay and (shipment.gpu or shipment.size > limit)
        if not (shipment.stays and self._workspace):
            alone = shipment.stays or shipment.size > INLINE_LIMIT
            shipment.payload = put(parcel.pickled) if alone else parcel.pickled
        return shipment


def retain(namespace: Namespace, furniture: Namespace, names: Sequence[str]) -> None:
    """Take all else out of a namespace, and put back what the shell had there."""
    for name in namespace.keys() - names:
        del namespace[name]
    for name in furniture.keys() - namespace.keys():
        namespace[name] = furniture[name]
