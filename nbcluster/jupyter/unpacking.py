"""Turning what came back from a cell's copies into changes to the notebook's variables."""

import types
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from nbcluster.cells import parcels, patches, pickler, stand_ins
from nbcluster.cells.changes import fingerprint
from nbcluster.cells.orders import Changes, Outcome, Shipment, changes_name, is_variable
from nbcluster.cells.stand_ins import Gathered
from nbcluster.cells.visit import CODE
from nbcluster.client.client import Client
from nbcluster.client.refs import Ref
from nbcluster.errors import ObjectLostError, SerializationError
from nbcluster.jupyter.copies import Key
from nbcluster.jupyter.homes import Away, Kept, Stored, WorkspaceProcess, quoted
from nbcluster.jupyter.ledger import Ledger
from nbcluster.jupyter.packing import Packed, synced
from nbcluster.values import pickling

DELETED: Any = object()


@dataclass
class Arrival:
    """One copy's results, loaded but not yet in place."""

    bound: dict[str, Any] = field(default_factory=dict)
    changes: dict[int, Changes] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def load(
    ledger: Ledger, client: Client, packed: Packed, outcome: Outcome, process: WorkspaceProcess | None
) -> Arrival:
    arrival = Arrival(dict.fromkeys(outcome.deleted, DELETED), warnings=list(outcome.warnings))
    for shipment in outcome.shipments:
        borrowed = [packed.inputs[index].tracked[number] for index, number in shipment.borrowed]
        names = list(filter(is_variable, shipment.about))
        if not shipment.stays:
            try:
                payload = shipment.payload.result() if isinstance(shipment.payload, Ref) else shipment.payload
                (values,) = pickler.load(payload, ledger.namespace, borrowed)
            except Exception as error:
                # Such as a module that only the node has. Remote cells can still use it.
                arrival.warnings += _unloadable(packed, shipment, error)
            else:
                arrival.bound |= {name: values[name] for name in names}
                arrival.changes |= {
                    n: values[changes_name(n)] for n in outcome.changed if changes_name(n) in values
                }
                continue
        home: Away
        if process:
            home = Kept(ledger, shipment, process)
        elif shipment.unpicklable:
            arrival.bound |= {name: _never_left(name, shipment) for name in names}
            continue
        else:
            ref = shipment.payload
            ref = ref if isinstance(ref, Ref) else client.put(pickling.dumps(ref), "a cell's result")
            home = Stored(ledger, shipment, ref, borrowed, outcome.node)
        arrival.bound |= {name: home.stand_in(name) for name in names}
    return arrival


def _unloadable(packed: Packed, shipment: Shipment, error: Exception) -> list[str]:
    inputs = [each for n, each in enumerate(packed.inputs) if changes_name(n) in shipment.about]
    names = [name for each in inputs for name in each.values if is_variable(name)]
    verb = "were lost" if isinstance(error, ObjectLostError) else "cannot be loaded in the notebook"
    text = (
        f"The changes to {quoted(names)} {verb}, so it keeps what it had ({type(error).__name__}: {error})."
    )
    return [text] if inputs else []


def _never_left(name: str, shipment: Shipment) -> Any:
    problem = SerializationError(
        f"`{name}` was made in a remote cell and could not come back, as it cannot be pickled: "
        f"{shipment.unpicklable}. Run the cells that use it with `--workspace NAME`, where it stays alive."
    )
    return stand_ins.lost(name, shipment.about[name], problem)


def write_back(packed: Packed, arrival: Arrival, index: int) -> None:
    """Put one input's changes into the notebook's objects, and note the names to rebind instead."""
    changes, originals = arrival.changes[index], packed.inputs[index].values
    names = quoted(filter(is_variable, originals))
    for original, patch in changes.patches:
        try:
            patch, clash = packed.base.merge(original, patch) if packed.base else (patch, False)
            patches.apply(original, patch)
            if clash:
                arrival.warnings.append(
                    f"Another cell changed the same part of {names} while this one ran. That change is "
                    "lost, and this cell's is kept. Give each cell its own variable or key."
                )
        except Exception as error:
            arrival.warnings.append(
                f"A change to {names} could not be written back: {type(error).__name__}: {error}"
            )
    for name, value in changes.values.items():
        if value is not originals[name] and is_variable(name):
            arrival.bound[name] = value


def combine(
    packs: dict[Key, Packed],
    outcomes: dict[Key, Outcome],
    arrivals: dict[Key, Arrival],
    before: dict[str, Any],
    entrywise: set[str],
) -> tuple[dict[str, Any], list[str]]:
    """The updates of several copies as one, and warnings.

    Each copy had its own entry of the `entrywise` names.
    """
    first = next(iter(outcomes))
    assigned = {name for arrival in arrivals.values() for name in arrival.bound}
    digests: dict[tuple[str, ...], list[bytes]] = {}
    for key, arrival in arrivals.items():
        for index in arrival.changes:
            names = tuple(packs[key].inputs[index].values)
            own = not entrywise.isdisjoint(names)
            if not own and arrival.changes[index].values:
                digests.setdefault(names, []).append(outcomes[key].changed[index])
            if own or key == first:
                write_back(packs[key], arrival, index)
    warnings = [
        f"The copies of this cell changed {quoted(filter(is_variable, names))} in different ways. "
        "The notebook has the first copy's. Assign to a new name to get them all."
        for names, seen in digests.items()
        if len(seen) < len(outcomes) or len(set(seen)) > 1
    ]
    updates = {}
    for name in dict.fromkeys(name for arrival in arrivals.values() for name in arrival.bound):
        plain = name not in entrywise and name not in assigned
        had = {} if plain else _entries_before(before.get(name, DELETED), arrivals)
        values = {key: arrival.bound.get(name, had.get(key, DELETED)) for key, arrival in arrivals.items()}
        values = {key: value for key, value in values.items() if value is not DELETED}
        if not values or plain or all(isinstance(value, CODE) for value in values.values()):
            updates[name] = next(iter(values.values()), DELETED)
            if _are_different_functions(values.values()):
                warnings.append(
                    f"`{name}` holds different values in the copies of this cell, and the notebook has the "
                    "first copy's. Put the function in a list to get them all."
                )
        else:
            updates[name] = Gathered(values)
    return updates, warnings


def _entries_before(value: Any, keys: Collection[Key]) -> dict[Key, Any]:
    """What a copy that does not assign a name goes on having."""
    if type(value) is Gathered:
        return {key: each for key, each in value._entries.items() if key in keys}
    return {} if isinstance(value, CODE) else dict.fromkeys(keys, value)


def _are_different_functions(values: Iterable[Any]) -> bool:
    functions = (each for each in values if isinstance(each, types.FunctionType))
    return len({fingerprint(each, each.__globals__) for each in functions}) > 1


def note_workspace(
    ledger: Ledger,
    process: WorkspaceProcess,
    packed: Packed,
    outcome: Outcome | None,
    arrival: Arrival,
    shared: bool,
) -> None:
    """Record which variables the workspace now has as the notebook does.

    With `shared`, other copies had the same inputs, and the notebook may have taken their changes instead.
    """
    order, known = packed.order, process.synced
    for given, parcel in zip(order.inputs, packed.inputs, strict=True):
        if given.payload is not None:
            # What shared objects with the workspace's old copy shares nothing with the new one.
            parts = set(map(id, parcel.tracked))
            for name in [name for name, each in known.items() if not parts.isdisjoint(each.parts)]:
                del known[name]
    process.holds = {*(order.retain or ()), *packed.synced, *arrival.bound}
    if outcome is None or order.limit is None:
        for name in packed.synced:
            known.pop(name, None)
        return
    known.update(packed.synced)
    current = dict(arrival.bound)
    for index in outcome.changed:
        for name, value in packed.inputs[index].values.items():
            known.pop(name, None)
            if index in arrival.changes and is_variable(name) and not shared:
                current.setdefault(name, value)
    for name, value in current.items():
        known.pop(name, None)
        if value is not DELETED and type(value) is not stand_ins.RemoteVariable:
            if now := synced(parcels.pack({name: value}, ledger.namespace)):
                known[name] = now
