"""The most memory that this process holds, on the host and on GPUs, between two moments."""

import contextlib
import functools
import os
import threading

import psutil

from nbcluster import system
from nbcluster.cells.profile import Peaks
from nbcluster.node.nvml import Nvml
from nbcluster.values import devices

_EVERY = 0.1


@functools.cache
def _driver() -> Nvml | None:
    try:
        return Nvml()
    except Exception:
        return None


class PeakWatch:
    """Linux and torch keep exact peaks. For the rest, a thread looks ten times a second."""

    def __init__(self, has_real_gpus: bool) -> None:
        self._peaks = Peaks()
        self._process = psutil.Process()
        self._nvml = nvml = _driver() if has_real_gpus else None
        self._cards = [nvml.get("HandleByIndex", index) for index in range(nvml.count)] if nvml else []
        self._is_exact = system.reset_peak_memory()
        with contextlib.suppress(Exception):  # Not every kind of device keeps count.
            devices.reset_peak_memory()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="nbcluster-peaks", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._has_ended.wait(_EVERY):
            self._look()

    def _look(self) -> None:
        peaks = self._peaks
        peaks.memory = max(peaks.memory, self._process.memory_info().rss)
        if nvml := self._nvml:
            # In a container the driver may list other process ids, and then nothing is found.
            if held := sum(nvml.processes(card).get(os.getpid()) or 0 for card in self._cards):
                peaks.gpu_memory = max(peaks.gpu_memory or 0, held)

    def stop(self) -> Peaks:
        self._has_ended.set()
        self._thread.join()
        self._look()
        if self._is_exact:
            self._peaks.memory = max(self._peaks.memory, system.peak_memory())
        with contextlib.suppress(Exception):  # The GPU may have failed.
            self._peaks.tensors = devices.peak_memory() or None
        return self._peaks
