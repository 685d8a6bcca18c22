"""Between a `Gathered` and the copies of a cell: each one's own entry, and all their results as one."""

import types
from collections.abc import Collection, Iterable
from typing import Any

from nbcluster.cells.inputs import quoted
from nbcluster.cells.messages import is_variable
from nbcluster.cells.objects.hashing import Hasher
from nbcluster.cells.objects.kinds import is_code
from nbcluster.cells.pickler import Namespace
from nbcluster.cells.stand_ins import Gathered, entries_of
from nbcluster.jupyter.execution.arrival import Arrival
from nbcluster.jupyter.execution.layouts import Key
from nbcluster.jupyter.variables.versions import UNBOUND


def entrywise(view: dict[str, Any], keys: Collection[Key]) -> set[str]:
    """The names that were gathered over the same keys."""
    if None in keys:
        return set()
    return {name for name, each in view.items() if type(each) is Gathered and each.keys() == set(keys)}


def separate(view: dict[str, Any], keys: Collection[Key]) -> set[str]:
    """The names under which each copy has an object of its own, and not one that they all have."""
    return {
        name
        for name in entrywise(view, keys)
        if len(keys) == 1 or len(set(map(id, entries_of(view[name]).values()))) > 1
    }


def view_for(view: dict[str, Any], key: Key, keys: Collection[Key]) -> dict[str, Any]:
    return view | {name: entries_of(view[name])[key] for name in entrywise(view, keys)}


def disagreements(
    arrivals: Collection[Arrival], own: set[str], in_step: set[str], namespace: Namespace
) -> list[str]:
    """Warnings about the inputs that all copies had in common, and did not change alike.

    Those `in_step` are known to agree in all that matters.
    """
    digests: dict[str, list[bytes | None]] = {}
    for arrival in arrivals:
        for key, changes in arrival.changes.items():
            bundle = arrival.plan.inputs[key].bundle
            variables = set(filter(is_variable, bundle.values))
            if own.isdisjoint(variables) and not variables <= in_step:
                names = quoted(sorted(variables))
                digests.setdefault(names, []).append(Hasher(namespace, bundle.graph.objects).hash(changes))
    return [
        f"The copies of this cell changed {names} in different ways. "
        "The notebook has the first copy's. Assign to a new name to get them all."
        for names, seen in digests.items()
        if len(seen) < len(arrivals) or len(set(seen)) > 1
    ]


def gather(assigned: dict[Key, dict[str, Any]], before: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """What the copies assigned, as one update for each name, and warnings."""
    updates, warnings = {}, []
    for name in dict.fromkeys(name for each in assigned.values() for name in each):
        had = _entries_before(before.get(name, UNBOUND), assigned)
        values = {key: each.get(name, had.get(key, UNBOUND)) for key, each in assigned.items()}
        values = {key: value for key, value in values.items() if value is not UNBOUND}
        if not all(map(is_code, values.values())):
            updates[name] = Gathered(values)
            continue
        updates[name] = next(iter(values.values()), UNBOUND)
        if _are_different_functions(values.values()):
            warnings.append(
                f"`{name}` holds different values in the copies of this cell, and the notebook has the "
                "first copy's. Put the function in a list to get them all."
            )
    return updates, warnings


def _entries_before(value: Any, keys: Collection[Key]) -> dict[Key, Any]:
    """What a copy that does not assign a name goes on having."""
    if type(value) is Gathered:
        return {key: each for key, each in entries_of(value).items() if key in keys}
    return {} if is_code(value) else dict.fromkeys(keys, value)


def _are_different_functions(values: Iterable[Any]) -> bool:
    functions = (each for each in values if type(each) is types.FunctionType)
    return len({Hasher(each.__globals__).hash(each) for each in functions}) > 1
