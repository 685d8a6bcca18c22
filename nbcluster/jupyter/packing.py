"""Collecting what one copy of a cell reads, and making an order of it."""

import linecache
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbcluster.cells import parcels, patches, reads, tracking
from nbcluster.cells.changes import fingerprint
from nbcluster.cells.merging import Base
from nbcluster.cells.orders import Input, Order, Resident, is_variable
from nbcluster.cells.parcels import Parcel
from nbcluster.cells.pickler import Mentions
from nbcluster.cells.reads import Reads
from nbcluster.cells.stand_ins import RemoteVariable
from nbcluster.cells.tracking import Kind
from nbcluster.client.client import Client
from nbcluster.errors import ClusterError, SerializationError
from nbcluster.jupyter.homes import Away, Kept, Synced, WorkspaceProcess, quoted
from nbcluster.jupyter.ledger import Ledger

_THE_SHELLS = ("get_ipython", "exit", "quit", "open", "__builtins__", "__builtin__")


@dataclass
class Packed:
    order: Order
    payloads: list[Any] = field(default_factory=list)
    inputs: list[Parcel] = field(default_factory=list)
    """The originals of `order.inputs`."""
    homes: list[Away] = field(default_factory=list)
    synced: dict[str, Synced] = field(default_factory=dict)
    """What the workspace will have, once the order has arrived."""
    base: Base | None = None
    """Given if something else may change the inputs before the cell ends."""


def synced(parcel: Parcel) -> Synced | None:
    """For a parcel of one name."""
    (value,) = parcel.values.values()
    parts = {id(obj) for obj in parcel.tracked if tracking.kind_of(obj) not in (Kind.CLASS, Kind.FUNCTION)}
    return Synced(value, parcel.pickled.digest(), parts) if parcel.pickled else None


def held_by(process: WorkspaceProcess, ledger: Ledger, view: Mapping[str, Any]) -> set[str]:
    """The names in a workspace whose binding in the notebook has not changed."""
    view = {
        name: each._home.fallback(each) if type(each) is RemoteVariable else each
        for name, each in view.items()
    }
    names = {name for name, known in process.synced.items() if name in view and view[name] is known.value}
    for name, value in view.items():
        if type(value) is RemoteVariable and value._name == name and _is_in(value._home, process):
            names.add(name)
    for copy in ledger.copies:
        if _is_in(copy.home, process):
            names.update(name for name, value in copy.values.items() if view.get(name, copy) is value)
    return names


def _is_in(home: object, process: WorkspaceProcess | None) -> bool:
    return isinstance(home, Kept) and home.process is process


class Packer:
    def __init__(
        self,
        ledger: Ledger,
        view: dict[str, Any],
        found: Reads,
        process: WorkspaceProcess | None,
        check: Callable[[str], None],
    ) -> None:
        """`view` is the namespace as this copy sees it.

        `check` raises for a name whose value is not ready.
        """
        self._ledger, self._view, self._found = ledger, view, found
        self._process, self._check = process, check
        self._seen: set[str] = set()
        self._parcels: dict[str, Parcel] = {}
        self._homes: dict[Away, dict[str, str]] = {}
        self._fetched: set[Away] = set()
        self._unusable: dict[str, ClusterError] = {}
        self._mentions = Mentions(words=set(found.attributes))

    def pack(self, client: Client, order: Order, for_gpu: bool) -> Packed:
        self._collect(self._found.names)
        self._prefer_originals()
        self._collect(self._found.quoted, optional=True)
        self._collect(self._sharers(for_gpu), optional=True)
        packed = Packed(order, homes=list(self._homes))
        self._add_inputs(client, packed)
        for home, names in self._homes.items():
            if _is_in(home, self._process) and all(name == theirs for name, theirs in names.items()):
                order.residents.append(Resident(names, None, fetched=home in self._fetched and not home.gpu))
            else:
                order.residents.append(Resident(names, len(packed.payloads), f"<borrowed {id(home)}>"))
                packed.payloads.append(home.payload(list(dict.fromkeys(names.values()))))
        order.unusable = self._unusable
        order.only_deleted = [name for name in self._found.deleted if name in self._view]
        order.modules = _submodules(self._mentions)
        for filename in self._mentions.files:
            order.sources.setdefault(filename, "".join(linecache.getlines(filename)))
        order.retain = sorted(held_by(self._process, self._ledger, self._view)) if self._process else []
        return packed

    def _collect(self, names: Iterable[str], optional: bool = False) -> None:
        todo, hidden = sorted(names), self._ledger.front.shell.user_ns_hidden
        for name in todo:
            if name in self._seen:
                continue
            self._seen.add(name)
            self._check(name)
            if name not in self._view or (name in _THE_SHELLS and self._view[name] is hidden.get(name)):
                continue
            value = self._view[name]
            if type(value) is RemoteVariable:
                self._take_stand_in(name, value)
            elif problem := self._take(name, value, todo):
                if not optional and name not in self._found.assigned:
                    raise problem
                self._unusable[name] = problem

    def _take(self, name: str, value: Any, todo: list[str]) -> ClusterError | None:
        namespace = self._ledger.namespace
        parcel = parcels.pack({name: value}, namespace)
        if isinstance(parcel.error, ClusterError):
            return parcel.error
        if parcel.error:
            return SerializationError(
                f"`{name}` cannot be sent to the cluster, as it cannot be pickled: "
                f"{parcels.why_unpicklable(parcel, namespace)}. Make that object in the remote cell; "
                "with --workspace NAME it lasts between cells."
            )
        self._parcels[name] = parcel
        self._mentions.add(parcel.mentions)
        todo += sorted(parcel.mentions.names)
        if type(value) is str and self._mentions.words & reads.PANDAS_EXPRESSIONS:
            todo += reads.at_names(value[:10_000])
        return None

    def _take_stand_in(self, name: str, stand_in: RemoteVariable) -> None:
        home = stand_in._home
        at_home = _is_in(home, self._process) and stand_in._name == name
        if isinstance(home, Kept) and not at_home:
            home.is_lost()
        if problem := None if at_home else home.problem(stand_in._name):
            if name in self._found.needed:
                raise problem
            self._unusable[name] = problem
        elif not isinstance(home, Away):
            self._unusable[name] = stand_in._refusal()
        elif home not in self._homes:
            self._homes[home] = {
                other: each._name
                for other, each in self._view.items()
                if type(each) is RemoteVariable and each._home is home
                if each._name == other or other == name or other in self._found.names
            }
            if home.borrowed:
                self._view[f"<borrowed {id(home)}>"] = home.borrowed
                self._collect([f"<borrowed {id(home)}>"])
            self._collect(
                home.needs | (self._process.needs if at_home and self._process else set()), optional=True
            )

    def _prefer_originals(self) -> None:
        """Looking at a fetched copy does not change what a remote cell gets."""
        for copy in list(self._ledger.copies):
            names = {name for name, value in copy.values.items() if self._view.get(name, copy) is value}
            if names.isdisjoint(self._parcels) or not (copy.home.gpu or _is_in(copy.home, self._process)):
                continue
            groups = map(parcels.values_of, parcels.sharing(list(self._parcels.values())))
            alone = all(names.issuperset(group) or names.isdisjoint(group) for group in groups)
            unchanged = alone and fingerprint(copy.values, self._ledger.namespace) == copy.digest
            if unchanged and not copy.home.is_lost():
                for name in names:
                    self._view[name] = copy.home.stand_in(name)
                    self._parcels.pop(name, None)
                self._fetched.add(copy.home)
                self._seen -= names
                self._collect(names)
            elif copy.home.gpu:
                self._ledger.copies.remove(copy)
                self._ledger.front.notice(
                    f"This cell gets the notebook's CPU copy of {quoted(sorted(names))}, as the one "
                    "on the GPU is out of date or gone. Move it to the GPU again."
                )

    def _sharers(self, for_gpu: bool) -> list[str]:
        """Names that the cell does not read, but that must change with those it does.

        They are the objects that cannot be written back, such as the figure around an axes. On a GPU they
        are also the holders of tensors that may move there, such as a model's optimizer.
        """
        sent = list(self._parcels.values())
        tracked = (obj for parcel in sent for obj in parcel.tracked) if for_gpu else ()
        tensors = {id(obj) for obj in tracked if tracking.kind_of(obj) is Kind.TENSOR}
        found = []
        for name, value in self._view.items() if sent else ():
            if name in self._seen or name.startswith("_") or name == "Out":
                continue
            replaced = tracking.kind_of(value) in patches.REPLACED
            if replaced and any(id(value) in parcel.memo for parcel in sent):
                found.append(name)
            else:
                parts = map(id, tracking.walk([value], None, 20_000) if tensors else ())
                found += [name] * (not tensors.isdisjoint(parts))
        return found

    def _add_inputs(self, client: Client, packed: Packed) -> None:
        known = self._process.synced if self._process else {}
        for name, parcel in self._parcels.items() if self._process else ():
            if is_variable(name) and (now := synced(parcel)):
                packed.synced[name] = now

        def is_same(name: str) -> bool:
            return name in known and name in packed.synced and known[name].value is packed.synced[name].value

        for group in parcels.sharing(list(self._parcels.values())):
            parcel = (
                group[0]
                if len(group) == 1
                else parcels.pack(parcels.values_of(group), self._ledger.namespace)
            )
            names = list(parcel.values)
            has_it = all(is_same(name) and known[name].digest == packed.synced[name].digest for name in names)
            if has_it and (outline := parcel.outline()):
                packed.order.inputs.append(Input(names, None, outline))
            else:
                payload, outline = self._ledger.payload(client, parcel)
                edited = len(names) == 1 and is_same(names[0])
                packed.order.inputs.append(Input(names, len(packed.payloads), outline, edited))
                packed.payloads.append(payload)
            parcel.memo, parcel.pickled = {}, None
            packed.inputs.append(parcel)


def _submodules(mentions: Mentions) -> list[str]:
    """Those that the notebook has imported and the code seems to use, as in `xml.dom.minidom.parse`."""
    found = sorted(mentions.modules)
    for package in found:
        found += (name for word in mentions.words if (name := f"{package}.{word}") in sys.modules)
    return found[len(mentions.modules) :]
