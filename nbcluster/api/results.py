"""Putting values in the cluster, and waiting for those that come out."""

import queue
import time
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any, TypeVar, overload

from nbcluster.api import session
from nbcluster.client.refs import Ref, Slot
from nbcluster.errors import ClusterLostError
from nbcluster.protocol.amounts import a_kind, parse_count, parse_duration, plural
from nbcluster.values import pickling

T = TypeVar("T")


def put(value: T) -> Ref[T]:
    """Copy a value into the cluster once, so that many tasks can share it.

    data = nbc.put(big_array)
    refs = [fit.remote(data, seed) for seed in range(8)]
    """
    return session.client().put(pickling.dumps(value), f"put({type(value).__name__})")


def _checked(function: str, refs: Any) -> list[Ref[Any]]:
    if isinstance(refs, dict | str) or not isinstance(refs, Iterable):
        wanted = "a Ref or a list of Refs" if function == "get" else "a list of Refs"
        raise TypeError(f"{function} takes {wanted}, not {a_kind(refs)}.")
    checked = list(refs)
    for ref in checked:
        if type(ref) is not Ref:
            raise TypeError(
                f"{function} takes Refs, which .remote() and nbc.put() return, not {a_kind(ref)}."
            )
        if ref._client is not checked[0]._client:
            raise ClusterLostError("Some of these Refs belong to a cluster that has been shut down.")
    return checked


def seconds(timeout: Any) -> float | None:
    if timeout is None or timeout == float("inf"):
        return None
    return 0.0 if isinstance(timeout, Real) and float(timeout) <= 0 else parse_duration("timeout", timeout)


@overload
def get(refs: Ref[T], timeout: float | None = None) -> T: ...


@overload
def get(refs: Iterable[Ref[T]], timeout: float | None = None) -> list[T]: ...


def get(refs: Any, timeout: float | None = None) -> Any:
    """Wait for a Ref's value, or for a list of them. Raises what the task raised.

    nbc.get(ref)
    nbc.get(refs, timeout=5)    # TimeoutError after 5 s; the tasks go on
    """
    if type(refs) is Ref:
        return refs._client.get([refs], seconds(timeout))[0]
    checked = _checked("get", refs)
    return checked[0]._client.get(checked, seconds(timeout)) if checked else []


def wait(
    refs: Iterable[Ref[T]], num_returns: int = 1, timeout: float | None = None
) -> tuple[list[Ref[T]], list[Ref[T]]]:
    """Wait until `num_returns` Refs are done. Returns that many, and the rest, each in the order given.

        done, pending = nbc.wait(refs)

    When the time is up it returns fewer, and raises nothing.
    """
    unique = list(dict.fromkeys(_checked("wait", refs)))
    count = parse_count("num_returns", num_returns)
    if not unique:
        return [], []
    if count > len(unique):
        raise ValueError(
            f"num_returns is {count}, but it was given only {plural(len(unique), 'different Ref')}."
        )
    done = unique[0]._client.wait(unique, count, seconds(timeout))[:count]
    chosen = set(done)
    return done, [ref for ref in unique if ref not in chosen]


def as_completed(refs: Iterable[Ref[T]], timeout: float | None = None) -> Iterator[Ref[T]]:
    """Yield each Ref as it finishes. `timeout` is for all of them together.

    for ref in nbc.as_completed(refs):
        print(ref.result())
    """
    left = {ref._slot: ref for ref in _checked("as_completed", refs)}
    limit = seconds(timeout)
    return _as_completed(left, float("inf") if limit is None else time.monotonic() + limit)


def _as_completed(left: dict[Slot, Ref[T]], deadline: float) -> Iterator[Ref[T]]:
    if not left:
        return
    client = next(iter(left.values()))._client
    finished: queue.SimpleQueue[Slot] = queue.SimpleQueue()
    client.holds.subscribe(list(left), finished.put)
    try:
        while left:
            try:
                with client.lending(list(left) if client.home and finished.empty() else [], 1, False):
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
