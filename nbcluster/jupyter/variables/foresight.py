"""What a cell that has not run yet will read and change, as far as its code and its inputs show."""

from typing import Any

from nbcluster.cells import calls
from nbcluster.cells.analysis.reads import Reads
from nbcluster.cells.inputs import quoted
from nbcluster.cells.objects.kinds import DATA, HOLDERS, MUTABLE, Kind, is_code, kind_of
from nbcluster.cells.pickler import Namespace
from nbcluster.jupyter.variables import lookups
from nbcluster.jupyter.variables.events import CellForeseen
from nbcluster.jupyter.variables.versions import Cell, version_of, versions_in


def foresee(cell: Cell, view: dict[str, Any], namespace: Namespace) -> CellForeseen:
    code, inputs = cell.reads.mentions(), set[str]()
    assigned: set[str] = set()
    todo = set(code.names)
    while True:
        used, by_functions = calls.follow(todo, view, namespace)
        code.add(used)
        inputs |= used.names
        assigned |= by_functions
        reach = lookups.reach(code, view)
        inputs |= reach.others
        todo = reach.named | lookups.callbacks_globals(cell.reads, code.names, view)
        todo = (todo | _needed_by_absent_values({name: view.get(name) for name in used.names})) - code.names
        if not todo:
            changes = assigned | _changed(cell.reads, view) if cell.has_results else ()
            return CellForeseen(cell, inputs, changes)


def _needed_by_absent_values(values: dict[str, Any]) -> set[str]:
    names: set[str] = set()
    for _, version in versions_in(values):
        if version.location:
            names |= version.location.needs
        elif version.producer:  # Its result may be any code that it defines or is given.
            names |= version.producer.reads.later | version.producer.inputs
    return names


def _changed(found: Reads, view: dict[str, Any]) -> set[str]:
    """Data that is only handed to a function is taken to be read."""
    names, locations = set(), set()
    for name in (found.changed | found.handed_over) & found.names & view.keys():
        version, kind = version_of(view[name]), kind_of(view[name])
        if version and version.location:
            if name in found.changed or version.name in version.location.holders:
                locations.add(version.location)
        elif kind in HOLDERS or (name in found.changed and (kind in DATA or kind is Kind.OPAQUE)):
            names.add(name)
    return names | {name for name, version in versions_in(view) if version.location in locations}


def overtaking(found: Reads, cells: list[Cell], namespace: Namespace) -> list[str]:
    """Warnings, if code that runs now changes what a queued cell has yet to take."""
    queued = [cell for cell in cells if cell.in_background and not cell.is_planned]
    changed = _changed(found, namespace) | (found.augmented & namespace.keys()) if queued else set()
    local = [name for name in changed if kind_of(namespace[name]) in MUTABLE]
    warnings = []
    for cell in queued:
        names = sorted(
            name for name in local if name in cell.inputs and cell.view[name].value is namespace[name]
        )
        if names:
            warnings.append(
                f"{cell.label} is queued and has yet to take {quoted(names)}, so it will see what this cell "
                "changes in place. To avoid that, change a copy, or wait until it has started."
            )
    return warnings


def assigned_by(cell: Cell, namespace: Namespace) -> set[str]:
    """The names that are pending while it runs. Importing a module again is not waited for."""
    if not cell.has_results:
        return set()
    return cell.reads.assigned - {name for name in cell.reads.imported if is_code(namespace.get(name))}
