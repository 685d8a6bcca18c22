"""Getting pickles into the cluster and out again: in a message if small, else through a store."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nbcluster import system
from nbcluster.client import segment_files
from nbcluster.client.refs import Ref
from nbcluster.errors import ClusterError, ClusterLostError, ObjectLostError, SerializationError
from nbcluster.protocol import messages as m
from nbcluster.store import store_server, transfer
from nbcluster.values import layout, pickling
from nbcluster.values.pickling import Pickled

if TYPE_CHECKING:
    from nbcluster.client.client import Client

MOST_REFS = 1_000_000
_STORE_PATIENCE = 15.0
_ASKED_AT_ONCE = 500
_LARGEST_CODE = 16 * 10**6
"""Anything larger is mostly data, such as a global array."""


def pack(client: Client, pickled: Pickled, is_code: bool = False) -> m.Value:
    """Nothing of the original is read after this returns. Keep `pickled` until the value is sent.

    Code is kept by the head where nodes come and go, as all work that uses it would be lost along with it.
    """
    data = pickled.data
    if type(data) is bytes and len(data) <= m.INLINE_LIMIT and not (pickled.buffers or pickled.refs):
        return m.Value(data)
    segment = _store(client, pickled, is_code) if pickled.size > m.INLINE_LIMIT else ""
    data = b"" if segment else layout.inline(pickled)
    if not pickled.refs:
        return m.Value(data)
    if len(pickled.refs) > MOST_REFS:
        raise SerializationError(f"One value can hold at most {MOST_REFS:,} Refs. Split it.")
    for ref in pickled.refs:
        if ref._client is not client:
            raise ClusterLostError(f"{ref!r} belongs to a cluster that has been shut down. Compute it again.")
    return m.Value(data, tuple({ref.id: None for ref in pickled.refs}), segment)


def _announce(client: Client, size: int, store: str) -> Ref[Any]:
    ref = client.new_ref("a stored value", m.Value())
    client.send(m.Announce(ref.id, size, store))
    return ref


def _nearby_stores(client: Client) -> list[m.Source]:
    return [client.node_store] if client.node_store else client.ask(m.ListStores(system.machine_id()))


def _store(client: Client, pickled: Pickled, is_code: bool) -> str:
    parts = layout.pieces(pickled)
    size = sum(map(len, parts))
    is_for_head = is_code and size <= _LARGEST_CODE and not client.is_embedded
    # What a worker kept would escape its node's watch over memory.
    fd, write = None, layout.write_segment if client.in_worker else segment_files.write
    try:
        for store in [] if is_for_head else _nearby_stores(client):
            ref = _announce(client, size, store.name)
            try:
                fd = write(parts) if fd is None else fd
                store_server.put(
                    store.path,
                    store.name,
                    ref.id,
                    fd,
                    None if client.in_worker else _STORE_PATIENCE + size / 2e7,
                )
            except OSError:
                continue
            pickled.refs.append(ref)
            return ref.id
    finally:
        if fd is not None:
            os.close(fd)
    ref = _announce(client, size, m.HEAD)
    try:
        (_write_in_place if client.is_embedded else _upload)(client, ref.id, parts)
    except LookupError as error:
        raise ClusterError(f"The head cannot store this value: {error}.") from None
    pickled.refs.append(ref)
    return ref.id


def _write_in_place(client: Client, segment: str, parts: list[Any]) -> None:
    path = client.ask(m.OpenFile(segment))
    try:
        with open(path, "r+b") as file:
            file.writelines(parts)
    except OSError as error:
        raise LookupError(f"writing to its disk failed ({error.strerror})") from None


def _upload(client: Client, segment: str, parts: list[Any]) -> None:
    waits: deque[Callable[[float | None], bytes]] = deque()
    for number, chunk in enumerate(layout.chunks(parts, m.CHUNK)):
        if len(waits) >= transfer.IN_FLIGHT:
            waits.popleft()(None)
        waits.append(client.replies.request(lambda id: m.Write(id, segment, number * m.CHUNK, chunk)))  # noqa: B023
    for wait in waits:
        wait(None)


def with_data(client: Client, values: Sequence[m.Value]) -> Iterator[m.Value]:
    """The values, with the data that the head has withheld. It is fetched as needed, for many at a time."""
    withheld = deque(value.withheld for value in values if value.withheld)
    fetched: deque[bytes] = deque()
    for value in values:
        if value.withheld:
            fetched = fetched or deque(client.ask(m.Fetch(list(islice(withheld, _ASKED_AT_ONCE)))))
            withheld.popleft()
            if data := fetched.popleft():
                value = replace(value, data=data, withheld="")
        yield value


def load(client: Client, value: m.Value, what: str) -> Any:
    """Unpack and unpickle it. Most values are a small pickle and no more."""
    if layout.is_plain_pickle(value.data):
        return pickling.loads_parts(value.data, None, what)
    return pickling.loads(unpack(client, value), what)


def unpack(client: Client, value: m.Value, progress: transfer.Progress | None = None) -> Pickled:
    if value.withheld and (value := next(with_data(client, [value]))).withheld:
        raise ObjectLostError("The cluster no longer has this value. Run what made it once more.")
    segment = value.segment
    if not segment:
        return layout.from_inline(value.data)
    if client.node_store:
        return layout.from_segment(store_server.get(client.node_store.path, segment))

    def ways(source: m.Source, size: int) -> Iterator[Callable[[], int]]:
        if source.machine == system.machine_id():
            yield lambda: store_server.get(source.path, segment, _STORE_PATIENCE)
        yield lambda: transfer.download(
            transfer.RelayedChunkSource(client.replies, source.name), segment, size, progress
        )

    return layout.from_segment(transfer.pull(client.replies, segment, ways))
