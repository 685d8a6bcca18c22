"""A node's loop: from joining a head until it is stopped, or has neither a head nor detached workspaces."""

import logging
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nbcluster import system
from nbcluster.errors import ClusterLostError
from nbcluster.node import hardware, journal, reaper
from nbcluster.node.gpus import Devices
from nbcluster.node.monitor import Monitor
from nbcluster.node.storage import Storage
from nbcluster.node.survivors import Survivors
from nbcluster.node.worker_handle import WorkerHandle, WorkerState
from nbcluster.node.worker_pool import WorkerPool
from nbcluster.protocol import messages as m
from nbcluster.protocol import peers
from nbcluster.protocol.amounts import show_amount, show_duration, show_ids
from nbcluster.protocol.keys import Keys
from nbcluster.protocol.settings import NodeSettings
from nbcluster.protocol.states import checked_transition
from nbcluster.transport.invitation import Invitation
from nbcluster.transport.loop import Loop
from nbcluster.transport.replies import Replies
from nbcluster.transport.uplink import HEAD_SILENCE, AnyUplink

if TYPE_CHECKING:
    from nbcluster.node.mirrors import Mirrors

log = logging.getLogger("nbcluster")
TICK = 0.1
_BATCH_FOR = 0.001
"""Seconds for which tiny tasks' results pile up. Waking for each would cost more than the task does."""
DRAIN_AHEAD = 120.0
"""The most seconds before its allocation ends at which a node starts to drain."""


class AgentState(Enum):
    JOINING = auto()
    SERVING = auto()
    DRAINING = auto()
    """Its allocation is about to end, and it has told the head so."""
    STOPPING = auto()
    """The head has told it to stop, and it is sending back the last files."""
    ALONE = auto()
    """It has no head, and lives on for its detached workspaces."""


AGENT_TRANSITIONS: dict[AgentState, set[AgentState]] = {
    AgentState.JOINING: {AgentState.SERVING, AgentState.ALONE},
    AgentState.SERVING: {AgentState.DRAINING, AgentState.STOPPING, AgentState.ALONE},
    AgentState.DRAINING: {AgentState.STOPPING, AgentState.ALONE},
    AgentState.STOPPING: set(),
    AgentState.ALONE: {AgentState.JOINING},
}


class Stopped(Exception):
    """The node is to end, not to join again."""


class LetGo(Stopped):
    """Likewise, unless it has detached workspaces."""


class Refused(Exception):
    """The head will not have a node of this name."""


class Agent:
    def __init__(self, settings: NodeSettings, devices: Devices, loop: Loop, process: str) -> None:
        self._settings, self._devices, self._loop, self._process = settings, devices, loop, process
        self._outbox: list[m.Message] = []
        self._replies = Replies(process, self._post)
        self._mirrors: Mirrors | None = None
        self._child_ended = False
        self._state = AgentState.JOINING
        self._stop_reason = ""
        self._drain_at = float("inf")
        self._on_joined: Callable[[], None] = lambda: None
        self._kernel_pid = settings.parent.pid if settings.parent else 0
        self.invitation: Invitation | None = None
        """From a pool that wants this node's detached workspaces for its own head."""

    def _change_state(self, state: AgentState) -> None:
        self._state = checked_transition(AGENT_TRANSITIONS, self._state, state)

    def _post(self, message: m.Message) -> None:
        """Send to the head, from any thread."""
        self._loop.post(lambda: self._outbox.append(message))

    def prepare(self, cleanup: ExitStack, keys: Keys | None, host: str) -> None:
        """Start the store and the worker pool. `cleanup` stops them."""
        settings, loop, send = self._settings, self._loop, self._outbox.append
        if settings.directory:
            self._directory = tempfile.mkdtemp(prefix="n", dir=settings.directory)
        else:
            self._directory = system.private_directory()
        cleanup.callback(shutil.rmtree, self._directory, ignore_errors=True)
        memory = settings.memory or min(hardware.memory_limits().values()) // settings.share[1]
        mailbox = settings.mailboxes and os.path.join(os.path.expanduser(settings.mailboxes), self._process)
        self._spec = m.NodeSpec(
            settings.name, settings.cpus, settings.cpu_ids, memory, self._devices.gpus, settings.resources,
            settings.labels, settings.max_workers, os.getpid(), host if keys else socket.gethostname(),
            system.machine_id(), pool=settings.pool, job=settings.job, mailbox=mailbox,
        )  # fmt: skip
        self._open_storage(keys, host)
        cleanup.callback(self._close_storage)
        cleanup.callback(self._replies.set_lost, "the node is stopping")
        cleanup.callback(lambda: self._mirrors.close() if self._mirrors else None)
        signal.signal(signal.SIGCHLD, self._note_child)
        self._worker_pool = worker_pool = WorkerPool(
            loop, self._spec, self._devices, settings.idle_timeout, send, pins=not settings.shares_cores
        )
        worker_pool.on_question = self._worker_asks
        cleanup.callback(reaper.kill_all, worker_pool)
        self.survivors = survivors = Survivors(worker_pool, mailbox, send)
        cleanup.callback(survivors.close)
        self._monitor = Monitor(self._spec, worker_pool, self._devices, self._storage.object_store)
        cleanup.callback(self._monitor.close)
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.TaskSpec: survivors.define if mailbox else worker_pool.define,
            m.Open: self._open,
            m.Run: survivors.run if mailbox else worker_pool.run,
            m.Recall: worker_pool.recall,
            m.Interrupt: worker_pool.interrupt,
            m.Close: self._close,
            m.Relay: worker_pool.relay,
            m.Forget: self._forget,
            m.Read: lambda it: send(m.Answer(it.id, self._storage.object_store.read(it.segment, it.offset))),
            m.Answer: self._take_answer,
            m.Replicate: lambda message: self._storage.replicate(message),
            m.Ask: self._answer_query,
            m.Forward: lambda it: self._with_mirrors().answer(it.id, peers.decode(it.query), send),
            m.Stop: self._stop,
        }
        if settings.ends_at:
            self._drain_at = settings.ends_at - min(DRAIN_AHEAD, (settings.ends_at - time.time()) / 2)

    def _open_storage(self, keys: Keys | None, host: str) -> None:
        settings = self._settings
        # A machine's own name often resolves to loopback on that machine, so it cannot be bound by name.
        by_name = host == socket.gethostname()
        interface = "0.0.0.0" if by_name else f"[{host}]" if ":" in host else host
        address = f"tcp://{interface}:*" if keys else f"ipc://{self._directory}/chunks"
        budget, spill_dir = settings.store_memory or self._spec.memory * 3 // 10, settings.spill_dir
        self._storage = storage = Storage(
            self._replies, self._directory, address, keys, budget, os.path.expanduser(spill_dir), self._post
        )
        self._loop.watch(storage.store_server.fileno(), storage.store_server.accept)
        public = storage.address.replace("//0.0.0.0:", f"//{host}:")
        self._spec = replace(self._spec, store_path=storage.path, store_address=public)

    def _close_storage(self) -> None:
        self._loop.ignore(self._storage.store_server.fileno())
        self._storage.close()

    def _with_mirrors(self) -> "Mirrors":
        """A node on its notebook's own machine never needs them."""
        if self._mirrors is None:
            from nbcluster.node.mirrors import Mirrors

            self._mirrors = Mirrors(self._spec.name, self._replies, self._loop.post)
            self._worker_pool.on_end = self._mirrors.worker_ended
        return self._mirrors

    def _worker_asks(self, worker: WorkerHandle, message: m.Forward) -> None:
        def say(text: str) -> None:
            self._outbox.append(m.Relay(worker.id, m.Activity(text)))

        def reply(answer: m.Message) -> None:
            if worker.state is not WorkerState.DEAD:
                worker.send(answer)

        self._with_mirrors().answer(message.id, peers.decode(message.query), reply, worker, say)

    def _note_child(self, *_: object) -> None:
        self._child_ended = True

    def _open(self, message: m.Open) -> None:
        if not (message.request.worker and self.survivors.adopt(message)):
            self._worker_pool.open(message)
        if (lease := self._worker_pool.leases.get(message.lease)) and lease.key.gpus:
            self._monitor.lease_changed(lease.key.gpus)

    def _close(self, message: m.Close) -> None:
        lease = self._worker_pool.leases.get(message.lease)
        self._worker_pool.close(message)
        if lease and lease.key.gpus:
            self._monitor.lease_changed(lease.key.gpus)

    def _forget(self, message: m.Forget) -> None:
        self._worker_pool.forget(message.id)
        self._storage.object_store.forget(message.id)
        if self._mirrors:
            self._mirrors.client_left(message.id)

    def _answer_query(self, message: m.Ask) -> None:
        answer = self._worker_pool.processes() if isinstance(message.query, m.ListWorkers) else journal.tail()
        self._outbox.append(m.Answer(message.id, m.encode(answer)))

    def _stop(self, message: m.Stop) -> None:
        if self._state is AgentState.JOINING:
            raise Refused(message.reason)
        if message.spares_detached and self.survivors:
            raise LetGo(message.reason)
        if self._mirrors is None:
            raise Stopped(message.reason)
        if self._state is not AgentState.STOPPING:
            self._change_state(AgentState.STOPPING)
            self._stop_reason = message.reason
            self._worker_pool.keep_only([])
            self._mirrors.send_everything()

    def _take_answer(self, message: m.Answer) -> None:
        if self._state is not AgentState.JOINING or not message.id.endswith("-welcome"):
            self._replies.deliver(message)
            return
        self._change_state(AgentState.SERVING)
        spec = self._spec
        cores = show_ids(spec.cores)
        log.info("joined with %s CPUs on cores %s, %d GPUs", show_amount(spec.cpus), cores, len(spec.gpus))
        self._on_joined()

    def serve(self, uplink: AnyUplink, check: Callable[[], None], joined: Callable[[], None]) -> None:
        """Ends only by an exception: `Stopped` from the head or `check`, `Refused`, or `ClusterLostError`."""
        self._on_joined = joined
        self._storage.head_address = uplink.address
        outbox, handlers, survivors = self._outbox, self._handlers, self.survivors
        gpus = self._monitor.gpu_usage(time.monotonic(), self._kernel_pid)
        uplink.send([m.Join(self._spec, gpus, survivors.requests(self._spec.name))])
        # The head answers only a node that it has taken in, so the first answer is the welcome.
        uplink.send([m.Ask(f"{self._process}-welcome", m.Ping())])
        last_tick = time.monotonic()
        was_quiet = False
        while True:
            due = max(uplink.beat_at, last_tick + TICK) if was_quiet and not outbox else last_tick + TICK
            if self._worker_pool.is_streaming:
                self._worker_pool.is_streaming = False
                time.sleep(_BATCH_FOR)
            for messages in uplink.receive(self._loop.wait(uplink.readable, due - time.monotonic(), 16)):
                for message in messages:
                    handlers[type(message)](message)
            now = self._reap()
            tick = now >= last_tick + TICK
            if tick:
                last_tick = now
                self._tick(now)
                if uplink.silent < 3 and (news := journal.take_news()):
                    outbox.append(m.Logged(news))
                if now >= uplink.beat_at:
                    self._heartbeat(uplink, now)
                check()
            was_quiet = tick and self._worker_pool.quiet
            if self._stop_reason and not (self._mirrors and self._mirrors.is_busy):
                raise Stopped(self._stop_reason)
            # A lone `Opened` waits for the next message or tick, so that a short task wakes the head once.
            if outbox and (tick or len(outbox) > 1 or type(outbox[0]) is not m.Opened):
                if survivors.mailbox:
                    survivors.passing(outbox)
                uplink.send(outbox)
                outbox.clear()

    def _reap(self) -> float:
        """Returns the time."""
        if self._child_ended:
            self._child_ended = False
            reaper.reap(self._worker_pool)
        return time.monotonic()

    def _tick(self, now: float) -> None:
        self._worker_pool.tick(now)
        self._monitor.enforce(now)
        if self._mirrors:
            self._mirrors.tick(now)

    def _heartbeat(self, uplink: AnyUplink, now: float) -> None:
        uplink.heartbeat()
        if uplink.silent > HEAD_SILENCE and not (self._settings.directory or uplink.awaits_restart):
            raise ClusterLostError(f"the head was silent for {uplink.silent - 1} s")
        if uplink.silent < 3:
            self._outbox.append(self._monitor.usage(now, self._kernel_pid))
        if self.survivors and (invitation := self.survivors.take_invitation()):
            self.invitation = invitation
            raise ClusterLostError("another head has asked for it")
        if time.time() >= self._drain_at:
            self.drain("its allocation's time is up", max(1.0, self._settings.ends_at - time.time()))

    def drain(self, reason: str, seconds_left: float) -> None:
        """With 0 seconds, the time of its end is not known."""
        if self._state is AgentState.SERVING:
            self._change_state(AgentState.DRAINING)
            self._outbox.append(m.Drain(self._spec.name, reason, seconds_left, is_forced=True))
            if self._mirrors:
                self._mirrors.send_everything()

    # Without a head.

    @property
    def can_go_on_alone(self) -> bool:
        return self._state is not AgentState.STOPPING and bool(self.survivors)

    def wait_for_invitation(self, check: Callable[[], None]) -> Invitation:
        """Raises `Stopped` once its workspaces have ended, or have been idle for too long."""
        self._change_state(AgentState.ALONE)
        self._replies.set_lost("the node has no head")
        self.survivors.cast_off()
        if self._mirrors:
            self._mirrors.head_lost()
        looked_at = 0.0
        while self.invitation is None:
            self._loop.wait(bool, TICK, 0)
            now = self._reap()
            self._tick(now)
            self.survivors.passing(self._outbox)
            self._outbox.clear()
            check()
            if not self.survivors:
                raise Stopped("its detached workspaces have ended")
            if self.survivors.idle_for(now) > self._settings.detached_idle:
                raise Stopped(
                    f"its detached workspaces were idle for {show_duration(self._settings.detached_idle)}"
                )
            if now > looked_at + 0.5:
                looked_at, self.invitation = now, self.survivors.take_invitation()
        invitation, self.invitation = self.invitation, None
        return invitation

    def accept(self, invitation: Invitation, name: str) -> None:
        """Get ready to join its head. The earlier head's values mean nothing there."""
        self._change_state(AgentState.JOINING)
        self._close_storage()
        self._spec = replace(self._spec, name=name, pool=invitation.pool, job=invitation.job)
        self._open_storage(invitation.cluster.keys, self._spec.host)
        self._monitor.object_store = self._storage.object_store
        self._replies.set_lost("")
