"""Running a notebook's cell: once, or as one of many in a workspace or a kept worker."""

import functools
import gc
import inspect
import linecache
import os
import sys
import time
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

from nbcluster import system
from nbcluster.cells import data_parallel, foreign, pickled_variables, scope, syncing
from nbcluster.cells.analysis.compiling import compile_cell, parse_cell
from nbcluster.cells.faults import own_faults
from nbcluster.cells.inputs import InputCache
from nbcluster.cells.messages import CellRequest, Export, KeptWorker, Outcome, Retained, is_variable
from nbcluster.cells.objects.replica import Lenders
from nbcluster.cells.pickled_variables import PickledVariables
from nbcluster.cells.results import Home, ResultPacker
from nbcluster.errors import ClusterError, ObjectLostError, SerializationError
from nbcluster.node import hardware
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed
from nbcluster.values import exceptions, pickling
from nbcluster.values.mirror import Mirror
from nbcluster.values.pickling import Pickled
from nbcluster.worker import leftovers, process
from nbcluster.worker.interrupts import Aborted
from nbcluster.worker.runner import Noted

if TYPE_CHECKING:
    from nbcluster.worker.profiling import Recorder


def _shell() -> Any:
    with process.runner.interrupts.shielded():  # Half an import would spoil this worker for later cells.
        # Imported late, as the notebook imports this module too, only to name its functions.
        from nbcluster.worker import shell

        return shell.start(process.runner)


@functools.cache
def _warm_budget() -> int:
    """The bytes of inputs that one worker keeps. A node's workers together keep a quarter of its memory."""
    return min(hardware.memory_limits().values()) // (4 * min(hardware.cpu_limits().values()))


def run_once(request: CellRequest, *payloads: Pickled) -> Noted:
    with process.runner.post_mortems.cell_is_running():
        return _run_plain(request, payloads)


def _run_plain(request: CellRequest, payloads: tuple[Pickled, ...]) -> Noted:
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
        if request.warm_for and not runner.gpus.has_failed:
            runner.gpus.mirror.keep_device_side()
        cache.retain(cache.by_key.keys() - spoiled - set(noted.value.changed))
        # Any other may have been changed through a module that holds it, and any at all by a thread.
        cache.unchanged = () if leftovers.users_threads() else [given.key for given in request.inputs]
        cache.trim(_warm_budget())
        runner.warm_inputs = cache
    finally:
        is_warm = runner.gpus.stay_warm(request.warm_for)
        if not runner.kept:
            for filename in request.sources:
                linecache.cache.pop(filename, None)
            _forget_variables(shell)
    noted.value.warm_worker = runner.client.id if is_warm else ""
    return noted


def _forget_variables(shell: Any) -> None:
    scope.retain(shell.user_ns, shell.own_names, [])
    process.runner.gpus.mirror.drop_host_side()
    process.runner.gpus.free_garbage()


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
            runner.gpus.mirror.drop_host_side()
        self.cache = cache or InputCache(self._namespace)
        self._last_ending: list[tuple[str, dict[str, Any]]] = []
        runner.namespace = self._namespace

    def run(self, request: CellRequest, *payloads: Pickled) -> Noted:
        if process.runner.gpus.has_failed:
            raise ClusterError("This cell was not run, as its workspace's GPU has failed. Run it again.")
        if process.runner.interrupts.is_abandoned:
            raise ClusterError("This cell was not run, as its workspace was killed. Run it again.")
        with process.runner.post_mortems.cell_is_running():
            noted = _run(request, payloads, self._shell, self.cache, Home.WORKSPACE)
        outcome = noted.value
        if request.retained is None:  # A new notebook attaches, and may never have seen how that cell ended.
            outcome.afterwards += self._last_ending
        else:
            shown = [("display_data", {"data": it[0], "metadata": it[1]}) for it in [outcome.shown] if it]
            error = [("stream", {"name": "stderr", "text": text}) for text in [noted.note] if text]
            self._last_ending = [*shown, *error, *outcome.afterwards]
        return noted

    def retain(self, retained: Retained, collect: bool) -> None:
        scope.retain(self._namespace, self._shell.own_names, retained.names)
        self.cache.retain(retained.keys)
        if collect:
            gc.collect()
            process.runner.gpus.free_garbage()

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
        with Mirror().in_use():  # Views take a second pass.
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
    state, gpus = process.runner.state, process.runner.gpus
    mirror = Mirror() if home is Home.WORKSPACE else gpus.mirror
    with own_faults("loading the cell's inputs"):
        state.enter(process.runner.settings, request.own_settings)
        with mirror.in_use():
            cell_scope.enter(payloads)
        gpus.drop_unused()
        shell.show_figures(state.clients_modules)
        if request.generators is not None:  # Only now, as loading a value may draw.
            state.set_generators(request.generators)
    outcome = Outcome(process.runner.allocation.node, not_loaded=cell_scope.not_loaded)
    outcome.has_gpu, outcome.worker = bool(process.runner.allocation.gpus), process.runner.client.id
    earlier = leftovers.running(shell.user_ns)
    files = process.runner.files
    recorder = _recorder(request, payloads) if request.profile else None
    salvage = functools.partial(_salvage, cell_scope, outcome, home, mirror, recorder, time.perf_counter())
    with files.noting_writes(request.id if request.is_one_of_many else "") as written:
        note = _execute(request, shell, outcome, home, salvage, recorder)
    outcome.written, outcome.is_in_a_mirror = sorted(written), files.origin is not None
    # Figures are drawn and closed before they are pickled, or the notebook would show them again.
    with shell.holding_displays(outcome.afterwards):
        shell.events.trigger("post_execute")
    home = _conclude(cell_scope, outcome, home, mirror)
    outcome.warnings += leftovers.settle(shell.user_ns, earlier, home)
    outcome.profile = recorder.results_packed() if recorder else None
    return Noted(outcome, note)


def _recorder(request: CellRequest, payloads: tuple[Pickled, ...]) -> "Recorder":
    loaded_at = time.perf_counter()
    with process.runner.interrupts.shielded():  # Half an import would spoil this worker for later cells.
        from nbcluster.worker.profiling import Recorder

    return Recorder(request, payloads, loaded_at)


def _salvage(
    cell_scope: scope.CellScope,
    outcome: Outcome,
    home: Home,
    mirror: Mirror,
    recorder: "Recorder | None",
    began: float,
    error: BaseException,
) -> None:
    """On another thread, as the main one does not leave the cell's code. The process is about to end."""
    runner = process.runner
    task_spec, run = runner.client.work.current()
    runner.client.send(m.Finished(run.id))
    outcome.was_interrupted = outcome.was_killed = True
    if recorder:
        recorder.code_ended(error)
    outcome.error = exceptions.pack(error)
    if home is Home.PLAIN:
        cell_scope.request.keep_for = 0
    result, failure = Noted(outcome, exceptions.describe(error)), None
    try:
        _conclude(cell_scope, outcome, home, mirror)
    except Exception as caught:
        failure = caught
    outcome.profile = recorder.results_packed() if recorder else None
    if failure or home is not Home.WORKSPACE:
        runner.spend("was killed, as its cell did not stop.")
    runner.finish(task_spec, run, began, result, failure)
    process.serve()  # The notebook fetches what a workspace holds, and then ends it.
    os._exit(0)


def _conclude(cell_scope: scope.CellScope, outcome: Outcome, home: Home, mirror: Mirror) -> Home:
    """Put the cell's results into its outcome. Returns what the process is from now on."""
    request, state = cell_scope.request, process.runner.state
    with own_faults("packing the cell's results"), mirror.in_use():
        if request.limit is None:
            outcome.changed = cell_scope.undo()
        else:
            if home is Home.PLAIN:
                data_parallel.settle(cell_scope.namespace, cell_scope.before, outcome)
            cell_scope.name_classes()
            outcome.settings = state.changes()
            outcome.generators = state.generators() if request.returns_generators else {}
            home = _pack(cell_scope, outcome, home)
    if home is Home.KEPT:
        runner = process.runner
        mirror.keep_host_side()
        outcome.kept = KeptWorker(runner.client.id, runner.allocation.gpus, system.has_loaded_cuda())
        runner.client.send(m.Keep(request.keep_for))
    return home


def _pack(cell_scope: scope.CellScope, outcome: Outcome, home: Home) -> Home:
    try:
        packer = ResultPacker(cell_scope, outcome, home)
        packer.pack(_put)
        packer.list_attributes(process.runner.state.clients_modules)
    except BaseException:
        cell_scope.undo()  # The notebook hears of no new binding, so a workspace must not keep any.
        raise
    if outcome.gpu_has_failed:
        outcome.warnings.append(_after_failure(packer.left_out, home))
    return packer.home


def _after_failure(left_out: set[str], home: Home) -> str:
    text = "After this error the process cannot use its GPU again, so "
    if home is Home.WORKSPACE:
        return text + "the workspace starts anew with its next cell. What lived only on its GPU is lost."
    text += "the next cell gets a new one."
    named = sorted(name for name in filter(is_variable, left_out) if not name.startswith("_"))
    if names := listed((f"`{name}`" for name in named), most=20):
        text += f" Whatever this cell did to {names} is lost, and any earlier value is intact."
    return text


def _put(pickled: Pickled) -> Any:
    client, mirror = process.runner.client, process.runner.gpus.mirror
    ref = client.put(pickling.dumps(pickled), "a cell's result")
    if mirror.on_host:
        mirror.point_to(pickled.buffers, ref.result().buffers)
    return ref


def _execute(
    request: CellRequest,
    shell: Any,
    outcome: Outcome,
    home: Home,
    salvage: Callable[[BaseException], None],
    recorder: "Recorder | None",
) -> str:
    """Returns the text of the cell's traceback, if it has one."""
    runner, history = process.runner, shell.own_names["Out"]
    numbered = [name for name in shell.user_ns if name[:1] == "_" and name[1:].isdecimal()]
    history.update((int(name[1:]), shell.user_ns[name]) for name in numbered)
    task_spec, run = runner.client.work.current()
    runner.start_clock(task_spec, run)
    try:
        try:
            with runner.stopping.cells_code(run.id, salvage), runner.peeks.into(run.id, shell.user_ns):
                _evaluate(request, shell, outcome, recorder)
        finally:
            # What it has assigned is worth more than a quick stop.
            runner.interrupts.running = ""
            runner.close_debugger()
            outcome.was_interrupted = run.id in runner.interrupts.wanted
            history.clear()
            gpu_failure = runner.gpus.check()
            outcome.gpu_has_failed = gpu_failure is not None
            if recorder:  # Only now, as the GPU's queued kernels are part of running.
                recorder.code_ended(sys.exc_info()[1])
            runner.client.send(m.Finished(run.id))
        if gpu_failure:  # Kernels run asynchronously, so the cell's own code may not have met it.
            raise gpu_failure
        if runner.stopping.past_limit(run.id) and runner.interrupts.has_raised_in(run.id):
            raise Aborted  # A bare `except` has hidden that it was cut short.
    except BaseException as caught:
        error = caught
        if type(caught) is Aborted:
            error = runner.stopping.past_limit(run.id) or KeyboardInterrupt()
            error.with_traceback(caught.__traceback__)
        runner.explain_what_is_missing(error)
        outcome.warnings += filter(None, [runner.explain_gpu_memory(error, shell.user_ns)])
        variables = None if home is Home.WORKSPACE else shell.user_ns.copy()
        outcome.error = exceptions.pack(error, here=runner.keep_frames(error, variables))
        return exceptions.describe(error)
    return ""


def _evaluate(request: CellRequest, shell: Any, outcome: Outcome, recorder: "Recorder | None") -> None:
    shell.events.trigger("pre_execute")
    tree = parse_cell(request.code, request.filename, request.flags)
    parts = compile_cell(recorder.prepare(tree) if recorder else tree, request.filename, request.flags)
    foreign.refuse_training(parts, shell.user_ns)
    process.runner.prepare_named(parts, shell.user_ns)
    if recorder:
        recorder.code_begins()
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
