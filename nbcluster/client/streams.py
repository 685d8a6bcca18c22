"""`Stream`, the reader's end of a generator that runs in the cluster."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, TypeVar

from nbcluster.client import loading
from nbcluster.client.refs import Ref, StreamSlot
from nbcluster.errors import ClusterError, SerializationError
from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import maker_of

if TYPE_CHECKING:
    from nbcluster.client.client import Client

T = TypeVar("T", covariant=True)
_REPORT_EVERY = 16
_LARGE = 64 * 1024
_BRIEF = 0.02
"""A worker does not lend its CPUs for a wait as short as this."""


class Stream(Ref[list[T]]):
    """The items of a generator task or actor method, as Refs, in the order in which it yields them.

        for ref in load.remote(path):       # or `async for`
            print(ref.result())

    The generator pauses when it is 64 items or 64 MB ahead, and is cancelled when its stream is dropped. If
    it fails, the loop raises the error after the items before it. `done()` and `nbc.wait` tell whether the
    next item, or the end, is here.
    """

    __slots__ = ("_collected", "_is_stopped", "_reported", "_taken")
    _slot: StreamSlot

    def __init__(self, client: Client, slot: StreamSlot) -> None:
        super().__init__(client, slot)
        self._taken = self._reported = 0
        self._is_stopped = False
        self._collected: deque[Ref[T]] = deque()
        """What `result` has taken. It stays, so that a timeout or an interrupt loses nothing."""

    def __iter__(self) -> Stream[T]:
        return self

    def __next__(self) -> Ref[T]:
        item = self._collected.popleft() if self._collected else self._take(None)
        if item is None:
            raise StopIteration
        return item

    def __aiter__(self) -> Stream[T]:
        return self

    async def __anext__(self) -> Ref[T]:
        if not self._collected:
            await self._ready()
        item = next(self, None)
        if item is None:
            raise StopAsyncIteration
        return item

    def result(self, timeout: float | None = None) -> list[T]:
        """Wait for the generator to end, and return the values of the items that no loop has taken."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (item := self._take(deadline)) is not None:
            self._collected.append(item)
        return self._client.get(list(self._collected), timeout)

    def __await__(self) -> Generator[Any, None, list[T]]:
        while True:
            yield from self._ready().__await__()
            if (item := self._take(None)) is None:
                return self.result()
            self._collected.append(item)

    def stop(self) -> None:
        """Interrupt the generator. The stream ends without an error, after the items that it has yielded."""
        self._is_stopped = True
        super().stop()

    def cancel(self, *, force: bool = False) -> bool:
        """Stop the generator. False if it had ended already. Items that have arrived can still be read."""
        if not self._is_open:
            return False
        self._client.send(m.Cancel(self.id, "kill" if force else "cancel"))
        self._client.ask(m.Ping())
        return bool(self._slot.value and self._slot.value.error == m.CANCELLED)

    @property
    def _is_open(self) -> bool:
        return self.id in self._holds.unsettled

    def _own_client(self) -> Client:
        client = self._client
        if maker_of(self.id) != client.id:
            raise ClusterError(f"Only the process that called {self._slot.name} can read its stream.")
        return client

    async def _ready(self) -> None:
        if self._slot.value is None:
            await self._own_client().settled(self)

    def _take(self, deadline: float | None) -> Ref[T] | None:
        """The next item, or None at the end."""
        client, slot = self._own_client(), self._slot
        while True:
            item, end = self._holds.take_item(slot)
            if item is not None:
                self._note_taken(client, item._slot.value)
                return item
            if end:
                slot.unread = False
                if not (self._is_stopped and end.error == m.CANCELLED):
                    loading.load(client, end, slot.name)  # Raises the generator's error.
                return None
            if client.in_worker and client.wait([self], 1, _BRIEF, lend=False):
                continue
            if not client.wait([self], 1, None if deadline is None else deadline - time.monotonic()):
                raise client.timeout_error("The stream has not ended in time.", self.id)

    def _note_taken(self, client: Client, value: m.Value | None) -> None:
        self._taken += 1
        is_large = value and (value.segment or value.withheld or len(value.data) > _LARGE)
        if is_large or not self._slot.items or self._taken >= self._reported + _REPORT_EVERY:
            self._reported = self._taken
            client.send(m.Taken(self.id, self._taken))

    def __reduce__(self) -> tuple[Any, ...]:
        raise SerializationError(
            f"The stream of {self._slot.name} can be read only where it was started. Pass on its items, "
            "which are Refs, or start it where it is read."
        )

    def __repr__(self) -> str:
        value = self._slot.value
        ending = "cancelled" if value and value.error == m.CANCELLED else "failed"
        state = "running" if self._is_open else ending if value and value.error else "ended"
        return f"<Stream {self._slot.name}, {state}, {self._taken - len(self._collected):,} read>"
