"""Measuring what workers really use, and stopping those that use too much memory."""

import contextlib
import logging
import threading
import time
from collections.abc import Collection, Sequence

from nbcluster.node import cgroups
from nbcluster.node.gpu_ledger import Presence
from nbcluster.node.gpus import Devices
from nbcluster.node.memory_meter import MemoryMeter
from nbcluster.node.worker_handle import MEMORY_LIMIT_ERROR, StopReason, WorkerHandle
from nbcluster.node.worker_pool import WorkerPool
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_size
from nbcluster.store.object_store import ObjectStore

log = logging.getLogger("nbcluster")
_HEADROOM = 0.05
"""The share of the machine's or cgroup's memory that is kept free, so that the OOM killer never runs."""
_AT_REST_EVERY = 10.0
"""Seconds between two samples of a worker that has done nothing since the last."""


def _sample_cpu(worker: WorkerHandle, pids: list[int], now: float) -> None:
    import psutil

    seconds = 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            seconds += sum(psutil.Process(pid).cpu_times()[:4])
    then, before = worker.last_cpu_sample
    worker.cpu = max(0.0, (seconds - before) / (now - then)) if then else 0.0
    worker.last_cpu_sample = (now, seconds)


class Monitor:
    def __init__(
        self,
        spec: m.NodeSpec,
        worker_pool: WorkerPool,
        devices: Devices,
        object_store: ObjectStore,
    ) -> None:
        self._spec, self._worker_pool = spec, worker_pool
        self._devices, self.object_store = devices, object_store
        self._cgroups = cgroups.memory_limits()
        self._spiller: threading.Thread | None = None
        self._spilled_at = -60.0
        self._meter = MemoryMeter()
        self._trees: dict[int, list[int]] = {}
        """Each worker's processes, at its last sample."""

    def close(self) -> None:
        self._meter.close()

    def _sample_memory(self, worker: WorkerHandle) -> list[int]:
        """Update a worker's memory, and return the processes that were counted."""
        pids = worker.process_tree()
        worker.memory = self._meter.read(pids)
        return pids

    def _presence(self, gpu: int) -> Presence:
        workers, leases = self._worker_pool.workers.values(), self._worker_pool.leases.values()
        return Presence(
            frozenset(worker.pid for worker in workers if worker.key and gpu in worker.key.gpus),
            any(gpu in lease.key.gpus for lease in leases),
        )

    def lease_changed(self, gpus: Sequence[int]) -> None:
        """Call it when a lease on these GPUs has opened or closed, before anything more runs."""
        for gpu in self._devices.judged_by_timing(gpus):
            pids = {pid for worker in self._worker_pool.workers.values() for pid in worker.process_tree()}
            self._devices.read(gpu, time.monotonic(), pids, self._presence(gpu))

    def gpu_usage(self, now: float, kernel: int, pids: Collection[int] = ()) -> tuple[m.GpuUsage, ...]:
        real = (gpu.index for gpu in self._devices.gpus if not gpu.simulated)
        return tuple(self._devices.read(gpu, now, pids, self._presence(gpu), kernel) for gpu in real)

    def usage(self, now: float, kernel: int) -> m.Usage:
        workers = self._worker_pool.workers.values()
        for worker in workers:
            sampled_at = worker.last_cpu_sample[0]
            is_at_rest = not worker.lease and worker.cpu < 0.01 and worker.idle_since < sampled_at
            if not is_at_rest or (worker.key and worker.key.gpus) or now > sampled_at + _AT_REST_EVERY:
                self._trees[worker.pid] = tree = self._sample_memory(worker)
                _sample_cpu(worker, tree, now)
        self._trees = {worker.pid: self._trees[worker.pid] for worker in workers}
        pids = {pid for tree in self._trees.values() for pid in tree}
        object_store = self.object_store
        return m.Usage(
            round(sum(worker.cpu for worker in workers), 2),
            sum(worker.memory for worker in workers),
            object_store.stored,
            object_store.spilled,
            object_store.budget,
            self.gpu_usage(now, kernel, pids),
            self._worker_pool.processes()[:200],
        )

    def enforce(self, now: float) -> None:
        leases = self._worker_pool.leases.values()
        for lease in leases:
            if lease.request.memory and lease.worker and not lease.worker.stopping:
                self._enforce_limit(lease.worker, lease.request.memory)
        if leases and (shortage := self._shortage()):
            self._free_memory(now, *shortage)

    def _enforce_limit(self, worker: WorkerHandle, limit: int) -> None:
        self._sample_memory(worker)
        if worker.memory > limit:
            text = (
                f"used {show_size(worker.memory)} of memory, over its limit of {show_size(limit)}, "
                "and was stopped. Ask for more, or work on less at a time."
            )
            worker.kill(StopReason(MEMORY_LIMIT_ERROR, text))

    def _shortage(self) -> tuple[str, bool] | None:
        """If memory is short: how, in words, and whether that cannot wait for the store to spill."""
        import psutil

        machine = psutil.virtual_memory()
        rooms = [(machine.available, machine.total)]
        rooms += [(limit - cgroups.memory_in_use(folder), limit) for folder, limit in self._cgroups.items()]
        for room, total in rooms:
            reserve = min(total * _HEADROOM, 2e9)
            if room < reserve:
                return f"{show_size(max(0, room))} of {show_size(total)} was left", room < reserve / 2
        workers = self._worker_pool.workers.values()
        if self._spec.memory < machine.total * 0.9 and len(workers) < 64:
            for worker in workers:
                self._sample_memory(worker)
        used = sum(worker.memory for worker in workers)
        if used > self._spec.memory:
            return f"its work used {show_size(used)} of the {show_size(self._spec.memory)} it offers", True
        return None

    def _free_memory(self, now: float, shortage: str, urgent: bool) -> None:
        """Spill the store if there is time, or else end the largest worker, an idle kept one first."""
        workers = list(self._worker_pool.workers.values())
        if any(worker.stopping for worker in workers):
            return  # That worker's memory is about to be freed, which may be enough.
        if not urgent and self.object_store.stored and now > self._spilled_at + 30:
            self._spilled_at = now
            self._spiller = threading.Thread(target=self._spill, name="nbcluster-spill", daemon=True)
            self._spiller.start()
        if not urgent and self._spiller and self._spiller.is_alive():
            return
        for worker in workers:
            self._sample_memory(worker)
        # When other programs fill the machine, ending small work would help no one.
        large = [worker for worker in workers if worker.memory >= min(100e6, self._spec.memory / 10)]
        kept = [worker for worker in self._worker_pool.kept_workers() if worker in large]
        largest = max(kept or large, key=lambda worker: worker.memory, default=None)
        if largest is None:
            return
        if kept:
            return largest.make_way(f"node {self._spec.name} ran short of memory ({shortage})")
        reason = (
            f"was stopped because node {self._spec.name} ran short of memory ({shortage}), and it was the "
            f"largest work there, at {show_size(largest.memory)}. Give work a memory= so that less of it "
            "runs at once, or work on less at a time."
        )
        log.warning("%s %s", largest.reason, reason)
        largest.kill(StopReason(MEMORY_LIMIT_ERROR, reason))

    def _spill(self) -> None:
        with contextlib.suppress(OSError):
            self.object_store.shrink(0)
