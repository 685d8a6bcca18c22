"""`joblib.parallel_config(backend="nbcluster")`. Its other keywords are a task's options."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from nbcluster.api import session
from nbcluster.api.executor import Executor
from nbcluster.client.refs import Slot


def joblib_batch(batch: Callable[[], Any]) -> Any:
    return batch()


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._executor = Executor(**options)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = n_jobs or self.default_n_jobs
        # joblib runs everything in this process when the answer is 1, which is not what was asked for.
        return n_jobs if n_jobs > 0 else max(2, self._executor._max_workers + 1 + n_jobs)

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None
    ) -> Future[Any]:
        future = self._executor.submit(joblib_batch, func)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    @contextmanager
    def retrieval_context(self) -> Iterator[None]:
        """joblib polls for results, so work that calls it must be told to lend its CPUs."""
        with session.client().lending([Slot("", "joblib", None)], 1, False):
            yield

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(self._executor._open.values()):
            if ref := future._ref:
                ref.cancel()

    def terminate(self) -> None:
        self.reset_batch_stats()
