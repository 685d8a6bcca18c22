"""Measuring a cell that has `--profile`. No other cell imports this."""

import ast
import time
from collections.abc import Sequence

from nbcluster.cells.messages import CellRequest
from nbcluster.cells.profile import Profile
from nbcluster.values.pickling import Pickled
from nbcluster.worker import process, sampling
from nbcluster.worker.peaks import PeakWatch


class Recorder:
    """`loaded_at` is when the inputs had been loaded, which was before this module was imported."""

    def __init__(self, request: CellRequest, payloads: Sequence[Pickled], loaded_at: float) -> None:
        self._request = request
        self._profile = Profile(payload_sizes=[each.size for each in payloads])
        self._sampler: sampling.Sampler | None = None
        self._watch: PeakWatch | None = None
        self._since = loaded_at
        self._profile.loading, self._profile.overhead = loaded_at - process.runner.taken_at, self._lap()
        self._cpu_before = 0.0

    def _lap(self) -> float:
        before, self._since = self._since, time.perf_counter()
        return self._since - before

    def prepare(self, tree: ast.Module) -> ast.Module:
        """Returns what to compile instead."""
        self._sampler = sampling.Sampler(tree, self._request.filename, self._request.code)
        return sampling.with_marks(tree)

    def code_begins(self) -> None:
        assert self._sampler
        allocation = process.runner.allocation
        self._profile.loading += self._lap()  # The files that the code names have been fetched.
        with process.runner.interrupts.shielded():
            self._watch = PeakWatch(has_real_gpus=bool(allocation.gpus) and allocation.node_has_gpus)
            self._sampler.start()
            self._profile.overhead += self._lap()
            self._cpu_before = time.process_time()

    def code_ended(self, error: BaseException | None) -> None:
        profile = self._profile
        if not (self._sampler and self._watch):
            profile.loading += self._lap()
            return
        profile.running, profile.cpu_seconds = self._lap(), time.process_time() - self._cpu_before
        profile.calls = self._sampler.stop(error)
        profile.peaks = self._watch.stop()

    def results_packed(self) -> Profile:
        self._profile.packing = self._lap()
        return self._profile
