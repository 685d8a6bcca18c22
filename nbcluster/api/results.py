"""Putting values in the cluster, and waiting for those that come out."""

import time
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any, TypeVar, overload

from nbcluster.api import session
from nbcluster.client.completion import as_they_settle
from nbcluster.client.refs import Ref, client_of
from nbcluster.client.streams import Stream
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
    if isinstance(refs, dict | str | Ref) or not isinstance(refs, Iterable):
        wanted = "a Ref or a list of Refs" if function == "get" else "a list of Refs"
        raise TypeError(f"{function} takes {wanted}, not {a_kind(refs)}.")
    checked = list(refs)
    for ref in checked:
        if type(ref) is not Ref and type(ref) is not Stream:
            raise TypeError(
                f"{function} takes Refs, which .remote() and nbc.put() return, not {a_kind(ref)}."
            )
        if client_of(ref) is not client_of(checked[0]):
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
        return client_of(refs).get([refs], seconds(timeout))[0]
    if type(refs) is Stream:
        return refs.result(seconds(timeout))
    checked = _checked("get", refs)
    if Stream in map(type, checked):
        return _get_in_turn(checked, seconds(timeout))
    return client_of(checked[0]).get(checked, seconds(timeout)) if checked else []


def _get_in_turn(refs: list[Ref[Any]], timeout: float | None) -> list[Any]:
    began = time.monotonic()
    return [ref.result(timeout and max(0, began + timeout - time.monotonic())) for ref in refs]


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
    done = client_of(unique[0]).wait(unique, count, seconds(timeout))[:count]
    chosen = set(done)
    return done, [ref for ref in unique if ref not in chosen]


def as_completed(refs: Iterable[Ref[T]], timeout: float | None = None) -> Iterator[Ref[T]]:
    """Yield each Ref as it finishes. `timeout` is for all of them together.

    for ref in nbc.as_completed(refs):
        print(ref.result())
    """
    checked = _checked("as_completed", refs)
    limit = seconds(timeout)
    deadline = float("inf") if limit is None else time.monotonic() + limit
    return as_they_settle(checked, deadline)
