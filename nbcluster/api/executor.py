"""The cluster as a `concurrent.futures.Executor`."""

import concurrent.futures
import contextlib
import functools
import inspect
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, ParamSpec, TypeVar

from nbcluster.api import each_node, session
from nbcluster.api.functions import RemoteFunction
from nbcluster.api.futures import chunking
from nbcluster.api.futures.future import Future
from nbcluster.api.futures.workers import Actors, Tasks
from nbcluster.client.refs import Ref, cancel_all, client_of, when_settled
from nbcluster.errors import SerializationError
from nbcluster.protocol.amounts import parse_count
from nbcluster.protocol.request import parse_request

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` whose calls are tasks. Its other keywords are a task's options.

        with nbc.Executor(cpus=1) as pool:
            results = list(pool.map(fit, seeds))

    `max_workers` caps how many calls run at once. With an `initializer`, calls run in workers of its own,
    which keep their resources until it is shut down. Otherwise a remote function keeps its own options,
    except those given here. Shutting an executor down leaves the cluster running, and a program does not end
    before its futures are done.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., Any] | None = None,
        initargs: Iterable[Any] = (),
        **options: Any,
    ) -> None:
        self._request = parse_request(options)
        self._most = None if max_workers is None else parse_count("max_workers", max_workers, least=1)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._lock = threading.RLock()
        self._closed = False
        self._queued: OrderedDict[Future[Any], None] = OrderedDict()
        self._sent: dict[Future[Any], None] = {}
        self._settled: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._workers: Tasks | Actors = Tasks(self._most, options)
        if initializer:
            wake = functools.partial(self._settled.put, None)
            self._workers = Actors(self._most, options, initializer, tuple(initargs), wake)

    @property
    def _max_workers(self) -> int:
        """Dask reads this to know how many calls to keep in flight."""
        return self._most or each_node.capacity(session.client(), self._request)

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            client = session.client()
            try:
                call = self._workers.prepare(client, fn, args, kwargs)
            except SerializationError as error:
                failed: concurrent.futures.Future[T] = concurrent.futures.Future()
                failed.set_exception(error)
                return failed
            # In this order, an interrupt at any line leaves nothing that is waited for and never comes.
            future: Future[T] = Future(client, call, self)
            if self._thread is None:
                thread = threading.Thread(target=self._deliver, name="nbcluster-executor", daemon=False)
                thread.start()
                self._thread = thread
            self._queued[future] = None
            refused = self._send_queued()
        _fail(refused)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """With `chunksize`, each task makes that many calls."""
        size = parse_count("chunksize", chunksize or 1, least=1)
        function, options = (fn._function, fn._options) if isinstance(fn, RemoteFunction) else (fn, {})
        if size == 1 or inspect.iscoroutinefunction(function):
            return super().map(fn, *iterables, timeout=timeout)
        each = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(each, size)), [])
        whole: Any = RemoteFunction(chunking.Chunked(function, len(iterables)), options)
        return chunking.results([self.submit(whole, *chain(*chunk)) for chunk in chunks], timeout)

    def _withdraw(self, future: Future[Any]) -> bool:
        with self._lock:
            was_queued = future in self._queued
            self._queued.pop(future, None)
        if was_queued:
            self._settled.put(None)
        return was_queued

    def _ahead(self) -> list[Ref[Any]]:
        with self._lock:
            return [ref for future in self._sent if (ref := future._ref)] + self._workers.starting()

    def _send_queued(self) -> list[tuple[Future[Any], Exception]]:
        """As many as have room. Returns those that cannot be sent, to be failed without the lock."""
        refused = []
        while self._queued:
            future = next(iter(self._queued))
            try:
                if (ref := future._ref or self._workers.send(future._call)) is None:
                    break
            except Exception as error:
                refused.append((future, error))
            else:
                future._ref, self._sent[future] = ref, None
                when_settled(ref, functools.partial(self._settled.put, future))
                future._leave_queue()
            del self._queued[future]
        return refused

    def _deliver(self) -> None:
        """Loads results and runs users' callbacks, which the client's thread must not. It ends when idle."""
        while True:
            # A future logs a callback's Exception. Anything else would strand all the other futures.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._deliver_next()
            with self._lock:
                if not (self._sent or self._queued):
                    self._thread = None
                    if self._closed:
                        self._workers.close()
                    return

    def _deliver_next(self) -> None:
        future = None
        with contextlib.suppress(queue.Empty):
            future = self._settled.get(timeout=1)
        with self._lock:
            if future not in self._sent:
                future = None
            elif future and future._ref:
                self._workers.release(future._ref)
                del self._sent[future]
            refused = self._send_queued()
        try:
            if future:
                future._finish()
        finally:
            _fail(refused)

    def _abort(self) -> None:
        """Cancel all its calls, also those that are running."""
        with self._lock:
            queued, sent = list(self._queued), list(self._sent)
            self._queued.clear()
        for future in queued:
            future._end_unsent(None)
        if refs := [ref for future in sent if (ref := future._ref)]:
            cancel_all(client_of(refs[0]), refs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
            futures, thread = [*self._sent, *self._queued], self._thread
            if thread is None:
                self._workers.close()
        for future in reversed(futures) if cancel_futures else ():
            future.cancel()
        if wait and thread and thread is not threading.current_thread():
            for future in futures:
                future._lend_until_settled(None)
            thread.join()


def _fail(refused: list[tuple[Future[Any], Exception]]) -> None:
    for future, error in refused:
        future._end_unsent(error)
