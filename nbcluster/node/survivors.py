"""A pool node's detached workspaces, which go on when their head has gone, until another head takes them."""

import contextlib
import os
import shutil
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from nbcluster.errors import ClusterError
from nbcluster.node.lease import NodeLease
from nbcluster.node.worker_pool import WorkerPool
from nbcluster.protocol import messages as m
from nbcluster.transport import invitation
from nbcluster.transport.invitation import Invitation

_KEPT_OUTPUT = 900_000
_FIRST = 10**9
"""The priority with which a workspace asks for the resources that it is using already."""


@dataclass
class _Workspace:
    lease: NodeLease
    task_spec: m.TaskSpec
    output: deque[m.Output] = field(default_factory=deque)
    """The end of what its latest cell has printed."""
    output_size: int = 0
    is_adrift: bool = False
    """No head knows of it."""
    old_tag: str | None = None

    def keep(self, output: m.Output) -> None:
        if self.output and self.output[-1].tag != output.tag:
            self.output.clear()
            self.output_size = 0
        self.output.append(output)
        self.output_size += len(output.text) + 100
        while self.output_size > _KEPT_OUTPUT and len(self.output) > 1:
            self.output_size -= len(self.output.popleft().text) + 100


class Survivors:
    def __init__(self, worker_pool: WorkerPool, mailbox: str, send: Callable[[m.Message], None]) -> None:
        """`mailbox` is the folder in which a later pool leaves its invitation. Empty if none would."""
        self.mailbox = mailbox
        self._worker_pool, self._send = worker_pool, send
        self._workspaces: list[_Workspace] = []
        self._defined: dict[str, m.TaskSpec] = {}
        self._busy_at = time.monotonic()

    def __bool__(self) -> bool:
        if self._workspaces:
            self._workspaces = [it for it in self._workspaces if it.lease.id in self._worker_pool.leases]
        return bool(self._workspaces)

    # While there is a head.

    def define(self, task_spec: m.TaskSpec) -> None:
        if task_spec.kind == "workspace" and task_spec.request.detached:
            self._defined[task_spec.id] = task_spec
        self._worker_pool.define(task_spec)

    def run(self, run: m.Run) -> None:
        task_spec, lease = self._defined.pop(run.task_spec, None), self._worker_pool.leases.get(run.lease)
        if task_spec and lease and task_spec.request.worker:  # Its constructor ran long ago.
            return self._send(m.Done(run.lease, run.id, m.Value(b"N.")))
        if task_spec and lease:
            self._workspaces.append(_Workspace(lease, task_spec))
            with contextlib.suppress(OSError):
                os.makedirs(self.mailbox, 0o700, exist_ok=True)
        self._worker_pool.run(run)

    def passing(self, messages: list[m.Message]) -> None:
        """Look at what is about to be sent, and readdress what an earlier notebook's cell prints."""
        for number, message in enumerate(messages):
            for each in self._workspaces if isinstance(message, m.Output) else ():
                if isinstance(message, m.Output) and message.actor == each.lease.actor:
                    each.keep(message)
                    if message.tag == each.old_tag:
                        messages[number] = replace(message, tag="")

    # Without one.

    def cast_off(self) -> None:
        """End all other work."""
        self._worker_pool.keep_only([each.lease for each in self._workspaces])
        self._busy_at = time.monotonic()
        for each in self._workspaces:
            each.is_adrift = True
            each.old_tag = each.output[-1].tag if each.output else None
            if worker := each.lease.worker:
                worker.send(m.HeadChanged(is_there=False))

    def idle_for(self, now: float) -> float:
        if any(each.lease.tasks for each in self._workspaces):
            self._busy_at = now
        return now - self._busy_at

    def take_invitation(self) -> Invitation | None:
        try:
            return invitation.take(self.mailbox)
        except (OSError, ClusterError):
            return None

    # With the next.

    def requests(self, node: str) -> tuple[m.TaskSpec, ...]:
        """What the head is to make each one from."""
        found = []
        for each in self._workspaces:
            if worker := each.lease.worker:
                request = replace(each.task_spec.request, node=node, worker=worker.id, priority=_FIRST)
                request = replace(request, gpu_ids=each.lease.gpus, gpu_memory=0)
                if each.task_spec.request.gpu_memory and not request.gpus:
                    request = replace(request, gpus=1)
                found.append(replace(each.task_spec, request=request, runtime_env="", refs=(), tag=""))
        return tuple(found)

    def adopt(self, message: m.Open) -> bool:
        """False if it is not for one of these."""
        adrift = (it for it in self._workspaces if it.is_adrift and it.lease.worker)
        found = next(
            (it for it in adrift if it.lease.worker and it.lease.worker.id == message.request.worker), None
        )
        if found is None or (worker := found.lease.worker) is None:
            return False
        found.is_adrift = False
        self._worker_pool.hand_over(found.lease, message)
        worker.send(m.HeadChanged(is_there=True))
        replayed, found.output, found.output_size = found.output, deque(), 0
        found.old_tag = replayed[-1].tag if replayed else None
        for output in replayed:
            self._send(replace(output, actor=message.actor))
        return True

    def close(self) -> None:
        if self.mailbox:
            shutil.rmtree(self.mailbox, ignore_errors=True)
