"""The cluster as a `concurrent.futures.Executor`."""

import concurrent.futures
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from nbcluster.api import session
from nbcluster.api.functions import RemoteFunction, for_futures
from nbcluster.client.refs import Ref, client_of, value_of, when_settled
from nbcluster.errors import ClusterLostError, SerializationError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import parse_request
from nbcluster.protocol.states import Status

P = ParamSpec("P")
T = TypeVar("T")


class _Future(concurrent.futures.Future[T]):
    """Only the head knows whether a task has started, so `running` and `cancel` ask it."""

    def __init__(self, ref: Ref[T]) -> None:
        super().__init__()
        self._ref: Ref[T] | None = ref

    def running(self) -> bool:
        ref = self._ref
        return ref is not None and not self.done() and not _is_waiting(ref) and not _is_cancelled(ref)

    def cancel(self) -> bool:
        if (ref := self._ref) and not self.done():
            while not ref.done():
                client_of(ref).send(m.Cancel(ref.id, "unless running"))
                if not _is_waiting(ref):
                    break
                time.sleep(0.005)  # It was sent ahead to a worker, which will soon start it or give it back.
            if not _is_cancelled(ref):
                return False
        return super().cancel()

    def _lend_until_settled(self, timeout: float | None) -> float | None:
        """Returns what is left of the timeout."""
        began = time.monotonic()
        if ref := self._ref:
            client_of(ref).wait([ref], 1, timeout)
        return None if timeout is None else max(0, began + timeout - time.monotonic())

    def result(self, timeout: float | None = None) -> T:
        return super().result(self._lend_until_settled(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._lend_until_settled(timeout))

    def _finish(self) -> None:
        ref = self._ref
        assert ref
        if _is_cancelled(ref):
            super().cancel()
        if self.set_running_or_notify_cancel():
            try:
                result = ref.result()
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(result)
        self._ref = None


def _is_waiting(ref: Ref[Any]) -> bool:
    try:
        return not ref.done() and client_of(ref).why(ref.id).state is Status.WAITING
    except ClusterLostError:
        return False


def _is_cancelled(ref: Ref[Any]) -> bool:
    value = value_of(ref)
    return value is not None and value.error == m.CANCELLED


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` whose calls are tasks. It takes a task's options.

        with nbc.Executor(cpus=1) as pool:
            results = list(pool.map(fit, seeds))

    A remote function keeps its own options, except those given here. Shutting an executor down leaves the
    cluster running, and a program does not end before its futures are done.
    """

    def __init__(self, **options: Any) -> None:
        self._cpus = parse_request(options).cpus or UNIT
        self._options = options
        self._lock = threading.Lock()
        self._closed = False
        self._open: dict[_Future[Any], None] = {}
        self._settled: queue.SimpleQueue[_Future[Any]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: tuple[object, RemoteFunction[Any]] | None = None

    @property
    def _max_workers(self) -> int:
        """Dask reads this to know how many calls to keep in flight."""
        return max(1, int(session.client().ask(m.GetResources()).total["cpus"] * UNIT // self._cpus))

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._last is None or self._last[0] is not fn:
                self._last = fn, for_futures(fn, self._options)
            try:
                ref = self._last[1].remote(*args, **kwargs)
            except SerializationError as error:
                failed: concurrent.futures.Future[T] = concurrent.futures.Future()
                failed.set_exception(error)
                return failed
            # In this order, an interrupt at any line leaves nothing that is waited for and never comes.
            future = _Future(ref)
            when_settled(ref, lambda: self._settled.put(future))
            self._open[future] = None
            if self._thread is None:
                thread = threading.Thread(target=self._deliver, name="nbcluster-executor", daemon=False)
                thread.start()
                self._thread = thread
        return future

    def _deliver(self) -> None:
        """Loads results and runs users' callbacks, which the client's thread must not. It ends when idle."""
        while True:
            future = None
            # A future logs a callback's Exception. Anything else would strand all the other futures.
            with contextlib.suppress(queue.Empty, SystemExit, KeyboardInterrupt):
                future = self._settled.get(timeout=1)
                future._finish()
            with self._lock:
                if future:
                    self._open.pop(future, None)
                if not self._open:
                    self._thread = None
                    return

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed, self._last = True, None
            futures, thread = list(self._open), self._thread
        for future in reversed(futures) if cancel_futures else ():
            future.cancel()
        if wait and thread and thread is not threading.current_thread():
            for future in futures:
                future._lend_until_settled(None)
            thread.join()
