"""What the notebook knows about copies of its variables: what was sent, and what was fetched."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbcluster.cells import parcels
from nbcluster.cells.changes import fingerprint
from nbcluster.cells.parcels import Parcel
from nbcluster.cells.pickler import Namespace
from nbcluster.cells.stand_ins import Gathered, Home, RemoteVariable
from nbcluster.client.client import Client
from nbcluster.client.refs import Ref, client_of
from nbcluster.jupyter.front import NotebookFrontend
from nbcluster.jupyter.homes import Away, Kept, Stored
from nbcluster.protocol.messages import INLINE_LIMIT
from nbcluster.values import pickling
from nbcluster.values.pickling import Pickled

if TYPE_CHECKING:
    from nbcluster.jupyter.background import Background


@dataclass
class Sent:
    """A large input that a store holds."""

    ref: Ref[Pickled]
    ids: dict[str, int]
    outline: bytes | None = None


@dataclass
class Copy:
    """Values fetched from a GPU or a workspace. While they are unchanged, remote cells get the originals."""

    home: Away
    values: dict[str, Any]
    digest: bytes | None


def entries(value: Any) -> list[Any]:
    return list(value._entries.values()) if type(value) is Gathered else [value]


def is_bound(namespace: Mapping[str, Any], name: str, identity: int) -> bool:
    return name in namespace and identity in map(id, entries(namespace[name]))


def stand_ins(namespace: Namespace) -> Iterator[tuple[str, RemoteVariable]]:
    for name, value in namespace.copy().items():
        if type(value) in (RemoteVariable, Gathered):
            yield from ((name, each) for each in entries(value) if type(each) is RemoteVariable)


class Ledger:
    def __init__(self, front: NotebookFrontend) -> None:
        self.front = front
        self.lock = threading.RLock()
        """Held while variables are packed or put in place, which background cells do from their threads."""
        self.copies: list[Copy] = []
        self.background: list[Background] = []
        """The background cells that have not finished, oldest first."""
        self._sent: dict[bytes, Sent] = {}

    @property
    def namespace(self) -> Namespace:
        namespace: Namespace = self.front.shell.user_ns
        return namespace

    def payload(self, client: Client, parcel: Parcel) -> tuple[Pickled | Ref[Pickled], bytes | None]:
        """What to send for an input as it is now, and the outline to find its objects by, if any."""
        pickled = parcel.pickled
        assert pickled
        if pickled.size <= INLINE_LIMIT:
            return Pickled(pickled.data, list(map(_private, pickled.buffers)), pickled.refs), None
        digest, ids = pickled.digest(), {name: id(value) for name, value in parcel.values.items()}
        sent = self._sent.get(digest)
        if sent is None or client_of(sent.ref) is not client:
            self._sent = {key: old for key, old in self._sent.items() if old.ids != ids}
            sent = self._sent[digest] = Sent(client.put(pickling.dumps(pickled), "a cell's input"), ids)
        sent.ids = ids
        return sent.ref, sent.outline

    def forget_sent(self) -> None:
        self._sent = {}

    def names_bound_to(self, home: Home) -> list[str]:
        return [each._name for _, each in stand_ins(self.namespace) if each._home is home]

    def fetched(self, home: Away, values: dict[str, Any]) -> None:
        namespace = self.namespace
        with self.lock:
            gathered = [value._entries for value in namespace.copy().values() if type(value) is Gathered]
            expected = [each.expected for each in self.background]  # A fetch is not the user's rebinding.
            for holder in (namespace, namespace.get("_oh", {}), *gathered, *expected):
                for key, each in holder.copy().items():
                    if type(each) is RemoteVariable and each._home is home and each._name in values:
                        holder[key] = values[each._name]
            hook = self.front.shell.displayhook  # It stops setting `_` if that differs from its own record.
            for name in ("_", "__", "___"):
                if type(each := getattr(hook, name)) is RemoteVariable and each._home is home:
                    setattr(hook, name, namespace.get(name, ""))
            if home.gpu or isinstance(home, Kept):
                self.copies.append(Copy(home, values, fingerprint(values, namespace)))
            elif isinstance(home, Stored) and not home.borrowed:
                parcel = parcels.pack(values, namespace)
                if parcel.pickled and parcel.size > INLINE_LIMIT and (outline := parcel.outline()):
                    ids = {name: id(value) for name, value in values.items()}
                    self._sent[parcel.pickled.digest()] = Sent(home.ref, ids, outline)

    def prune(self) -> None:
        """Let go of what belongs to names that have been rebound."""
        namespace = self.namespace
        self._sent = {
            digest: sent
            for digest, sent in self._sent.items()
            if any(is_bound(namespace, *pair) for pair in sent.ids.items())
        }
        self.copies = [
            copy
            for copy in self.copies
            if any(is_bound(namespace, name, id(value)) for name, value in copy.values.items())
        ]


def _private(buffer: memoryview) -> memoryview:
    return memoryview(bytes(buffer) if buffer.readonly else bytearray(buffer))
