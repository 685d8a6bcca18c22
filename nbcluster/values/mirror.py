"""What a worker has both on its GPU and in a store, so that neither side is copied to the other again.

Contents are known by their checksum. So it does not matter which variable holds a tensor, or how that is
pickled, and of a model that has partly changed only that part crosses the bus.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbcluster.values import checksums


class _Place(NamedTuple):
    """It keeps no memory alive, as the cell may want to free that."""

    checksum: str
    storage: weakref.ref[Any]
    start: int
    size: int


class Mirror:
    def __init__(self) -> None:
        self.on_device: dict[str, Any] = {}
        """Between cells, flat tensors of bytes."""
        self.on_host: dict[str, memoryview] = {}
        self._places: dict[tuple[Any, int, int], _Place] = {}

    def note(self, checksum: str, data: Any, host: memoryview) -> None:
        """`data` is a flat tensor of bytes on the device, and `host` has the same."""
        place = _Place(checksum, weakref.ref(data.untyped_storage()), data.storage_offset(), len(data))
        self._places[data.device, data.data_ptr(), len(data)] = place
        self.on_host[checksum] = host

    def take(self, checksum: str, device: Any) -> Any:
        """These contents on the device, or None. It is a copy, as old code may still hold the original."""
        kept = self.on_device.pop(checksum, None)
        if kept is None or checksums.of_tensor(kept) != checksum:
            return None
        self.on_device[checksum] = copy = kept.to(device, copy=True)
        return copy

    def point_to(self, old: list[memoryview], stored: list[memoryview]) -> None:
        """A store now has these buffers, so this process need not."""
        by_owner = {id(buffer.obj): theirs for buffer, theirs in zip(old, stored, strict=True)}
        self.on_host = {key: by_owner.get(id(each.obj), each) for key, each in self.on_host.items()}

    def keep_device_side(self) -> None:
        """For a worker whose variables are about to go."""
        for place in self._places.values():
            if (storage := place.storage()) is not None and storage.nbytes() >= place.start + place.size:
                torch = sys.modules["torch"]
                data = torch.empty(0, dtype=torch.uint8, device=storage.device)
                self.on_device[place.checksum] = data.set_(storage, place.start, (place.size,), (1,))

    def drop_host_side(self) -> None:
        self.on_host, self._places = {}, {}

    def keep_host_side(self) -> None:
        """For a worker whose variables live on."""
        self._places = {key: each for key, each in self._places.items() if each.storage() is not None}
        self.on_host = {each.checksum: self.on_host[each.checksum] for each in self._places.values()}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For the tensors that are pickled or loaded in this block."""
        token = current.set(self)
        try:
            with checksums.reusing_weights():
                yield
        finally:
            current.reset(token)


current: ContextVar[Mirror | None] = ContextVar("nbcluster_mirror", default=None)
