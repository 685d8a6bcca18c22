"""A cell that does not stop when interrupted: what the user is told, and what is saved when they kill it."""

from nbcluster.cells.inputs import quoted
from nbcluster.errors import ClusterError, SerializationError
from nbcluster.jupyter.execution.workspaces import Workspace
from nbcluster.jupyter.variables import foresight
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import Cell, Version, versions_in
from nbcluster.protocol.steering import StopReport


def _residents(variables: Variables, cell: Cell) -> list[tuple[str, Version]]:
    """The variables that live only in the cell's process."""
    return [
        (name, version)
        for name, version in versions_in(variables.named())
        if (it := version.location) and it.process in cell.processes and not (it.spent or it.backup)
    ]


def _assigned(variables: Variables, cell: Cell) -> list[str]:
    return sorted(foresight.assigned_by(cell, variables.namespace) - cell.reads.imported)


def advice(variables: Variables, cell: Cell, report: StopReport | None, workspace: Workspace | None) -> str:
    """Without a report, its code holds the GIL, so that nothing else can run in its process."""
    again = f"`%cluster cancel {cell.label[3:-1]}` again" if cell.in_background else "Interrupt again"
    residents = _residents(variables, cell)
    if report and report.was_caught:
        return f"The cell has caught the interrupt, and goes on. {again} to end it. Its variables are saved."
    kill = f"{again} to kill {f'workspace {workspace.name!r}' if workspace else 'it'}"
    if report is None:
        lost = quoted(sorted({*_assigned(variables, cell), *(name for name, _ in residents)}))
        return (
            "The cell is inside compiled code that lets nothing else run, and stops when that returns. "
            f"{kill}, which loses what it has changed{lost and ', and '}{lost}."
        )
    lost = quoted([name for name, it in residents if it.location and it.location.unpicklable])
    return (
        f"The cell is inside compiled code{report.place and f' ({report.place})'}, and stops when that "
        f"returns. {kill}. Its variables are saved first, except {lost}{lost and ' and '}any that cannot be "
        "pickled."
    )


def nothing_arrived(variables: Variables, cell: Cell) -> list[str]:
    """For a cell whose process has ended under it. A name that keeps an older value is easily missed."""
    view = variables.view(cell)
    if old := [name for name in _assigned(variables, cell) if name in view]:
        has = "has the value" if len(old) == 1 else "have the values"
        return [f"Nothing that this cell assigned has arrived, so {quoted(old)} {has} from before it."]
    return []


def end_workspace(variables: Variables, cell: Cell, workspace: Workspace) -> str:
    """Fetch what lives only in a workspace whose cell was killed, and end it. Returns what to tell."""
    lost: list[str] = []
    left: list[str] = []
    for name, version in _residents(variables, cell):
        try:
            variables.fetch(version)
        except SerializationError:
            lost.append(name)
        except ClusterError:
            (lost if version.location and variables.is_lost(version.location) else left).append(name)
    if left:
        return (
            f"Workspace {workspace.name!r} runs no more cells, and lives on only for {quoted(left)}, which "
            f"is past fetch_limit. Use `%cluster fetch {left[0]}`, or "
            f"`%cluster close {workspace.name} --discard`."
        )
    workspace.end()
    saved = f"{quoted(lost)} could not be saved" if lost else "Its variables are in the notebook"
    return f"Workspace {workspace.name!r} has ended, and its next cell starts it again. {saved}."
