"""From a Ref that has settled to its value or its error, also when its copies were lost meanwhile."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from nbcluster.client import shipping
from nbcluster.client.refs import Ref, Slot
from nbcluster.errors import ObjectLostError
from nbcluster.protocol import messages as m
from nbcluster.values import pickling
from nbcluster.values.pickling import Pickled

if TYPE_CHECKING:
    from nbcluster.client.client import Client


def load(client: Client, value: m.Value, name: str, pickled: Pickled | None = None) -> Any:
    """`pickled` is the value unpacked, if that has been done."""
    if not (pickled or value.error):
        return shipping.load(client, value, f"The value of {name}")
    pickled = pickled or shipping.unpack(client, value)
    if value.error:
        from nbcluster.client.outcomes import error_of

        raise error_of(value, pickled)
    return pickling.loads(pickled, f"The value of {name}")


def load_all(client: Client, refs: Sequence[Ref[Any]], deadline: float | None) -> list[Any]:
    values: list[Any] = [ref._slot.value for ref in refs]
    if not any(value.segment or value.withheld for value in values):
        return [load(client, value, ref._slot.name) for ref, value in zip(refs, values, strict=True)]
    # A value that is ready, but is not here, cannot be read without the head.
    while deadline is not None and client.absence and not client.lost:
        if time.monotonic() >= deadline:
            away = next(ref for ref, it in zip(refs, values, strict=True) if it.segment or it.withheld)
            raise client.timeout_error("The value could not be fetched in time.", away.id)
        time.sleep(0.05)
    return [each() for each in loaders(client, refs, deadline)]


def loaders(
    client: Client, refs: Sequence[Ref[Any]], deadline: float | None = None
) -> Iterator[Callable[[], Any]]:
    """For each Ref, a function that returns its value or raises its error."""
    values: list[Any] = [ref._slot.value for ref in refs]
    for ref, value in zip(refs, shipping.with_data(client, values), strict=True):
        yield partial(_load_slot, client, ref._slot, value, deadline)


def _load_slot(client: Client, slot: Slot, value: m.Value, deadline: float | None) -> Any:
    while True:
        try:
            pickled = shipping.unpack(client, value)
        except ObjectLostError:
            lost, value = value, _latest_value(client, slot, deadline)
            if value.segment == lost.segment:
                raise
        else:
            return load(client, value, slot.name, pickled)


def refresh(client: Client, ref: Ref[Any], timeout: float) -> m.Value | None:
    """For a value whose copies are lost: what the head has now, or None while it is computed again."""
    return _ask_again(client, ref._slot, timeout).value


def _ask_again(client: Client, slot: Slot, timeout: float | None) -> Slot:
    again = client.holds.ask_again(slot)
    client.ask(m.Ping(), timeout)
    slot.value = again.value or slot.value
    return again


def _latest_value(client: Client, slot: Slot, deadline: float | None) -> m.Value:
    """Wait for it, if it is being computed again."""
    again = _ask_again(client, slot, None)
    if again.value is None:
        client.wait_for_slots(
            [again], 1, None if deadline is None else deadline - time.monotonic(), True, False
        )
    if again.value is None:
        raise client.timeout_error("The time ran out while a lost value was computed again.", slot.id)
    slot.value = again.value
    return again.value
