"""The head's loop: it turns what happens into steps of its core, and does what needs a disk or a socket."""

import faulthandler
import logging
import os
import shutil
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from nbcluster import system
from nbcluster.head.core import Core, Drop, HeadState, Heartbeat, Receive, Send, Served, Step, Tick
from nbcluster.head.head_store import HeadStore
from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.keys import Keys
from nbcluster.protocol.settings import HeadSettings
from nbcluster.scheduler.scheduler import TICK
from nbcluster.store.object_store import new_folder_name
from nbcluster.transport import cluster_file
from nbcluster.transport.cluster_file import ClusterFile
from nbcluster.transport.hub import Connections
from nbcluster.transport.keys import new_keys
from nbcluster.transport.loop import Loop

if TYPE_CHECKING:
    from nbcluster.head.state_file import StateFile

log = logging.getLogger("nbcluster")


def new_store_path(settings: HeadSettings) -> str:
    parent = os.path.expanduser(settings.spill_dir) or settings.directory or tempfile.gettempdir()
    return os.path.abspath(os.path.join(parent, new_folder_name()))


class Head:
    def __init__(
        self,
        settings: HeadSettings,
        state: HeadState,
        store_path: str,
        keys: Keys,
        state_file: "StateFile | None" = None,
    ) -> None:
        self._settings, self._state, self._keys, self._state_file = settings, state, keys, state_file
        self._loop = Loop()
        self._core = Core(state)
        self._hub, self._scheduler = self._core.hub, state.scheduler
        self._head_store = HeadStore(store_path, self._scheduler)
        self._ports: dict[str, ClusterFile] = {}
        self._stopping = self._failure = ""
        self.may_restart = True
        """If it ended now, another head could go on. Its peers are then not told."""
        self.has_pool = self._scheduler.has_pool
        if settings.directory:
            self._hub.listen_locally(f"ipc://{settings.directory}/head", self._loop)

    def listen(self, address: str, name: str = "private") -> ClusterFile:
        """Open a TCP port, unless one was opened for this address already."""
        if address in self._ports:
            return self._ports[address]
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        everywhere = host in cluster_file.EVERYWHERE
        try:
            numeric = host if everywhere or host.startswith("[") else socket.gethostbyname(host)
        except OSError as error:
            raise OSError(f"cannot listen on {host}: {error.strerror}") from None
        fd, bound = self._hub.listen(f"tcp://{numeric}:{int(port) or '*'}", self._keys)
        self._loop.watch(fd)
        port = bound.rpartition(":")[2]
        public = f"tcp://{socket.gethostname() if everywhere else host}:{port}"
        file = ClusterFile(name=name, address=public, listen=f"tcp://{host}:{port}", keys=self._keys)
        self._ports[address] = self._ports[file.listen] = file
        return file

    def run(self, ready: Callable[[], None] = lambda: None) -> None:
        self._loop.stop_on_signals(lambda _: self._stop("the head was stopped"))
        if self._state_file:
            self._state_file.save(self._state)
        system.collect_garbage_rarely()
        ready()
        try:
            self._serve()
        except Exception:
            self._failure = f"the head failed:\n{traceback.format_exc()[-3000:].rstrip()}"
            self.may_restart = False  # The same steps would fail again.
            raise
        is_saved = bool(self._state_file and self._state_file.is_whole)
        self.may_restart &= is_saved and bool(self._state.connections.peers)

    def _serve(self) -> None:
        hub, state, state_file = self._hub, self._state, self._state_file
        take = self._record_and_take if state_file else self._core.take
        ticked = beaten = time.monotonic()
        while not self._stopping:
            due = ticked + TICK if self._scheduler.busy or state.unhurried else beaten + 1
            frames = self._loop.wait(hub.readable, due - time.monotonic(), 64)
            now = time.monotonic()
            for is_secure, token, frame in hub.frames(frames):
                take(Receive(now, is_secure, token, frame))
            tick = now >= ticked + TICK
            if tick:
                ticked = now
                if now >= beaten + 1:
                    beaten = now
                    self._heartbeat(take, now)
                take(Tick(now))
            take(Send(tick, state.connections.checksum))
            while state.chores:
                while state.chores:
                    take(Served(self._do(state.chores[0])))
                take(Send(tick, state.connections.checksum))
            if tick and state_file:
                state_file.shorten(state)

    def _record_and_take(self, step: Step) -> None:
        assert self._state_file
        self._state_file.append(step)
        self._core.take(step)

    def _stop(self, reason: str) -> None:
        self._stopping = self._stopping or reason

    def _heartbeat(self, take: Callable[[Step], None], now: float) -> None:
        parent = self._settings.parent
        if parent and not parent.lives():
            self._stop("the process that started the cluster has ended")
        take(Heartbeat(now))
        for process, left in self._hub.overdue():
            take(Drop(now, process, left.reason, left.may_return))

    def _do(self, chore: m.Message) -> list[m.AnyMessage]:
        if isinstance(chore, m.Ask) and isinstance(chore.query, m.StopCluster):
            self._stop_cluster(chore.id)
            return []
        if isinstance(chore, m.Ask) and isinstance(chore.query, m.Listen):
            return [self._listen_too(chore.id, chore.query.address)]
        return list(self._head_store.handle(chore))

    def _stop_cluster(self, question: str) -> None:
        self.may_restart = False
        if self._state_file:
            self._state_file.remove()
        for node in self._scheduler.node_ids:
            self._hub.send(node, [m.Stop("the cluster was stopped")])
        process = m.HeadProcess(system.machine_id(), os.getpid())
        self._hub.send(maker_of(question), [m.Answer(question, m.encode(process))])
        self._stop("the cluster was stopped")

    def _listen_too(self, question: str, address: str) -> m.Answer:
        ports_before = len(self._ports)
        try:
            file = self.listen(cluster_file.listen_address(address))
        except (OSError, ValueError) as error:
            return m.Answer(question, error=str(error))
        if self._state_file and len(self._ports) > ports_before:
            self._state.more_ports.append(file.listen)
            self._state_file.save(self._state)
        return m.Answer(question, m.encode(msgspec.json.encode(file)))

    def close(self) -> None:
        log.info("stopping: %s", self._failure or self._stopping or "it could not start")
        if self._state_file and self.may_restart:
            self._state_file.close()
        else:
            if self._state_file:
                self._state_file.remove()
            self._hub.say_goodbye(self._failure or self._stopping)
            self._head_store.remove()
        self._hub.close()


def main() -> None:
    """An embedded cluster's head. If it fails, its folder stays, for the notebook to read why."""
    faulthandler.enable()
    settings = msgspec.json.decode(sys.argv[-1], type=HeadSettings)
    state = HeadState(Connections(settings.grace, can_restart=False))
    head = Head(settings, state, new_store_path(settings), new_keys())
    try:
        head.run()
    finally:
        head.close()
    shutil.rmtree(settings.directory, ignore_errors=True)
