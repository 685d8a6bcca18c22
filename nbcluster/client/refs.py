"""`Ref`, and one process's table of what it holds.

Only this folder reaches inside a Ref. Other code uses the functions below the class, which are not methods
because every method of `Ref` is public.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from nbcluster.errors import ClusterLostError
from nbcluster.protocol import messages as m
from nbcluster.values.pickling import note_ref

if TYPE_CHECKING:
    from nbcluster.client.client import Client

T = TypeVar("T", covariant=True)


class Slot:
    """What all of a process's Refs to one thing share."""

    __slots__ = ("callbacks", "count", "id", "name", "unread", "value")

    def __init__(self, id: str, name: str, value: m.Value | None) -> None:
        self.id = id
        self.name = name
        self.value = value
        self.count = 1
        self.unread = False
        """The user's own call, whose outcome nothing has asked for."""
        self.callbacks: list[Callable[[Slot], None]] | None = None


class StreamSlot(Slot):
    """It has a value while an item is waiting, and for good once the generator has ended."""

    __slots__ = ("items",)

    def __init__(self, id: str, name: str) -> None:
        super().__init__(id, name, None)
        self.items: deque[Ref[Any]] = deque()


_HAS_ITEM = m.Value()


class Ref(Generic[T]):
    """A value in the cluster, which may not be ready yet.

        ref = fit.remote(data)
        ref.result()            # or nbc.get(ref), or `await ref`
        score.remote(ref)       # as an argument, it arrives as its value

    The value is kept while anything holds a Ref to it. Dropping a Ref does not cancel its task.
    """

    __slots__ = ("__weakref__", "_holds", "_slot")

    def __init__(self, client: Client, slot: Slot) -> None:
        self._holds = client.holds
        self._slot = slot

    @property
    def _client(self) -> Client:
        if rejoin:
            rejoin[0]()
        return self._holds.client

    @property
    def id(self) -> str:
        """The id that `nbc.tasks()` and `%cluster why` use."""
        return self._slot.id

    def result(self, timeout: float | None = None) -> T:
        """Wait for the value, or raise what the task raised. `timeout` is in seconds."""
        value: T = self._client.get([self], timeout)[0]
        return value

    def done(self) -> bool:
        """Whether `result()` would return, or raise, at once."""
        return bool(self._client.wait([self], 1, timeout=0))

    def stop(self) -> None:
        """Raise `KeyboardInterrupt` in the task. What it then returns is its result, however long that takes.

            try:
                for epoch in range(100): ...
            except KeyboardInterrupt:
                pass
            return best_model

        A task that has not started, or does not catch it, is cancelled. So is all that it has submitted.
        """
        self._client.send(m.Cancel(self.id, "ask"))

    def cancel(self, *, force: bool = False) -> bool:
        """Cancel the task and all that it submitted. False if it had finished already.

        Running code gets a `KeyboardInterrupt`, and is killed 5 s later if it is still running. With `force`
        it is killed at once. An actor is never killed for one of its calls.
        """
        if self.done():
            return False
        self._client.send(m.Cancel(self.id, "kill" if force else "cancel"))
        self._client.wait([self], 1, None, lend=False)
        return bool(self._slot.value and self._slot.value.error == m.CANCELLED)

    def __await__(self) -> Generator[Any, None, T]:
        yield from self._client.settled(self).__await__()
        return self.result()

    def __reduce__(self) -> tuple[Any, ...]:
        note_ref(self)
        self._slot.unread = False
        return restore, (self._slot.id, self._slot.name)

    def __copy__(self) -> Ref[T]:
        return self

    def __deepcopy__(self, memo: object) -> Ref[T]:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and other._slot.id == self._slot.id

    def __hash__(self) -> int:
        return hash(self._slot.id)

    def __repr__(self) -> str:
        value = self._slot.value
        state = "pending" if value is None else "done" if not value.error else "failed"
        return f"<Ref {self._slot.name}, {'cancelled' if value and value.error == m.CANCELLED else state}>"

    def __del__(self) -> None:
        # Finalizers run inside whatever lock is held, so this may take none.
        try:
            holds = self._holds
            holds.dropped.put(self._slot)
            if wake := holds.on_drop:
                holds.on_drop = None
                wake()
        except AttributeError:  # An interrupt cut `__init__` short.
            pass


def client_of(ref: Ref[Any]) -> Client:
    return ref._client


def name_of(ref: Ref[Any]) -> str:
    """What views and errors call the work or the value."""
    return ref._slot.name


def value_of(ref: Ref[Any]) -> m.Value | None:
    """What it settled as, or None if this process has not heard yet. This neither waits nor asks."""
    return ref._slot.value


def mark_read(ref: Ref[Any]) -> None:
    """Say that its failure will reach the user some other way, so that dropping it prints no notice."""
    ref._slot.unread = False


def when_settled(ref: Ref[Any], callback: Callable[[], None]) -> None:
    """Call back once, on any thread and perhaps at once. A lock is held meanwhile, so it must not wait."""
    ref._client.holds.subscribe([ref._slot], lambda _: callback())


def cancel_all(client: Client, refs: list[Ref[Any]]) -> None:
    for ref in reversed(refs):
        if ref._slot.value is None:
            client.send(m.Cancel(ref.id))


current: list[Client] = []
"""This process's client, if it has one. Refs that are unpickled belong to it."""
rejoin: list[Callable[[], None]] = []
"""In a forked child that has yet to use its parent's cluster, what connects it."""


def restore(object_id: str, name: str) -> Ref[Any]:
    if rejoin:
        rejoin[0]()
    if not current:
        raise ClusterLostError(
            f"This Ref ({name}) belongs to a cluster that this process is not connected to."
        )
    return Ref(current[0], current[0].holds.acquire(object_id, name))


def _give(slot: Slot, value: m.Value) -> None:
    slot.value = value
    callbacks, slot.callbacks = slot.callbacks, None
    for callback in callbacks or ():
        callback(slot)


class Holds:
    def __init__(self, client: Client, unread: Callable[[str, m.Value], None]) -> None:
        """`unread` gets the name and the error of work that has failed unseen."""
        self.client = client
        self.dropped: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        self.on_drop: Callable[[], None] | None = None
        """Called once, at the next drop. It wakes a thread that would otherwise have to look for drops."""
        self.unsettled: dict[str, Slot] = {}
        """This process's own submissions, held or not."""
        self._watched: dict[str, Slot] = {}
        self._slots: dict[str, Slot] = {}
        self.lock = threading.RLock()
        self._send, self._unread = client.send, unread
        self._final: m.Value | None = None
        """What everything settles as, once the cluster has gone."""
        self._inherited: list[Holds] = []

    def make(self, object_id: str, name: str, value: m.Value | None = None) -> Slot:
        slot = self._slots[object_id] = Slot(object_id, name, value)
        if value is None:
            self.unsettled[object_id] = slot
        return slot

    def make_stream(self, object_id: str, name: str) -> StreamSlot:
        slot = self._slots[object_id] = self.unsettled[object_id] = StreamSlot(object_id, name)
        return slot

    def add_item(self, message: m.Item) -> None:
        with self.lock:
            slot = self.unsettled.get(message.stream)
            name = f"{slot.name if slot else ''}[{message.id.rpartition('.')[2]}]"
            item: Ref[Any] = Ref(self.client, self.make(message.id, name, message.value))
            if isinstance(slot, StreamSlot):
                slot.items.append(item)
                _give(slot, _HAS_ITEM)

    def take_item(self, slot: StreamSlot) -> tuple[Ref[Any] | None, m.Value | None]:
        """The next item, or else how the generator ended, or neither."""
        with self.lock:
            if slot.value is _HAS_ITEM and len(slot.items) <= 1:
                slot.value = None
            return (slot.items.popleft(), None) if slot.items else (None, slot.value)

    def inherit(self, parents: Holds) -> None:
        """In a forked child. The Refs that it was born with are this table's now, and its parent's hold."""
        for slot in parents._slots.values():
            slot.callbacks, slot.unread = None, False
        self._slots, self.dropped = parents._slots, parents.dropped
        for earlier in (*parents._inherited, parents):
            earlier.client = self.client
            self._inherited.append(earlier)

    def count_unread(self) -> int:
        """How many of the user's own calls are unfinished, with nothing having asked for their outcome."""
        return sum(slot.unread for slot in self.unsettled.copy().values())

    def has_all(self, ids: Iterable[str]) -> bool:
        return all(each in self._slots for each in ids)

    def acquire(self, object_id: str, name: str) -> Slot:
        with self.lock:
            if slot := self._slots.get(object_id):
                slot.count += 1
                return slot
            slot = self._slots[object_id] = self.unsettled.get(object_id) or Slot(object_id, name, None)
            slot.count = 1
        self._send(m.Acquire(object_id))
        return slot

    def release_dropped(self, enqueue: Callable[[m.Message], None]) -> None:
        """Queue a `Release` behind all that is queued now, which is all that could mention these Refs."""
        released = []
        with self.lock, contextlib.suppress(queue.Empty):
            for _ in range(min(self.dropped.qsize(), 50_000)):
                slot = self.dropped.get_nowait()
                slot.count -= 1
                if not slot.count:
                    del self._slots[slot.id]
                    self._watched.pop(slot.id, None)
                    released.append(slot.id)
                    if slot.unread and slot.value and slot.value.error:
                        self._unread(slot.name, slot.value)
            if released:
                enqueue(m.Release(released))

    def subscribe(self, slots: Iterable[Slot], callback: Callable[[Slot], None] | None) -> bool:
        """Call back, on some thread, as each slot settles. True if the head had to be asked for any."""
        unknown = []
        with self.lock:
            for slot in slots:
                if slot.value is None:
                    slot.value = self._final
                if slot.value is not None:
                    if callback:
                        callback(slot)
                    continue
                if callback:
                    slot.callbacks = [*slot.callbacks, callback] if slot.callbacks else [callback]
                if slot.id not in self.unsettled and slot.id not in self._watched:
                    self._watched[slot.id] = slot
                    unknown.append(slot.id)
        for start in range(0, len(unknown), 50_000):
            self._send(m.Watch(unknown[start : start + 50_000]))
        return bool(unknown)

    def ask_again(self, slot: Slot) -> Slot:
        """A slot for what the head has now, as a value that was lost may be computed again."""
        with self.lock:
            again = self._watched.setdefault(slot.id, Slot(slot.id, slot.name, None))
        self._send(m.Watch([slot.id]))
        return again

    def unsubscribe(self, slots: Iterable[Slot], callback: Callable[[Slot], None]) -> None:
        with self.lock:
            for slot in slots:
                if slot.callbacks:
                    slot.callbacks = [each for each in slot.callbacks if each != callback]

    def settle(self, object_id: str, value: m.Value) -> None:
        with self.lock:
            slot = self.unsettled.pop(object_id, None) or self._watched.pop(object_id, None)
            if slot:
                _give(slot, value)
                if value.error and slot.unread and not slot.count:
                    self._unread(slot.name, value)

    def settle_if_plain(self, messages: list[m.AnyMessage]) -> bool:
        """Only if all are small results that nothing else waits for.

        Call it under the lock. It is safe to interrupt, and to follow with `settle`.
        """
        plain = []
        for message in messages:
            if type(message) is not m.Settled or message.value.error or message.value.refs:
                return False
            slot = self.unsettled.get(message.id)
            if slot is None or slot.callbacks:
                return False
            plain.append((slot, message.value))
        for slot, value in plain:
            slot.value = value
            del self.unsettled[slot.id]
        return True

    def reopen(self) -> None:
        """After `settle_all`, there is a cluster again."""
        self._final = None

    def settle_all(self, value: m.Value) -> None:
        with self.lock:
            self._final = value
            for object_id in [*self.unsettled, *self._watched]:
                self.settle(object_id, value)
