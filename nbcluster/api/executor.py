"""The cluster as a `concurrent.futures.Executor`."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from nbcluster.api import session
from nbcluster.api.functions import RemoteFunction
from nbcluster.client.refs import Ref, Slot
from nbcluster.errors import SerializationError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import parse_request
from nbcluster.protocol.views import Resources

P = ParamSpec("P")
T = TypeVar("T")


class _Future(concurrent.futures.Future[T]):
    """Only the head knows whether a task has started, so `running` and `cancel` ask it."""

    def __init__(self, ref: Ref[T]) -> None:
        super().__init__()
        self._ref: Ref[T] | None = ref

    def running(self) -> bool:
        ref = self._ref
        return (
            ref is not None and not self.done() and (ref.done() or ref._client.why(ref.id).state != "waiting")
        )

    def cancel(self) -> bool:
        if (ref := self._ref) and not self.done():
            if not ref._client.ended:
                ref._client.send(m.Cancel(ref.id, "unless running"))
                ref._client.ask("nothing", "", type(None))
            if not (ref._slot.value and ref._slot.value.error == m.CANCELLED):
                return False
        return super().cancel()

    def _lend_until_done(self, timeout: float | None) -> float | None:
        ref = self._ref
        return 0 if ref and not ref._client.wait([ref], 1, timeout) else None

    def result(self, timeout: float | None = None) -> T:
        return super().result(self._lend_until_done(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._lend_until_done(timeout))

    def _finish(self) -> None:
        ref = self._ref
        assert ref and ref._slot.value
        if ref._slot.value.error == m.CANCELLED:
            super().cancel()
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(ref.result())
            except BaseException as error:
                self.set_exception(error)
        self._ref = None


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` whose calls are tasks. It takes a task's options.

        with nbc.Executor(cpus=1) as pool:
            results = list(pool.map(fit, seeds))

    Shutting it down leaves the cluster running.
    """

    def __init__(self, **options: Any) -> None:
        self._cpus = parse_request(options).cpus or UNIT
        self._options = options
        self._lock = threading.Lock()
        self._closed = False
        self._open: dict[Slot, _Future[Any]] = {}
        self._settled: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: RemoteFunction[Any] | None = None

    @property
    def _max_workers(self) -> int:
        """Dask reads this to know how many calls to keep in flight."""
        return max(
            1, int(session.client().ask("resources", "", Resources).total["cpus"] * UNIT // self._cpus)
        )

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            function = fn._function if isinstance(fn, RemoteFunction) else fn
            if self._last is None or self._last._function is not function:
                self._last = RemoteFunction(function, self._options)
            try:
                ref = self._last.remote(*args, **kwargs)
            except SerializationError as error:
                failed: concurrent.futures.Future[T] = concurrent.futures.Future()
                failed.set_exception(error)
                return failed
            future = self._open[ref._slot] = _Future(ref)
            ref._client.holds.subscribe([ref._slot], self._settled.put)
            if self._thread is None:
                self._thread = threading.Thread(target=self._deliver, name="nbcluster-executor", daemon=True)
                self._thread.start()
        return future

    def _deliver(self) -> None:
        """Loads results and runs users' callbacks, which the client's thread must not. It ends when idle."""
        while True:
            slot = self._settled.get()
            self._open[slot]._finish()
            with self._lock:
                del self._open[slot]
                if not self._open:
                    self._thread = None
                    return

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
            futures, thread = list(self._open.values()), self._thread
        for future in reversed(futures) if cancel_futures else ():
            future.cancel()
        if wait and thread and thread is not threading.current_thread():
            for future in futures:
                future._lend_until_done(None)
            thread.join()
