"""Actors whose calls do not run on the main thread: those with `async def` methods, or `concurrency`."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from nbcluster.protocol import messages as m
from nbcluster.worker.channel import WorkerClient
from nbcluster.worker.interrupts import Interrupts
from nbcluster.worker.producing import Producer


class CallRunner(Protocol):
    """The steps of a call, which `Runner` provides. An executor decides only where they run."""

    client: WorkerClient
    interrupts: Interrupts

    def run(self, task_spec: m.TaskSpec, run: m.Run) -> None: ...

    def load(self, task_spec: m.TaskSpec, run: m.Run) -> tuple[Callable[..., Any], Any, dict[str, Any]]: ...

    def producer(self, task_spec: m.TaskSpec, run: m.Run) -> Producer: ...

    def finish(
        self, task_spec: m.TaskSpec, run: m.Run, began: float, result: Any, error: BaseException | None
    ) -> None: ...


class _Executor:
    def __init__(self, runner: CallRunner, count: int) -> None:
        self._runner = runner
        self._free_slots = threading.Semaphore(
            count - 1
        )  # The actor's constructor is running, and holds one.

    def wait_for_room(self) -> None:
        self._free_slots.acquire()


class ThreadExecutor(_Executor):
    def __init__(self, runner: CallRunner, count: int) -> None:
        super().__init__(runner, count)
        self._pool = ThreadPoolExecutor(count, "nbcluster-call")

    def run(self, task_spec: m.TaskSpec, run: m.Run) -> None:
        self._pool.submit(self._call, task_spec, run)

    def _call(self, task_spec: m.TaskSpec, run: m.Run) -> None:
        self._runner.client.work.in_context.set((task_spec, run))
        try:
            self._runner.run(task_spec, run)
        finally:
            self._free_slots.release()


class AsyncExecutor(_Executor):
    """All methods run on one event loop. It runs between calls too, for the tasks that calls have started."""

    def __init__(self, runner: CallRunner, count: int) -> None:
        super().__init__(runner, count)
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        runner.client.calls_on_loop = lambda: len(self._tasks) * (asyncio.get_running_loop() is self._loop)
        threading.Thread(target=self._loop.run_forever, name="nbcluster-loop", daemon=True).start()

    def run(self, task_spec: m.TaskSpec, run: m.Run) -> None:
        self._loop.call_soon_threadsafe(self._start, task_spec, run)

    def _start(self, task_spec: m.TaskSpec, run: m.Run) -> None:
        task = self._loop.create_task(self._call(task_spec, run))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _call(self, task_spec: m.TaskSpec, run: m.Run) -> None:
        runner, task = self._runner, asyncio.current_task()
        assert task
        runner.client.work.in_context.set((task_spec, run))
        runner.interrupts.cancellers[run.id] = lambda: self._loop.call_soon_threadsafe(task.cancel)
        began = time.perf_counter()
        result: Any = None
        error = None
        try:
            if run.id in runner.interrupts.wanted:
                raise asyncio.CancelledError
            function, args, kwargs = runner.load(task_spec, run)
            result = function(*args, **kwargs)
            if task_spec.streams:
                result = runner.producer(task_spec, run).run_async(result)
            if inspect.iscoroutine(result):
                result = await result
        except BaseException as caught:
            error = caught
        del runner.interrupts.cancellers[run.id]
        runner.finish(task_spec, run, began, result, error)
        self._free_slots.release()


def for_actor(runner: CallRunner, task_spec: m.TaskSpec) -> ThreadExecutor | AsyncExecutor:
    kind = AsyncExecutor if task_spec.request.asynchronous else ThreadExecutor
    return kind(runner, task_spec.request.concurrency or 1)
