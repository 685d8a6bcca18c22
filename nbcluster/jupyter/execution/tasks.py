"""The tasks that run the copies of one cell: reserving their gang, submitting, watching and stopping them."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from msgspec.structs import replace

from nbcluster.api import calls, session
from nbcluster.api.groups import PlacementGroup
from nbcluster.cells.messages import Outcome
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref, value_of, when_settled
from nbcluster.errors import ActorDiedError, ClusterLostError
from nbcluster.jupyter.execution import layouts
from nbcluster.jupyter.execution.layouts import CellOptions, Key
from nbcluster.jupyter.execution.planning import Plan
from nbcluster.jupyter.execution.workspaces import Workspace
from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.worker import cell

_ESCALATION: tuple[m.StopKind, ...] = ("ask", "abort", "kill")


class CellTasks:
    def __init__(self, options: CellOptions, name: str, workspace: Workspace | None) -> None:
        self._options, self._name, self._workspace = options, name, workspace
        self.client = session.client()
        self.requests = workspace.requests if workspace else layouts.requests(self.client, options.layout)
        self.refs: dict[Key, Ref[Any]] = {}
        self.stopped: set[Key] = set()
        """The copies that were told to stop, by the user or because another rank failed."""
        self.interrupts = 0
        """How often the user has asked."""
        self.interrupted_at = 0.0
        self._gang: PlacementGroup | None = None
        self._was_killed = False

    def reserve(self, wake: Callable[[], None]) -> bool:
        """True once the cell can be submitted. Ranks first need all their resources at once."""
        workspace, layout = self._workspace, self._options.layout
        if workspace and workspace.started:
            return True
        if layout.ranks:
            if not self._gang:
                self._gang = layouts.reserve_gang(layout, workspace.name if workspace else self._name)
                when_settled(self._gang._ready, wake)
            if self.awaited():
                return False
            self._gang.wait()
            self.requests = layouts.seat_ranks(self.client, layout, self._gang)
        if workspace:
            workspace.start(self.requests, self._gang)
            self._gang = None
        return True

    def submit(
        self, key: Key, plan: Plan, origin: Origin, runtime_env: Ref[Any] | None, wake: Callable[[], None]
    ) -> None:
        client, name, actor = self.client, self._name, plan.process.actor if plan.process else None
        request = Request() if actor else self.requests[key]
        request = replace(request, name=self._options.name, near=plan.near, files=self._options.files)
        function = None if actor else cell.run_once
        arguments = calls.arguments(name, (plan.request, *plan.payloads), {}, function)
        task_spec = calls.define(
            client, "cell", name, request, origin, runtime_env, actor=actor, method="run"
        )
        self.refs[key] = client.submit(task_spec, name, *arguments)
        when_settled(self.refs[key], wake)

    def awaited(self) -> list[Ref[Any]]:
        """The copies that have not ended, or before they are submitted, the gang if it is not ready."""
        refs = list(self.refs.values()) or ([self._gang._ready] if self._gang else [])
        return [ref for ref in refs if value_of(ref) is None]

    def watch(self) -> bool:
        """True once every copy has ended. One rank's failure stops the others."""
        if not self.awaited():
            return True
        if self.client.lost:
            raise ClusterLostError(self.client.lost)
        if self._options.layout.ranks and not self.stopped:
            if any((value := value_of(ref)) and value.note for ref in self.refs.values()):
                self._stop("interrupt")
        return False

    def interrupt(self) -> None:
        """First a `KeyboardInterrupt`, then a kill that saves what it can, and then a kill at once."""
        self._stop(_ESCALATION[min(self.interrupts, 2)])
        self.interrupts, self.interrupted_at = self.interrupts + 1, time.monotonic()

    @property
    def by_user(self) -> bool:
        return bool(self.interrupts)

    def _stop(self, how: m.StopKind) -> None:
        self._was_killed |= how in ("abort", "kill")
        for key, ref in list(self.refs.items()):
            if value_of(ref) is None:
                self.stopped.add(key)
                self.client.send(m.Cancel(ref.id, how))

    def results(self) -> tuple[dict[Key, Outcome], dict[Key, BaseException]]:
        """The outcomes, and the errors of the copies that have none."""
        outcomes: dict[Key, Outcome] = {}
        failures: dict[Key, BaseException] = {}
        for key, ref in self.refs.items():
            try:
                outcomes[key] = ref.result()
            except Exception as error:
                if isinstance(error, ClusterLostError) and self.client.lost and not self.client.ended:
                    raise
                was_killed = key in self.stopped and (self._was_killed or isinstance(error, ActorDiedError))
                failures[key] = self._killing() if was_killed else error
                if isinstance(error, ActorDiedError) and self._workspace:
                    self._workspace.processes[key].has_ended()
        if (
            failures
            and not self.client.lost
            and (peers := session.peers_of(self.client))
            and peers.has_mirrors
        ):
            peers.collect([])  # A worker that was killed could not wait for its files to arrive.
        return outcomes, failures

    def _killing(self) -> CancelledError:
        cost = f" Workspace {self._workspace.name!r} has ended with it." if self._workspace else ""
        return CancelledError(f"Cell {self._name} was killed, as it did not stop when interrupted.{cost}")

    def close(self) -> None:
        """Give back whatever it holds, however it ended."""
        with contextlib.suppress(ClusterLostError):
            self._stop("cancel")
            if self._gang:
                self._gang.remove()
        self.refs, self._gang = {}, None
