"""Going through Refs in the order in which they settle."""

import queue
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from nbcluster.client.refs import Ref, Slot
from nbcluster.protocol.amounts import plural

T = TypeVar("T")


def as_they_settle(refs: Iterable[Ref[T]], deadline: float) -> Iterator[Ref[T]]:
    """`deadline` is on the monotonic clock. A Ref that has been yielded is no longer held here."""
    return _yield_settled({ref._slot: ref for ref in refs}, deadline)


def _yield_settled(left: dict[Slot, Ref[T]], deadline: float) -> Iterator[Ref[T]]:
    if not left:
        return
    client = next(iter(left.values()))._client
    finished: queue.SimpleQueue[Slot] = queue.SimpleQueue()
    client.holds.subscribe(list(left), finished.put)
    try:
        while left:
            awaited = [slot.id for slot in left] if client.in_worker and finished.empty() else []
            try:
                with client.lending(awaited, 1, False):
                    slot = finished.get(timeout=max(0, min(1, deadline - time.monotonic())))
            except queue.Empty:
                # By now a full wait, which explains itself and finds deadlocks, is worth its cost.
                rest = None if deadline == float("inf") else deadline - time.monotonic()
                if not (done := client.wait(list(left.values()), 1, rest)):
                    raise TimeoutError(
                        f"The time ran out with {plural(len(left), 'Ref')} not done."
                    ) from None
                slot = done[0]._slot
            if slot in left:
                yield left.pop(slot)
    finally:
        client.holds.unsubscribe(left, finished.put)
