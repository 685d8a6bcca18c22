"""One run of a `%%remote` cell: packed, placed, waited for and unpacked, on whichever thread drives it."""

from __future__ import annotations

import contextlib
import copy
import sys
import time
import uuid
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nbcluster.api import calls, session
from nbcluster.api.groups import PlacementGroup
from nbcluster.cells import pickler
from nbcluster.cells.merging import Base
from nbcluster.cells.orders import LARGE, Order, Outcome
from nbcluster.cells.stand_ins import Gathered
from nbcluster.client.client import EXPLAIN_AFTER
from nbcluster.client.connection import Connection
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref, value_of
from nbcluster.errors import ActorDiedError, ClusterLostError, ObjectLostError
from nbcluster.jupyter import copies, unpacking, verdict
from nbcluster.jupyter.copies import Key
from nbcluster.jupyter.destination import Labelled, StatusLine
from nbcluster.jupyter.homes import Away, WorkspaceProcess
from nbcluster.jupyter.ledger import Ledger, entries
from nbcluster.jupyter.options import CellOptions
from nbcluster.jupyter.packing import Packed, Packer
from nbcluster.jupyter.source import Source
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_duration
from nbcluster.protocol.request import Request
from nbcluster.worker import cell

if TYPE_CHECKING:
    from collections.abc import Callable

    from nbcluster.jupyter.workspaces import Workspace

KILL_AFTER = 5.0


@dataclass
class Result:
    updates: dict[str, Any] = field(default_factory=dict)
    """For each name its new value, or `DELETED`."""
    value: Any = None
    shown: tuple[dict[str, Any], dict[str, Any]] | None = None
    error: BaseException | None = None
    afterwards: list[Callable[[], None]] = field(default_factory=list)


def view_for(namespace: dict[str, Any], key: Key, keys: list[Key]) -> dict[str, Any]:
    """The namespace as one copy sees it: with its own entry of whatever was gathered over the same keys."""
    view = namespace.copy()
    for name in _entrywise(view, keys):
        view[name] = view[name]._entries[key]
    return view


def _entrywise(namespace: dict[str, Any], keys: list[Key]) -> set[str]:
    if keys == [None]:
        return set()
    return {name for name, each in namespace.items() if type(each) is Gathered and each.keys() == set(keys)}


class Job:
    def __init__(
        self, ledger: Ledger, options: CellOptions, source: Source, workspace: Workspace | None
    ) -> None:
        front = ledger.front
        self.options, self.source, self.workspace = options, source, workspace
        self.label, self.count, self.destination = front.label, front.count, front.here
        self.name = options.name or self.label
        self.line = StatusLine(self.destination)
        self.client = session.client()
        self.adopts = False
        """Whether the workspace is to report every variable that it has."""
        self._ledger = ledger
        self._requests = workspace.requests if workspace else copies.requests(self.client, options.layout)
        self._keys = list(self._requests)
        self._before: dict[str, Any] = {}
        self._packs: dict[Key, Packed] = {}
        self._refs: dict[Key, Ref[Any]] = {}
        self._gang: PlacementGroup | None = None
        self._began = time.monotonic()
        self._kill_at: float | None = None
        self._stopped: set[Key] = set()
        """The copies that were told to stop, by the user or because another rank failed."""
        self._by_user = False
        self._where = self._killed = ""

    @property
    def is_submitted(self) -> bool:
        return bool(self._refs)

    def _process(self, key: Key) -> WorkspaceProcess | None:
        return self.workspace.processes[key] if self.workspace else None

    def pack(self, namespace: dict[str, Any], check: Callable[[str], None]) -> None:
        """After this, changes to the notebook's variables do not reach the cell."""
        source, options, found = self.source, self.options, self.source.reads
        if isinstance(self.client, Connection):
            self.client.watcher.mentioned.update(name.partition(".")[0] for name in found.imports)
        order = Order(
            uuid.uuid4().hex,
            source.code,
            source.filename,
            source.flags,
            result_name="" if source.quiet else f"_{self.count}",
            always_bound=sorted(found.surely_assigned) if self._keys != [None] else [],
            sources={source.filename: source.code},
            limit=None if options.no_out else 0 if options.out else LARGE,
            widgets=self.destination.is_notebook,
        )
        packs: dict[Key, Packed] = {}
        with self._ledger.lock:
            before = namespace.copy()
            alike = not self.workspace and not _entrywise(before, self._keys)
            for key, request in self._requests.items():
                if alike and packs:
                    packs[key] = packs[self._keys[0]]
                    continue
                packer = Packer(
                    self._ledger, view_for(before, key, self._keys), found, self._process(key), check
                )
                packs[key] = packer.pack(self.client, copy.deepcopy(order), request.wants_gpu)
                if options.background or self._ledger.background:
                    packs[key].base = Base(obj for each in packs[key].inputs for obj in each.tracked)
                if self.adopts:
                    packs[key].order.retain = None
        self._before, self._packs = before, packs

    def submit(self) -> None:
        client, workspace, layout = self.client, self.workspace, self.options.layout
        requests = self._requests
        if not (workspace and workspace.started):
            if layout.ranks:
                self._gang = copies.reserve_gang(layout, workspace.name if workspace else self.name)
                while not self._wait([self._gang._ready], 1):
                    if self._by_user:
                        raise CancelledError(f"Cell {self.name} was cancelled.")
                self._gang.wait()
                requests = copies.seat_ranks(client, layout, self._gang)
            if workspace:
                workspace.start(requests, self._gang)
                self._gang = None
        surroundings = client.runtime_env()
        for key, packed in self._packs.items():
            tag = self._ledger.front.tag_for(client.id, self._output_of(key))
            origin, process = Origin(tag, self.label), self._process(key)
            request = replace(Request() if process else requests[key], name=self.options.name)
            actor, function = (process.actor, None) if process else (None, cell.run_once)
            template = calls.define(
                client, "cell", self.name, request, origin, surroundings, actor=actor, method="run"
            )
            arguments = calls.arguments(self.name, (packed.order, *packed.payloads), {}, function)
            self._refs[key] = client.submit(template, self.name, *arguments)

    def _output_of(self, key: Key) -> Any:
        return self.destination if key is None else Labelled(self.destination, copies.label(key))

    def _wait(self, refs: list[Ref[Any]], count: int) -> bool:
        """For half a second at most, with the status line kept up to date."""
        if self.client.wait(refs, count, 0.5, lend=False):
            return True
        elapsed, background = time.monotonic() - self._began, self.options.background
        story = self.client.glance(refs[0].id) if elapsed >= EXPLAIN_AFTER or background else None
        if story and story.state == "running":
            self._where = story.place + f" and {len(refs) - 1} more" * (len(refs) > 1)
            state = "Stopping" if self._stopped else "Running" + " in the background" * background
            self.line.say(f"{state} on {self._where} · {show_duration(int(elapsed))}")
        elif story:
            self.line.say(self.client.frontend.tell(story))
        return False

    def wait(self) -> None:
        while left := [ref for ref in self._refs.values() if value_of(ref) is None]:
            if self.options.layout.ranks and not self._stopped:
                if any((value := value_of(ref)) and value.note for ref in self._refs.values()):
                    self._stop("interrupt")
            if self._kill_at and time.monotonic() >= self._kill_at:
                self._stop("kill")
            self._wait(left, 1)

    def interrupt(self) -> None:
        """The first time a `KeyboardInterrupt` for the cell's code; the second time a kill."""
        self._stop("kill" if self._by_user else "interrupt")
        self._by_user = True

    def _stop(self, how: Any) -> None:
        # A node kills a task that does not stop, but leaves that choice to a workspace's notebook.
        self._kill_at = time.monotonic() + KILL_AFTER if how == "interrupt" and self.workspace else None
        if how == "kill":
            cost = f" Workspace {self.workspace.name!r} has ended with it." if self.workspace else ""
            self._killed = f"Cell {self.name} was killed, as it did not stop when interrupted.{cost}"
        for key, ref in list(self._refs.items()):
            if value_of(ref) is None:
                self._stopped.add(key)
                self.client.send(m.Cancel(ref.id, how))

    def close(self, farewell: str = "") -> None:
        """Give back whatever it holds, however it ended."""
        with contextlib.suppress(ClusterLostError):
            self._stop("cancel")
            if self._gang:
                self._gang.remove()
        took = show_duration(time.monotonic() - self._began)
        self.line.say(farewell and f"{farewell}{self._where and ' on ' + self._where} after {took}.")
        self._before, self._packs, self._refs, self._gang = {}, {}, {}, None

    def lost_an_input(self) -> bool:
        """Whether to pack and submit again, because a store lost its copy of something the notebook has."""
        return all(map(self._failed_to_load, self._refs.values()))

    def _failed_to_load(self, ref: Ref[Any]) -> bool:
        if not ((settled := value_of(ref)) and settled.error):
            return False
        try:
            ref.result()
        except Exception as error:
            return isinstance(error, ObjectLostError)
        return False

    def forget_inputs(self) -> None:
        self._ledger.forget_sent()
        for packed in self._packs.values():
            for home in packed.homes:
                home.is_lost()

    def unpack(self) -> Result:
        outcomes: dict[Key, Outcome] = {}
        failures: dict[Key, BaseException] = {}
        for key, ref in self._refs.items():
            try:
                outcomes[key] = ref.result()
            except Exception as error:
                failures[key] = error
                if self._killed and key in self._stopped:
                    failures[key] = CancelledError(self._killed)
                if isinstance(error, ActorDiedError) and (process := self._process(key)):
                    process.has_ended()
        if self.workspace and outcomes:
            self.workspace.has_run = True
        with self._ledger.lock:
            result, warnings = self._take_variables(outcomes)
        imports = self.source.reads.imports
        pickler.import_quietly(name for name in imports if name.partition(".")[0] in sys.modules)
        for warning in dict.fromkeys(warnings):
            self.destination.write("stderr", f"nbcluster: {warning}\n")
        stopped = self._stopped if self._by_user or len(self._stopped) < len(self._keys) else set()
        result.error = verdict.error_of(self, outcomes, failures, stopped, self._by_user, self._before)
        if not result.error:
            result.shown = verdict.shown(outcomes)
        result.value = result.updates.pop(f"_{self.count}", None)
        for key, outcome in outcomes.items():
            show = self._output_of(key).show
            result.afterwards += (partial(show, *message) for message in outcome.afterwards)
        return result

    def _take_variables(self, outcomes: dict[Key, Outcome]) -> tuple[Result, list[str]]:
        ledger, packs = self._ledger, self._packs
        arrivals = {
            key: unpacking.load(ledger, self.client, packs[key], outcome, self._process(key))
            for key, outcome in outcomes.items()
        }
        updates: dict[str, Any] = {}
        warnings: list[str] = []
        if None in arrivals:
            for index in arrivals[None].changes:
                unpacking.write_back(packs[None], arrivals[None], index)
            updates = dict(arrivals[None].bound)
        elif arrivals:
            entrywise = _entrywise(self._before, self._keys)
            updates, warnings = unpacking.combine(packs, outcomes, arrivals, self._before, entrywise)
        for key, packed in packs.items():
            if process := self._process(key):
                arrival = arrivals.get(key, unpacking.Arrival())
                unpacking.note_workspace(ledger, process, packed, outcomes.get(key), arrival, key is not None)
                process.needs |= self.source.reads.later
        return Result(updates), [
            *warnings,
            *(text for arrival in arrivals.values() for text in arrival.warnings),
        ]

    def show_value(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self.destination.show(
            "execute_result", {"data": data, "metadata": metadata, "execution_count": self.count}
        )

    def fetch_wanted(self, result: Result) -> None:
        """What `--out` names, once the results are in place."""
        namespace = self._ledger.namespace
        for name in self.options.out:
            if name not in namespace and not result.error:
                self.destination.write(
                    "stderr", f"nbcluster: --out names `{name}`, which the cell did not assign.\n"
                )
            for value in entries(namespace.get(name)):
                if isinstance(home := getattr(value, "__dict__", {}).get("_home"), Away):
                    home.fetch(value._name, limited=False)
