"""Running a notebook's cell: once, or as one of many in a workspace or a kept worker."""

import functools
import gc
import inspect
import linecache
import sys
from types import CodeType
from typing import Any

from nbcluster import system
from nbcluster.cells import pickled_variables, scope, syncing
from nbcluster.cells.analysis.compiling import compile_cell, parse_cell
from nbcluster.cells.faults import own_faults
from nbcluster.cells.inputs import InputCache
from nbcluster.cells.messages import CellRequest, Export, KeptWorker, Outcome, Retained
from nbcluster.cells.objects.replica import Lenders
from nbcluster.cells.pickled_variables import PickledVariables
from nbcluster.cells.results import Home, ResultPacker
from nbcluster.errors import ObjectLostError, SerializationError
from nbcluster.node import hardware
from nbcluster.protocol import messages as m
from nbcluster.values import exceptions, pickling
from nbcluster.values.pickling import Pickled
from nbcluster.worker import leftovers, process
from nbcluster.worker.runner import Noted


def _shell() -> Any:
    with process.runner.interrupts.shielded():  # Half an import would spoil this worker for later cells.
        # Imported late, as the notebook imports this module too, only to name its functions.
        from nbcluster.worker import shell

        return shell.start(process.runner.output_pipe)


@functools.cache
def _warm_budget() -> int:
    """The bytes of inputs that one worker keeps. A node's workers together keep a quarter of its memory."""
    return min(hardware.memory_limits().values()) // (4 * min(hardware.cpu_limits().values()))


def run_once(request: CellRequest, *payloads: Pickled) -> Noted:
    runner, shell = process.runner, _shell()
    if runner.kept:
        return _run(request, payloads, shell, runner.kept.cache, Home.KEPT)
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")  # An earlier task's.
    # It is taken from the runner, and given back only with inputs that are known to be as they came.
    cache, runner.warm_inputs = runner.warm_inputs or InputCache(shell.user_ns), None
    try:
        noted = _run(request, payloads, shell, cache, Home.PLAIN)
        if noted.value.kept:
            cache.unchanged = ()
            runner.kept = Workspace(cache)
            return noted
        spoiled = {given.key for given in request.inputs if noted.value.error or not given.reusable}
        cache.retain(cache.by_key.keys() - spoiled - set(noted.value.changed))
        # Any other may have been changed through a module that holds it, and any at all by a thread.
        cache.unchanged = () if leftovers.users_threads() else [given.key for given in request.inputs]
        cache.trim(_warm_budget())
        runner.warm_inputs = cache
        return noted
    finally:
        if not runner.kept:
            for filename in request.sources:
                linecache.cache.pop(filename, None)
            _forget_variables(shell)


def _forget_variables(shell: Any) -> None:
    scope.retain(shell.user_ns, shell.own_names, [])
    if process.runner.allocation.gpus and system.has_loaded_cuda():
        gc.collect()  # The next cell on this GPU needs the memory that cycles hold.


def call_kept(method: str, *args: Any) -> Any:
    """What a workspace's actor would be asked, for a kept worker."""
    return getattr(process.runner.kept, method)(*args)


def release_kept() -> None:
    """It is an ordinary worker again."""
    runner = process.runner
    runner.kept = runner.namespace = None
    _forget_variables(_shell())
    runner.client.send(m.Keep(0))


class Workspace:
    def __init__(self, cache: InputCache | None = None) -> None:
        """In a kept worker it takes over the values there."""
        runner = process.runner
        self._shell = _shell()
        self._namespace: dict[str, Any] = self._shell.user_ns
        if runner.kept:
            cache, runner.kept = runner.kept.cache, None
            runner.client.send(m.Keep(0))
        self.cache = cache or InputCache(self._namespace)
        runner.namespace = self._namespace

    def run(self, request: CellRequest, *payloads: Pickled) -> Noted:
        return _run(request, payloads, self._shell, self.cache, Home.WORKSPACE)

    def retain(self, retained: Retained, collect: bool) -> None:
        scope.retain(self._namespace, self._shell.own_names, retained.names)
        self.cache.retain(retained.keys)
        if collect:
            gc.collect()

    def export(self, names: list[str]) -> Pickled | None:
        """For a cell that runs somewhere else."""
        return self._dump(names, None).pickled

    def share(self, names: list[str], keys: list[str]) -> Export:
        """For the notebook, which has the replicas with these keys."""
        lenders = self.cache.lenders(keys)
        return syncing.export(self.cache, self._namespace, self._dump(names, lenders), lenders)

    def _dump(self, names: list[str], lenders: Lenders | None) -> PickledVariables:
        namespace = self._namespace
        if gone := [name for name in names if name not in namespace]:
            raise ObjectLostError(f"`{gone[0]}` is no longer in its workspace: it was rebound or deleted.")
        dumped = pickled_variables.dump({name: namespace[name] for name in names}, namespace, lenders)
        if dumped.error:
            raise SerializationError(
                f"`{names[0]}` cannot leave its workspace, as it cannot be pickled: "
                f"{dumped.why_unpicklable(namespace)}. Use it in that workspace's cells."
            )
        return dumped


def _run(
    request: CellRequest, payloads: tuple[Pickled, ...], shell: Any, cache: InputCache, home: Home
) -> Noted:
    shell.show_widgets(request.widgets)
    for filename, source in request.sources.items():
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    cell_scope = scope.CellScope(request, shell.user_ns, shell.own_names, cache)
    state = process.runner.state
    with own_faults("loading the cell's inputs"):
        state.enter(process.runner.settings, request.own_settings)
        cell_scope.enter(payloads)
        if request.generators is not None:  # Only now, as loading a value may draw.
            state.set_generators(request.generators)
    outcome = Outcome(process.runner.allocation.node, not_loaded=cell_scope.not_loaded)
    earlier = leftovers.running(shell.user_ns)
    note = _execute(request, shell, outcome)
    # Figures are drawn and closed before they are pickled, or the notebook would show them again.
    with shell.holding_displays(outcome.afterwards):
        shell.events.trigger("post_execute")
    with own_faults("packing the cell's results"):
        if request.limit is None:
            outcome.changed = cell_scope.undo()
        else:
            cell_scope.name_classes()
            outcome.settings = state.changes()
            outcome.generators = state.generators() if request.returns_generators else {}
            home = _pack(cell_scope, outcome, home)
    outcome.warnings += leftovers.settle(shell.user_ns, earlier, keeps_variables=home is not Home.PLAIN)
    if home is Home.KEPT:
        runner = process.runner
        outcome.kept = KeptWorker(runner.client.id, runner.allocation.gpus, system.has_loaded_cuda())
        runner.client.send(m.Keep(request.keep_for))
    return Noted(outcome, note)


def _pack(cell_scope: scope.CellScope, outcome: Outcome, home: Home) -> Home:
    try:
        packer = ResultPacker(cell_scope, outcome, home)
        packer.pack(_put)
        return packer.home
    except BaseException:
        cell_scope.undo()  # The notebook hears of no new binding, so a workspace must not keep any.
        raise


def _put(pickled: Pickled) -> Any:
    return process.runner.client.put(pickling.dumps(pickled), "a cell's result")


def _execute(request: CellRequest, shell: Any, outcome: Outcome) -> str:
    """Returns the text of the cell's traceback, if it has one."""
    runner, history = process.runner, shell.own_names["Out"]
    numbered = [name for name in shell.user_ns if name[:1] == "_" and name[1:].isdecimal()]
    history.update((int(name[1:]), shell.user_ns[name]) for name in numbered)
    try:
        try:
            _evaluate(request, shell, outcome)
        finally:
            # What it has assigned is worth more than a quick stop.
            task, runner.interrupts.running = runner.interrupts.running, ""
            outcome.was_interrupted = task in runner.interrupts.wanted
    except BaseException as error:
        runner.name_missing_module(error)
        outcome.error = exceptions.pack(error)
        return exceptions.describe(error)
    finally:
        history.clear()
    return ""


def _evaluate(request: CellRequest, shell: Any, outcome: Outcome) -> None:
    shell.events.trigger("pre_execute")
    tree = parse_cell(request.code, request.filename, request.flags)
    parts = compile_cell(tree, request.filename, request.flags)
    if any(part.co_flags & inspect.CO_COROUTINE for part in parts):
        value = process.runner.run_coroutine(_await_parts(parts, shell.user_ns))
    else:
        for part in parts:
            value = eval(part, shell.user_ns)
    if value is not None and request.result_name:
        shell.user_ns[request.result_name] = value
        outcome.shown = shell.display_formatter.format(value)


async def _await_parts(parts: list[CodeType], namespace: dict[str, Any]) -> Any:
    """All of a cell that awaits anything runs in the event loop."""
    value = None
    for part in parts:
        value = eval(part, namespace)
        if part.co_flags & inspect.CO_COROUTINE:
            value = await value
    return value
