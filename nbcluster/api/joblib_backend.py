"""`joblib.parallel_config(backend="nbcluster")`. Its other keywords are `nbc.Executor`'s."""

import math
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from joblib.parallel import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase

from nbcluster import system
from nbcluster.api import calls, session
from nbcluster.api.each_node import matching_nodes
from nbcluster.api.executor import Executor
from nbcluster.api.functions import without
from nbcluster.api.futures import memmaps
from nbcluster.client.refs import Ref
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed, parse_pairs
from nbcluster.protocol.request import as_keyword
from nbcluster.values import pickling

_NOT_FOR_US = (
    "context", "idle_worker_timeout", "max_nbytes", "maxtasksperchild", "mmap_mode", "prefer", "require",
    "temp_folder", "verbose",
)  # fmt: skip
"""What joblib passes to every backend, and what tunes its own pools."""
_NOT_SHARED = (
    "A numpy.memmap is shared only when all workers are on this machine, and is a read-only copy otherwise. "
    "Return the values, or keep to this machine with node=."
)
_LARGE = 100_000
"""An array or table with this many elements is stored once for a whole `Parallel` call."""


@dataclass
class _Stored:
    """Stands in a batch for one of the values that are passed beside it."""

    index: int


def _swap_arguments(batch: Any, swap: Callable[[Any], Any]) -> None:
    batch.items = [
        (function, [swap(arg) for arg in args], {key: swap(arg) for key, arg in kwargs.items()})
        for function, args, kwargs in batch.items
    ]


def joblib_batch(batch: Any, *stored: Any) -> Any:
    _swap_arguments(batch, lambda arg: stored[arg.index] if type(arg) is _Stored else arg)
    return batch()


def _is_large(value: Any) -> bool:
    shape = getattr(value, "shape", None) if type(value).__weakrefoffset__ else None
    return isinstance(shape, tuple) and math.prod(n for n in shape if isinstance(n, int)) >= _LARGE


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = supports_inner_max_num_threads = True
    default_n_jobs = -1

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self.inner_max_num_threads, self.parallel = inner_max_num_threads, None
        self._options = without(options, *_NOT_FOR_US)
        self._has_own_options = False
        """Whether its `Parallel` was given any, which ask for the cluster even with one job."""
        self._executor = Executor(**self._options)
        self._stored: dict[int, tuple[Ref[Any], weakref.ref[Any]]] = {}
        self._is_local: bool | None = None

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        """Each `Parallel` gets a backend of its own, as several may be running under one configuration."""
        options = without(options, *_NOT_FOR_US)
        if parallel is not self.parallel:
            own = Backend(self.nesting_level, self.inner_max_num_threads, **{**self._options, **options})
            own.parallel, own._has_own_options = parallel, bool(options)
            raise FallbackToBackend(own)
        if n_jobs == 1 and self._options and not self._has_own_options:
            unused = listed(map(as_keyword, self._options))
            calls.warn(
                f"With n_jobs=1, joblib runs in this process, without {unused}. "
                "Give those to Parallel itself, or use more jobs."
            )
        options = dict(self._options)
        if self.inner_max_num_threads:
            threads = dict.fromkeys(system.THREAD_VARIABLES, self.inner_max_num_threads)
            options["env"] = {**threads, **parse_pairs("env", options.get("env") or {})}
        self._executor = Executor(None if n_jobs in (None, -1) else self._count(n_jobs), **options)
        return self.effective_n_jobs(n_jobs)

    def _count(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = n_jobs or self.default_n_jobs
        whole = Executor(**self._options)._max_workers if n_jobs < 0 else 0
        return n_jobs if n_jobs > 0 else max(1, whole + 1 + n_jobs)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """joblib runs everything in this process when the answer is 1."""
        return 1 if n_jobs == 1 and not self._has_own_options else max(2, self._count(n_jobs))

    def _stays_on_this_machine(self) -> bool:
        if self._is_local is None:
            client = session.client()
            here = {store.name for store in client.ask(m.ListStores(system.machine_id()))}
            nodes = {node.name for node in matching_nodes(client, self._executor._request)}
            self._is_local = bool(nodes) and nodes <= here
        return self._is_local

    def _new_pickler(self) -> pickling.Pickler:
        return memmaps.Pickler(self._stays_on_this_machine)

    def _store(self, value: Any) -> Ref[Any]:
        key, stored = id(value), self._stored
        if not (found := stored.get(key)):
            pickled = pickling.dumps(value, "An argument", "argument", self._new_pickler)
            ref = session.client().put(pickled, f"put({type(value).__name__})")
            found = stored[key] = ref, weakref.ref(value, lambda _: stored.pop(key, None))
        return found[0]

    def submit(self, func: Any, callback: Callable[[Future[Any]], None] | None = None) -> Future[Any]:
        indexes: dict[Ref[Any], int] = {}

        def swap(arg: Any) -> Any:
            return _Stored(indexes.setdefault(self._store(arg), len(indexes))) if _is_large(arg) else arg

        token = calls.new_pickler.set(self._new_pickler)
        try:
            _swap_arguments(func, swap)
            future = self._executor.submit(joblib_batch, func, *indexes)
        except Exception as error:  # joblib may be calling from a callback, and expects errors from futures.
            future = Future()
            future.set_exception(error)
        finally:
            calls.new_pickler.reset(token)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        error = future.exception()
        if isinstance(error, ValueError) and "read-only" in str(error) and self._is_local is False:
            raise ValueError(f"{error}. {_NOT_SHARED}") from error
        return future.result()

    @contextmanager
    def retrieval_context(self) -> Iterator[None]:
        """joblib polls for results, so work that calls it must be told to lend its CPUs. No id is known."""
        with session.client().lending([""], 1, False):
            yield

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._executor._abort()

    def stop_call(self) -> None:
        self._stored.clear()  # The caller may change an array before the next call.
        self._is_local = None

    def terminate(self) -> None:
        self._executor.shutdown(wait=False)
        self.reset_batch_stats()
