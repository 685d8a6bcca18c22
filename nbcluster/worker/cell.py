"""Running a notebook's cell: once, or as one of many in a workspace."""

import gc
import inspect
import linecache
import re
import sys
from typing import Any

from nbcluster.cells import parcels, visit
from nbcluster.cells.compiling import compile_cell
from nbcluster.cells.orders import Order, Outcome
from nbcluster.errors import ObjectLostError, SerializationError
from nbcluster.values import exceptions, pickling
from nbcluster.values.pickling import Pickled
from nbcluster.worker import process
from nbcluster.worker.runner import Noted


def _shell() -> Any:
    with process.runner.interrupts.shielded():  # Half an import would spoil this worker for later cells.
        # Imported late, as the notebook imports this module too, only to name its functions.
        from nbcluster.worker import shell

        return shell.start(process.runner.output_pipe)


def run_once(order: Order, *payloads: Pickled) -> Noted:
    shell = _shell()
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")  # An earlier task's.
    try:
        return _run(order, payloads, workspace=False)
    finally:
        visit.retain(shell.user_ns, shell.furniture, [])
        for filename in order.sources:
            linecache.cache.pop(filename, None)
        if process.runner.allocation.gpus:
            gc.collect()  # The next cell on this GPU needs the memory that cycles hold.


class Workspace:
    def __init__(self) -> None:
        self._shell = _shell()
        self._namespace: dict[str, Any] = self._shell.user_ns
        process.runner.namespace = self._namespace

    def run(self, order: Order, *payloads: Pickled) -> Noted:
        return _run(order, payloads, workspace=True)

    def retain(self, names: list[str], collect: bool) -> None:
        visit.retain(self._namespace, self._shell.furniture, names)
        if collect:
            gc.collect()

    def export(self, names: list[str]) -> Pickled:
        if gone := [name for name in names if name not in self._namespace]:
            raise ObjectLostError(f"`{gone[0]}` is no longer in its workspace: it was rebound or deleted.")
        parcel = parcels.pack({name: self._namespace[name] for name in names}, self._namespace)
        if parcel.pickled is None:
            raise SerializationError(
                f"`{names[0]}` cannot leave its workspace, as it cannot be pickled: "
                f"{parcels.why_unpicklable(parcel, self._namespace)}. Use it in that workspace's cells."
            )
        return parcel.pickled


def _run(order: Order, payloads: tuple[Pickled, ...], workspace: bool) -> Noted:
    runner, shell = process.runner, _shell()
    shell.show_widgets(order.widgets)
    for filename, source in order.sources.items():
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    stay = visit.Visit(order, shell.user_ns, shell.furniture, workspace)
    stay.arrive(payloads)
    history = shell.furniture["Out"]
    history.update(
        (int(name[1:]), value) for name, value in shell.user_ns.items() if re.fullmatch(r"_\d+", name)
    )
    outcome, note = Outcome(runner.allocation.node), ""
    try:
        try:
            _execute(order, shell, outcome)
        finally:
            runner.interrupts.running = ""  # What it has assigned is worth more than a quick stop.
    except BaseException as error:
        runner.name_missing_module(error)
        outcome.error, note = exceptions.pack(error), exceptions.describe(error)
    history.clear()
    # Figures are drawn and closed before they are pickled, or the notebook would show them again.
    with shell.holding_displays(outcome.afterwards):
        shell.events.trigger("post_execute")
    stay.depart(outcome, lambda pickled: runner.client.put(pickling.dumps(pickled), "a cell's result"))
    return Noted(outcome, note)


def _execute(order: Order, shell: Any, outcome: Outcome) -> None:
    shell.events.trigger("pre_execute")
    value = None
    for part in compile_cell(order.code, order.filename, order.flags):
        value = eval(part, shell.user_ns)
        if part.co_flags & inspect.CO_COROUTINE:
            value = process.runner.run_coroutine(value)
    if value is not None and order.result_name:
        shell.user_ns[order.result_name] = value
        outcome.shown = shell.display_formatter.format(value)
