"""A notebook's kept workers: which cells run in them, what the user is told, and when they are let go."""

from typing import Any

from nbcluster.api import session
from nbcluster.cells.inputs import quoted
from nbcluster.errors import SerializationError
from nbcluster.jupyter.variables import foresight
from nbcluster.jupyter.variables.kept import KeptProcess, resources_of
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import Cell, latest, versions_in
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_duration
from nbcluster.protocol.request import Request


def _unpicklable_in(process: KeptProcess, values: dict[str, Any]) -> list[str]:
    locations = ((name, version.location) for name, version in versions_in(values))
    return sorted(
        name for name, it in locations if it and it.process is process and it.unpicklable and not it.spent
    )


class KeptWorkers:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._processes: list[KeptProcess] = []
        self._endings: dict[str, str] = {}
        """By worker. One may end before the results of its first cell have arrived."""
        self._told: set[str] = set()

    @property
    def alive(self) -> list[KeptProcess]:
        return [each for each in self._processes if each.is_kept and not (each.ending or each.client.ended)]

    def names_in(self, process: KeptProcess) -> list[str]:
        """The variables that would be lost with it."""
        return _unpicklable_in(process, self._variables.named())

    def is_in_use(self, process: KeptProcess) -> bool:
        with self._variables.lock:
            return process in self._variables.fetching or any(self._variables.table.users_of([process]))

    # Which cells run there.

    def needed_by(self, cell: Cell, asked: Request) -> KeptProcess | None:
        """The one that has what the cell reads. Raises if the cell cannot run with all that it needs."""
        if not (alive := self.alive):
            return None
        view = self._variables.view(cell)
        names = foresight.foresee(cell, view, self._variables.namespace).inputs
        inputs = {name: latest(view[name]) for name in names if name in view}
        needed = {name: inputs[name] for name in cell.reads.needed & inputs.keys()}
        if musts := [(each, held) for each in alive if (held := _unpicklable_in(each, needed))]:
            return _only_choice(musts, asked)
        fitting = [each for each in alive if not each.misfit(asked)]
        fitting.sort(key=lambda each: not _unpicklable_in(each, inputs))
        return next((each for each in fitting if self._has_any(each, inputs)), None)

    def _has_any(self, process: KeptProcess, inputs: dict[str, Any]) -> bool:
        """Also the originals of large values that the notebook has fetched."""
        fetched = ((name, copy) for copy in self._variables.table.copies_in(process) for name in copy.stay)
        return any(version.process is process for _, version in versions_in(inputs)) or any(
            name in inputs and copy.has(name, inputs[name]) for name, copy in fetched
        )

    def handy_for(self, cell: Cell, asked: Request) -> KeptProcess | None:
        """One that is idle and warm, where what the cell leaves alive can later meet what is there.

        On a GPU that would leave the cell less memory, so there it must be about to replace what is kept.
        """
        for each in self.alive:
            if resources_of(asked) == each.request and not self.is_in_use(each):
                if not each.worker.gpus or cell.reads.surely_assigned.issuperset(self.names_in(each)):
                    return each
        return None

    # Their lives.

    def after_cell(self, process: KeptProcess) -> list[str]:
        """Once a cell's results are in place. Returns what to tell the user."""
        if process not in self._processes:
            self._processes = [*self._processes, process]
        if ended := self._take_ending(process):
            return ended
        names = [name for name in self.names_in(process) if name not in self._told]
        if process.ending or not names:
            return []
        self._told.update(names)
        them, stay = ("it", "it stays") if len(names) == 1 else ("them", "they stay")
        limit = f"after {show_duration(session.current().config.keep_alive)} without such a cell"
        return [
            f"{quoted(names)} cannot be pickled, so {stay} alive in this cell's worker, and remote cells "
            f"that read {them} run there. The worker ends {limit}"
            f"{', or when other work needs its GPU' if process.worker.gpus else ''}. "
            f"`%cluster keep {names[0]}` makes it a workspace, which lasts."
        ]

    def worker_ended(self, message: m.KeptWorkerEnded) -> None:
        """On the client's thread, which must not wait for the variables' lock."""
        self._endings[message.process] = message.reason
        for process in self._processes:
            for text in self._take_ending(process):
                self._variables.frontend.notice(text)

    def _take_ending(self, process: KeptProcess) -> list[str]:
        reason = self._endings.pop(process.worker.id, "")
        if not reason or process.ending or not process.is_kept:
            return []
        names, process.ending = self.names_in(process), f"That worker {reason}"
        if not names:
            return []
        return [
            f"{quoted(names)} {'is' if len(names) == 1 else 'are'} lost: {process.title} {reason} "
            "All variables that can be pickled are safe."
        ]

    def tidy(self) -> None:
        for process in self.alive:
            if not (self.names_in(process) or self.is_in_use(process)):
                process.release()
        self._processes = self.alive

    def leave(self) -> None:
        """This kernel's use of the cluster is ending."""
        for process in self.alive:
            if names := self.names_in(process):
                self._variables.frontend.notice(
                    f"{quoted(names)} cannot be pickled, and ends with its worker."
                )
            process.ending = "This kernel has stopped or left its cluster."

    def find(self, name: str) -> KeptProcess:
        """The one that has this variable, or else the only one."""
        alive = self.alive
        found = [each for each in alive if name in self.names_in(each)] or alive
        if not found:
            raise ValueError(
                "No worker is keeping anything alive. To start a workspace, use `%%remote --workspace NAME`."
            )
        if len(found) > 1:
            names = [name for each in found for name in self.names_in(each)]
            raise ValueError(f"Several workers keep values alive. Name one of {quoted(names)}.")
        return found[0]


def _only_choice(musts: list[tuple[KeptProcess, list[str]]], asked: Request) -> KeptProcess:
    (process, names), *others = musts
    if others:
        raise SerializationError(
            f"This cell reads {quoted(names)} from {process.title} and {quoted(others[0][1])} from "
            f"{others[0][0].title}. Neither can be pickled, so they cannot meet. Make them in one cell, "
            "or in cells with the same --workspace."
        )
    if misfit := process.misfit(asked):
        raise SerializationError(
            f"This cell reads {quoted(names)}, which cannot be pickled, so it must run in {process.title}. "
            f"That worker {misfit}. Leave this cell's request out, or run the other cell again with it."
        )
    return process
