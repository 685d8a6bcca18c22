"""`joblib.parallel_config(backend="nbcluster")`. Its other keywords are a task's options."""

import math
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from nbcluster.api import session
from nbcluster.api.executor import Executor
from nbcluster.api.results import put
from nbcluster.client.refs import Ref, cancel_all, client_of
from nbcluster.errors import SerializationError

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
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._executor = Executor(**options)
        self._stored: dict[int, tuple[Ref[Any], weakref.ref[Any]]] = {}

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = n_jobs or self.default_n_jobs
        # joblib runs everything in this process when the answer is 1, which is not what was asked for.
        return n_jobs if n_jobs > 0 else max(2, self._executor._max_workers + 1 + n_jobs)

    def _store(self, value: Any) -> Ref[Any]:
        key, stored = id(value), self._stored
        if not (found := stored.get(key)):
            found = stored[key] = put(value), weakref.ref(value, lambda _: stored.pop(key, None))
        return found[0]

    def submit(self, func: Any, callback: Callable[[Future[Any]], None] | None = None) -> Future[Any]:
        indexes: dict[Ref[Any], int] = {}

        def swap(arg: Any) -> Any:
            # What cannot be pickled stays in the batch, whose future then fails as joblib expects.
            with suppress(SerializationError):
                if _is_large(arg):
                    return _Stored(indexes.setdefault(self._store(arg), len(indexes)))
            return arg

        _swap_arguments(func, swap)
        future = self._executor.submit(joblib_batch, func, *indexes)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    @contextmanager
    def retrieval_context(self) -> Iterator[None]:
        """joblib polls for results, so work that calls it must be told to lend its CPUs. No id is known."""
        with session.client().lending([""], 1, False):
            yield

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if refs := [ref for future in list(self._executor._open) if (ref := future._ref)]:
            cancel_all(client_of(refs[0]), refs)

    def stop_call(self) -> None:
        self._stored.clear()  # The caller may change an array before the next call.

    def terminate(self) -> None:
        self.reset_batch_stats()
