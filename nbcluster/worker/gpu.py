"""A worker's GPUs between pieces of work: what stays on them, and whether they still work."""

import gc

from nbcluster import system
from nbcluster.client.client import Client
from nbcluster.protocol import messages as m
from nbcluster.values import devices
from nbcluster.values.mirror import Mirror


class Gpus:
    def __init__(self, client: Client) -> None:
        self.mirror = Mirror()
        self.has_failed = False
        self._client = client
        self._is_warm = False

    def check(self) -> Exception | None:
        """Wait for what user code has left running. After an error here, only a new process works."""
        failure = devices.failure() if devices.granted else None
        self.has_failed |= failure is not None
        return failure

    def drop_unused(self) -> None:
        """Once a cell has its inputs, it gets all the other memory."""
        if self.mirror.on_device:
            self.mirror.on_device.clear()
            devices.give_back_memory()

    def free_garbage(self) -> None:
        if devices.granted and not self.has_failed:
            if devices.torch_has_started() or system.has_loaded_cuda():
                gc.collect()
                devices.give_back_memory()

    def stay_warm(self, seconds: float) -> bool:
        """Tell the cluster whether anything is kept on them, which is also returned."""
        was_warm, self._is_warm = self._is_warm, bool(seconds and self.mirror.on_device)
        if self._is_warm or was_warm:
            self._client.send(m.Warm(seconds if self._is_warm else 0))
        return self._is_warm

    def cool(self) -> None:
        """From any thread: the next cell only loads again what it does not find."""
        if self._is_warm:
            self.drop_unused()
            self.stay_warm(0)
