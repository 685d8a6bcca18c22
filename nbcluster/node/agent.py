"""A node's loop during one connection to the head: from joining until it is stopped or loses the head."""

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
from typing import Any

from nbcluster import system
from nbcluster.errors import ClusterLostError
from nbcluster.node import hardware, journal, reaper
from nbcluster.node.gpus import Devices
from nbcluster.node.monitor import Monitor
from nbcluster.node.storage import Storage
from nbcluster.node.worker_pool import WorkerPool
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_amount, show_ids
from nbcluster.protocol.settings import NodeSettings
from nbcluster.protocol.states import checked_transition
from nbcluster.transport.keys import Keys
from nbcluster.transport.loop import Loop
from nbcluster.transport.uplink import HEAD_SILENCE, Uplink

log = logging.getLogger("nbcluster")
TICK = 0.1
DRAIN_AHEAD = 120.0
"""The most seconds before its allocation ends at which a node starts to drain."""


class AgentState(Enum):
    JOINING = auto()
    SERVING = auto()
    DRAINING = auto()
    """Its allocation is about to end, and it has told the head so."""


AGENT_TRANSITIONS: dict[AgentState, set[AgentState]] = {
    AgentState.JOINING: {AgentState.SERVING},
    AgentState.SERVING: {AgentState.DRAINING},
    AgentState.DRAINING: set(),
}


class Stopped(Exception):
    """The node is to end, not to join again."""


class Refused(Exception):
    """The head will not have a node of this name."""


class Agent:
    def __init__(
        self, settings: NodeSettings, devices: Devices, loop: Loop, process: str, uplink: Uplink
    ) -> None:
        self._settings, self._devices, self._loop = settings, devices, loop
        self._process, self._uplink = process, uplink
        self._outbox: list[m.Message] = []
        self._child_ended = False
        self._state = AgentState.JOINING
        self._drain_at = float("inf")
        self._on_joined: Callable[[], None] = lambda: None
        self._kernel_pid = settings.parent.pid if settings.parent else 0

    def _change_state(self, state: AgentState) -> None:
        self._state = checked_transition(AGENT_TRANSITIONS, self._state, state)

    def prepare(self, cleanup: ExitStack, keys: Keys | None) -> None:
        """Start the store and the worker pool. `cleanup` stops them."""
        settings, loop, send = self._settings, self._loop, self._outbox.append
        if settings.directory:
            directory = tempfile.mkdtemp(prefix="n", dir=settings.directory)
        else:
            directory = system.private_directory()
        cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
        host = settings.host or self._uplink.own_host()
        # A machine's own name often resolves to loopback on that machine, so it cannot be bound by name.
        by_name = host == socket.gethostname()
        interface = "0.0.0.0" if by_name else f"[{host}]" if ":" in host else host
        address = f"tcp://{interface}:*" if keys else f"ipc://{directory}/chunks"
        memory = settings.memory or min(hardware.memory_limits().values()) // settings.share[1]
        budget = settings.store_memory or memory * 3 // 10
        self._storage = storage = Storage(
            self._process,
            directory,
            address,
            keys,
            budget,
            os.path.expanduser(settings.spill_dir),
            lambda it: loop.post(lambda: send(it)),
        )
        cleanup.callback(storage.close)
        loop.watch(storage.store_server.fileno(), storage.store_server.accept)
        cleanup.callback(loop.ignore, storage.store_server.fileno())
        self._spec = spec = m.NodeSpec(
            settings.name, settings.cpus, settings.cpu_ids, memory, self._devices.gpus, settings.resources,
            settings.labels, settings.max_workers, os.getpid(), host if keys else socket.gethostname(),
            system.machine_id(), storage.path, storage.address.replace("//0.0.0.0:", f"//{host}:"),
            settings.pool, settings.job,
        )  # fmt: skip
        signal.signal(signal.SIGCHLD, self._note_child)
        self._worker_pool = worker_pool = WorkerPool(loop, spec, self._devices, settings.idle_timeout, send)
        cleanup.callback(reaper.kill_all, worker_pool)
        self._monitor = Monitor(spec, worker_pool, self._devices, storage.object_store)
        cleanup.callback(self._monitor.close)
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.TaskSpec: worker_pool.define,
            m.Open: self._open,
            m.Run: worker_pool.run,
            m.Recall: worker_pool.recall,
            m.Interrupt: worker_pool.interrupt,
            m.Close: self._close,
            m.Relay: worker_pool.relay,
            m.Forget: self._forget,
            m.Read: lambda read: send(
                m.Answer(read.id, storage.object_store.read(read.segment, read.offset))
            ),
            m.Answer: self._take_answer,
            m.Replicate: storage.replicate,
            m.Ask: self._answer_query,
            m.Stop: self._stop,
        }
        if settings.ends_at:
            self._drain_at = settings.ends_at - min(DRAIN_AHEAD, (settings.ends_at - time.time()) / 2)

    def _note_child(self, *_: object) -> None:
        self._child_ended = True

    def _open(self, message: m.Open) -> None:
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

    def _answer_query(self, message: m.Ask) -> None:
        answer = self._worker_pool.processes() if isinstance(message.query, m.ListWorkers) else journal.tail()
        self._outbox.append(m.Answer(message.id, m.encode(answer)))

    def _stop(self, message: m.Stop) -> None:
        if self._state is AgentState.JOINING:
            raise Refused(message.reason)
        raise Stopped(message.reason)

    def _take_answer(self, message: m.Answer) -> None:
        if self._state is not AgentState.JOINING:
            self._storage.replies.deliver(message)
            return
        self._change_state(AgentState.SERVING)
        spec = self._spec
        cores = show_ids(spec.cores)
        log.info("joined with %s CPUs on cores %s, %d GPUs", show_amount(spec.cpus), cores, len(spec.gpus))
        self._on_joined()

    def serve(self, check: Callable[[], None], joined: Callable[[], None]) -> None:
        """Ends only by an exception: `Stopped` from the head or `check`, `Refused`, or `ClusterLostError`."""
        self._on_joined = joined
        uplink, worker_pool, outbox, handlers = self._uplink, self._worker_pool, self._outbox, self._handlers
        self._loop.watch(uplink.fileno())
        uplink.send([m.Join(self._spec, self._monitor.gpu_usage(time.monotonic(), self._kernel_pid))])
        # The head answers only a node that it has taken in, so the first answer is the welcome.
        uplink.send([m.Ask(f"{self._process}-welcome", m.Ping())])
        last_tick = last_heartbeat = time.monotonic()
        while True:
            due = last_heartbeat + 1 if worker_pool.quiet and not outbox else last_tick + TICK
            for messages in uplink.receive(self._loop.wait(uplink.readable, due - time.monotonic(), 16)):
                for message in messages:
                    handlers[type(message)](message)
            if self._child_ended:
                self._child_ended = False
                reaper.reap(worker_pool)
            now = time.monotonic()
            tick = now >= last_tick + TICK
            if tick:
                last_tick = now
                worker_pool.tick(now)
                self._monitor.enforce(now)
                if now >= last_heartbeat + 1:
                    last_heartbeat = now
                    self._heartbeat(now)
                check()
            # A lone `Opened` waits for the next message or tick, so that a short task wakes the head once.
            if outbox and (tick or len(outbox) > 1 or type(outbox[0]) is not m.Opened):
                uplink.send(outbox)
                outbox.clear()

    def _heartbeat(self, now: float) -> None:
        self._uplink.heartbeat()
        if self._uplink.silent > HEAD_SILENCE and not self._settings.directory:
            raise ClusterLostError(f"the head was silent for {HEAD_SILENCE} s")
        if self._uplink.silent < 3:
            self._outbox.append(self._monitor.usage(now, self._kernel_pid))
        if self._state is AgentState.SERVING and time.time() >= self._drain_at:
            self._change_state(AgentState.DRAINING)
            left = max(1.0, self._settings.ends_at - time.time())
            self._outbox.append(m.Drain(self._spec.name, "its allocation's time is up", left))
