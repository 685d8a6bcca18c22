"""Running one assignment: loading its function and inputs, calling it, and sending what came of it."""

import os
import pickle
import sys
import threading
import time
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from nbcluster import system
from nbcluster.api import eager_map, returns
from nbcluster.client import refs, shipping
from nbcluster.client.reporting import reporter
from nbcluster.errors import ClusterError
from nbcluster.process_state import environment
from nbcluster.process_state.encoding import State
from nbcluster.protocol import messages as m
from nbcluster.protocol.peers import Origin
from nbcluster.values import classes, devices, pickling
from nbcluster.values.importer import Importer
from nbcluster.values.runtime_env import RuntimeEnv
from nbcluster.worker import inputs, named_paths, packing
from nbcluster.worker.asking import Asking
from nbcluster.worker.channel import WorkerClient
from nbcluster.worker.files import Files
from nbcluster.worker.gpu import Gpus
from nbcluster.worker.interrupts import Interrupts
from nbcluster.worker.packages import Packages
from nbcluster.worker.peeks import Peeks
from nbcluster.worker.post_mortem import PostMortems
from nbcluster.worker.producing import Producer
from nbcluster.worker.state import WorkerState
from nbcluster.worker.stopping import Stopping
from nbcluster.worker.streams import OutputPipe

if TYPE_CHECKING:
    from nbcluster.values.exceptions import Whereabouts
    from nbcluster.worker.debugger import Debugger

_CACHED = 64
_LARGEST_RECIPE = 100_000
_NODE_ATTRIBUTE = "_nbcluster_node"
_NONE = m.Value(pickle.dumps(None))
_decode_task_spec = msgspec.msgpack.Decoder(m.TaskSpec).decode


def _recipe(task_spec: m.TaskSpec, run: m.Run) -> tuple[bytes, tuple[str, ...]]:
    """A task that may be retried may be repeated. This holds none of its inputs, which may be large."""
    if task_spec.kind != "task" or not task_spec.request.retries:
        return b"", ()
    whole = {dep: value for dep, value in run.deps if value and not (value.refs or value.withheld)}
    deps = tuple((dep, whole.get(dep)) for dep, _ in run.deps)
    recipe = m.encode((task_spec, msgspec.structs.replace(run, deps=deps)))
    needs = {*run.args.refs, *(task_spec.function.refs if task_spec.function else ())} - whole.keys()
    return (recipe, tuple(needs)) if len(recipe) <= _LARGEST_RECIPE else (b"", ())


class Noted:
    """A result that counts as a failure in listings: a cell's outcome that holds an exception."""

    def __init__(self, value: Any, note: str) -> None:
        self.value, self.note = value, note


class Runner:
    def __init__(self, client: WorkerClient, interrupts: Interrupts, output_pipe: OutputPipe) -> None:
        self.client, self.interrupts, self.output_pipe = client, interrupts, output_pipe
        self.allocation = m.Allocation("", (), (), {})
        self.namespace: dict[str, Any] | None = None
        """The variables of a workspace, or of a kept worker."""
        self.kept: Any = None
        """While it is a kept worker, the `Workspace` that has its values."""
        self.function: Any = None
        """The function or method that is running, or in an actor the last that did. None in a cell."""
        self.warm_inputs: Any = None
        """What earlier cells loaded, kept for the next. Other work and edited modules end that."""
        self.state = WorkerState()
        self.gpus = Gpus(client)
        self.files = Files(client)
        self.packages = Packages(client)
        self.asking = Asking(client, output_pipe)
        self.stopping = Stopping(interrupts, output_pipe)
        self.peeks = Peeks(client, lambda: self.namespace)
        self.post_mortems = PostMortems(client, self.gpus)
        client.on_cool, client.on_interrupt = self.gpus.cool, self.stopping.watch
        self._has_debugged = False
        self.is_spent = False
        """It must take no more work."""
        self._runtime_env: tuple[refs.Ref[Any], RuntimeEnv] | None = None
        self._last_function = ""
        self._last_result = "", _NONE
        self._importer = Importer()
        self._flush_c = system.c_flusher()
        self._allocation_bytes = b""
        self._task_specs: dict[str, m.TaskSpec] = {}
        self._functions: dict[bytes, Any] = {}
        self._actor: Any = None
        self._limited = False
        """Whether each call on its actor has a time limit."""
        self.restarts = 0
        self.taken_at = 0.0
        """When it began to load the latest work."""
        self._executor: Any = None
        self._loop: Any = None

    def take(self, assignment: m.Assignment) -> None:
        """On the main thread, for each assignment in order."""
        run = assignment.run
        task_spec = self._task_specs.get(run.task_spec)
        if task_spec is None:
            if len(self._task_specs) >= _CACHED:
                self._task_specs.clear()
            task_spec = self._task_specs[run.task_spec] = _decode_task_spec(assignment.task_spec)
        if assignment.allocation != self._allocation_bytes:
            self._apply_allocation(assignment.allocation)
        self.client.work.latest = task_spec, run
        self.output_pipe.address(task_spec.tag)
        if task_spec.kind in ("actor", "workspace"):
            self.restarts, self._limited = run.attempt, bool(task_spec.request.time_limit)
            self.interrupts.spares_imports = False  # An actor that is slow to stop may lose its state.
        if task_spec.kind == "actor" and (
            task_spec.request.asynchronous or task_spec.request.concurrency > 1
        ):
            from nbcluster.worker import executors

            self._executor = executors.for_actor(self, task_spec)
            self.client.sequential = task_spec.request.concurrency <= 1
        if self._executor:
            self._executor.run(task_spec, run)
        else:
            self.run(task_spec, run)

    def wait_for_room(self) -> None:
        """The node cannot take back an assignment that was read, so none is read before it can start."""
        if self._executor:
            self._executor.wait_for_room()

    def retire(self) -> None:
        """Let go of users' objects, so that their files are closed before the process ends."""
        self._actor = self.function = self.kept = None
        self.post_mortems.failures.clear()
        if self.namespace:
            self.namespace.clear()

    def _apply_allocation(self, allocation: bytes) -> None:
        self._allocation_bytes = allocation
        self.allocation = msgspec.msgpack.decode(allocation, type=m.Allocation)
        environment.grant(self.allocation.env)
        self.packages.node, self.packages.has_gpus = self.allocation.node, self.allocation.node_has_gpus
        self.state.granted = self.allocation.env
        devices.granted = tuple(map(self.allocation.visible_gpus.index, self.allocation.gpus))

    def run(self, task_spec: m.TaskSpec, run: m.Run) -> None:
        interrupts = self.interrupts
        main = not self._executor
        began = self.taken_at = time.perf_counter()
        try:
            try:
                if main:
                    interrupts.running = run.id
                if run.id in interrupts.wanted:
                    raise KeyboardInterrupt
                function, args, kwargs = self.load(task_spec, run)
                began = time.perf_counter()
                result = function(*args, **kwargs)
                if task_spec.streams:
                    result = self._produce(task_spec, run, result)
                elif type(result) is types.CoroutineType:
                    result = self.run_coroutine(result)
            finally:
                if main:
                    interrupts.running = ""
        except BaseException as error:
            self.finish(task_spec, run, began, None, error)
        else:
            self.finish(task_spec, run, began, result, None)

    def producer(self, task_spec: m.TaskSpec, run: m.Run) -> Producer:
        return Producer(self.client, self.interrupts, task_spec, run, lambda: self._hand_over(task_spec))

    def _produce(self, task_spec: m.TaskSpec, run: m.Run, generator: Any) -> Any:
        producer = self.producer(task_spec, run)
        if type(generator) is types.AsyncGeneratorType:
            return self.run_coroutine(producer.run_async(generator))
        return producer.run(generator)

    def _hand_over(self, task_spec: m.TaskSpec) -> None:
        """What the work has printed and written goes ahead of a value, which may speak of it."""
        self.output_pipe.drain()
        if reporter.unsent:
            reporter.flush()
        self._flush_c(None)
        if self.files.origin:
            self.files.leave(task_spec.tag, may_map=task_spec.kind == "cell" and bool(self.namespace))

    def event_loop(self) -> Any:
        """The main thread's. It runs only while work awaits something."""
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        return self._loop

    def run_coroutine(self, coroutine: Any) -> Any:
        import asyncio

        if threading.current_thread() is not threading.main_thread():
            return asyncio.run(coroutine)
        task = self.event_loop().create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if not task.done():  # It was interrupted while it waited.
                task.cancel()
                self._loop.run_until_complete(asyncio.wait([task], timeout=1))

    def load(self, task_spec: m.TaskSpec, run: m.Run) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        client = self.client
        if run.deps:
            inputs.hand_on(run, *self._last_result)
        if self.post_mortems.failures and (task_spec.kind == "cell" or self.namespace is None):
            self.post_mortems.make_way()
        if task_spec.kind != "cell" or task_spec.request.memory:
            self.warm_inputs = None
        if task_spec.kind != "cell":
            self.gpus.cool()
        if task_spec.runtime_env:
            self._enter(task_spec, run)
        elif task_spec.kind == "call" and self.namespace is None:
            self.files.enter(task_spec, run)
        refreshing = classes.refresh.set(not task_spec.actor)
        try:
            function, args, kwargs, holes = shipping.load(client, run.args, "An argument")
            if task_spec.actor:
                function = getattr(self._actor, task_spec.method)
            elif function is None:
                function = self._function(task_spec)
        finally:
            classes.refresh.reset(refreshing)
        if holes:
            goes_back = task_spec.kind == "task" and run.id == client.work.current()[1].id
            values = inputs.load(client, run, list(holes.values()), goes_back)
            for place, value in zip(holes, values, strict=True):
                (args if isinstance(place, int) else kwargs)[place] = value
        if task_spec.kind != "cell" and self.namespace is None:
            self.prepare_named((function, args, kwargs), {})
            if task_spec.kind != "workspace":  # Starting one, or fetching from it, is not the user's time.
                self.start_clock(task_spec, run)
            self.function = function
        if task_spec.kind == "task":
            client.work.arguments = args
        return function, args, kwargs or {}

    def prepare_named(self, roots: Sequence[Any], namespace: dict[str, Any]) -> None:
        """Get the files that the work names. A script among them gets its own files, and its packages."""
        if self.files.origin or self.packages.is_built:
            words = self.files.bring_named(named_paths.strings_in(roots, namespace))
            texts, imports = named_paths.in_scripts(words)
            self.files.bring_named(texts)
            self.packages.install(imports)

    def start_clock(self, task_spec: m.TaskSpec, run: m.Run) -> None:
        """User code begins."""
        if task_spec.request.time_limit or self._limited:
            self.client.send(m.Started(run.id, is_cell=task_spec.kind == "cell"))

    def open_debugger(self) -> "Debugger":
        """For running work, once the user is there to use it."""
        console = self.asking.ask("attention").console
        assert console
        with self.interrupts.shielded():
            from nbcluster.worker.debugger import Debugger
        self._has_debugged = True
        return Debugger(self.client.work, console)

    def close_debugger(self) -> None:
        """User code has ended, perhaps while the user was stepping through it."""
        if self._has_debugged:
            sys.settrace(None)
            self.client.work.console_tag.set("")

    def _function(self, task_spec: m.TaskSpec) -> Any:
        value = task_spec.function
        assert value
        key = value.data or value.segment.encode()
        function = self._functions.get(key)
        if function is None:
            function = pickling.loads(shipping.unpack(self.client, value), f"The function {task_spec.name}")
            if task_spec.constant:
                if len(self._functions) >= _CACHED:
                    self._functions.clear()
                self._functions[key] = function
        return function

    def _enter(self, task_spec: m.TaskSpec, run: m.Run) -> None:
        if self._runtime_env is None or self._runtime_env[0].id != task_spec.runtime_env:
            ref = refs.restore(task_spec.runtime_env, "process state")
            self._runtime_env = ref, self._take_runtime_env(ref)
        if task_spec.request.packages:
            self.packages.add(task_spec.request.packages)
        if self.files.origin:
            self.files.enter(task_spec, run)
        name = task_spec.name if task_spec.kind == "task" else ""
        is_again, self._last_function = bool(name) and name == self._last_function, name
        if task_spec.kind != "cell":  # A cell knows what its workspace is to keep.
            self.state.enter(self.settings, keep_caches=is_again)
            self.state.unseed()

    @property
    def settings(self) -> State:
        """Those of the client, for the work that is running."""
        return self._runtime_env[1].settings if self._runtime_env else {}

    def _take_runtime_env(self, ref: refs.Ref[Any]) -> RuntimeEnv:
        client = self.client
        client.wait([ref], 1, None, lend=False)
        runtime_env: RuntimeEnv = ref.result()
        self.state.clients_modules = set(runtime_env.imported.split())
        origin = client.clients_origin = msgspec.msgpack.decode(runtime_env.origin, type=Origin)
        self.packages.follow(origin)
        self._importer.prefix = self.files.open(origin)
        if client.local_modules is None or client.local_modules.id != runtime_env.sources.id:
            client.wait([runtime_env.sources], 1, None, lend=False)
            self._functions.clear()
            self.warm_inputs = None
            self._importer.apply(runtime_env.sources.result(), self.namespace)
            client.local_modules = runtime_env.sources
        return runtime_env

    def finish(
        self, task_spec: m.TaskSpec, run: m.Run, began: float, result: Any, error: BaseException | None
    ) -> None:
        seconds = time.perf_counter() - began
        if os.getpid() != self.client.pid:
            os._exit(0)  # User code forked, and the child came back here.
        self.close_debugger()
        pickled = None
        gpu_failure = self.gpus.check() if devices.granted and task_spec.kind != "cell" else None
        if task_spec.request.time_limit or self._limited or self.files.origin:
            self.client.send(m.Finished(run.id))
        if not task_spec.actor:
            self.function = self.client.work.arguments = None
            eager_map.forget()
        if error is None and task_spec.kind in ("actor", "workspace"):
            self._actor, value = result, _NONE
        elif error is None and task_spec.num_returns == 1 and packing.is_small_atom(result):
            value = m.Value(pickle.dumps(result, 5))
        elif error is None:
            try:
                note = ""
                if type(result) is Noted:
                    result, note = result.value, result.note
                if task_spec.num_returns > 1:
                    result = returns.split(result, task_spec.num_returns, task_spec.name)
                value, pickled = packing.pack(
                    self.client, result, f"The result of {task_spec.name}", "result"
                )
                value.note = note
            except BaseException as failure:
                error = gpu_failure or failure
        if error is not None:
            try:
                value, pickled = self._failure(task_spec, run, error)
            except BaseException:  # Describing an exception runs its own methods, which may raise.
                text = f"{task_spec.name} raised a {type(error).__name__} that cannot be described."
                value = m.failure("ClusterError", text)
        self._hand_over(task_spec)
        if self.gpus.has_failed and self._actor is None:  # An actor's owner decides what is to be saved.
            self.spend("was stopped, as its GPU had failed.")
        self._last_result = run.id, value
        self.client.send(m.Done(run.lease, run.id, value, seconds))
        del pickled  # This kept the Refs in the result alive until the message was sent.

    def spend(self, reason: str) -> None:
        self.is_spent = True
        self.client.send(m.LastResult(reason))

    def keep_frames(self, error: BaseException, variables: dict[str, Any] | None = None) -> "Whereabouts":
        """`variables` are a plain cell's."""
        from nbcluster.values.exceptions import Whereabouts

        task_spec, run = self.client.work.current()
        number = self.post_mortems.keep(error, variables, has_gpus=bool(self.allocation.gpus))
        recipe, needs = _recipe(task_spec, run) if number is not None else (b"", ())
        return Whereabouts(self.client.id, number, task_spec.name, task_spec.kind, recipe, needs)

    def _failure(self, task_spec: m.TaskSpec, run: m.Run, error: BaseException) -> tuple[m.Value, Any]:
        from nbcluster.values import exceptions

        if isinstance(error, inputs.InputLost):
            return error.outcome, None
        if run.id in self.interrupts.wanted and not isinstance(error, Exception):
            return m.failure(m.CANCELLED, f"{task_spec.name} was interrupted, and returned nothing."), None
        if not isinstance(error, Exception):
            # Raised as it is, it would end or interrupt the caller's own program.
            what = (
                f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else f"raised {error!r}"
            )
            error = ClusterError(
                f"{task_spec.name} {what}. Return or raise an Exception instead."
            ).with_traceback(error.__traceback__)
        self.explain_what_is_missing(error)
        if text := self.explain_gpu_memory(error):
            print(f"nbcluster: {text}", file=sys.stderr)
        note = exceptions.describe(error)
        try:
            pickled = pickling.dumps(exceptions.pack(error, here=self.keep_frames(error)))
            value = shipping.pack(self.client, pickled)
        except Exception:
            return m.failure("ClusterError", note), None
        value.error, value.note = m.RAISED, note
        return value, pickled

    def explain_gpu_memory(self, error: BaseException, variables: dict[str, Any] | None = None) -> str:
        """Empty unless a GPU has run out of it."""
        if not devices.granted:
            return ""
        from nbcluster.worker import gpu_memory

        if not gpu_memory.has_run_out(error):
            return ""
        if variables is None:
            attributes = getattr(self._actor, "__dict__", {})
            variables = self.namespace or {f"self.{name}": each for name, each in attributes.items()}
        task_spec, _ = self.client.work.current()
        return gpu_memory.describe(self.client, self.allocation, task_spec.actor, variables)

    def explain_what_is_missing(self, error: BaseException) -> None:
        """A module or a file. An error from a nested task has been explained where it was raised."""
        if _NODE_ATTRIBUTE in vars(error):
            return
        node = self.allocation.node
        if isinstance(error, ModuleNotFoundError):
            advice = self.packages.advice(error.name or "")
            error.msg = f"{error} (on node {node}, whose Python is {sys.executable}; {advice})"
            error.args = (error.msg,)
        elif not (text := self.files.explain(error)):
            return
        elif isinstance(error, OSError) and error.strerror and error.filename:
            error.strerror = f"{error.strerror} ({text})"
            error.args = (error.errno, error.strerror)
        else:
            print(f"nbcluster: {text}", file=sys.stderr)
        vars(error)[_NODE_ATTRIBUTE] = node
