"""The head's loop: it feeds the scheduler and sends what comes out."""

import logging
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from nbcluster import system
from nbcluster.head.depot import Depot
from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.settings import HeadSettings
from nbcluster.scheduler.machine import TICK, ClientJoined, PeerError, PeerLeft, Scheduler
from nbcluster.transport import cluster_file
from nbcluster.transport.cluster_file import ClusterFile
from nbcluster.transport.hub import Arrived, Hub, Left
from nbcluster.transport.keys import new_keys
from nbcluster.transport.loop import Loop

log = logging.getLogger("nbcluster")


class Head:
    def __init__(self, settings: HeadSettings) -> None:
        self._settings = settings
        self._loop = Loop()
        self._hub = Hub(settings.grace)
        self._scheduler = Scheduler()
        self._depot = Depot(settings.spill_dir, self._scheduler)
        self._file: ClusterFile | None = None
        self._stopping = ""
        self._unhurried: dict[str, list[m.Message]] = {}
        if settings.directory:
            self._loop.watch(self._hub.listen(f"ipc://{settings.directory}/head", None)[0])

    def listen(self, name: str, address: str, before: ClusterFile | None = None) -> ClusterFile:
        """Open the TCP port. With the file of an earlier run, its members can come back."""
        keys = before.keys if before else new_keys()
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        everywhere = host in ("*", "0.0.0.0", "[::]")
        numeric = host if everywhere or host.startswith("[") else socket.gethostbyname(host)
        fd, bound = self._hub.listen(f"tcp://{numeric}:{int(port) or '*'}", keys)
        self._loop.watch(fd)
        port = bound.rpartition(":")[2]
        public = f"tcp://{socket.gethostname() if everywhere else host}:{port}"
        listen = f"tcp://{host}:{port}"
        if before and before.listen == listen:
            public = before.address
        self._file = ClusterFile(name=name, address=public, listen=listen, keys=keys)
        return self._file

    def run(self) -> None:
        signal.set_wakeup_fd(self._loop.wake_fd, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._stop("the head was stopped"))
        hub, scheduler = self._hub, self._scheduler
        ticked = beaten = time.monotonic()
        while not self._stopping:
            due = ticked + TICK if scheduler.busy or self._unhurried else beaten + 1
            self._loop.turn(0 if hub.readable() else due - time.monotonic())
            now = time.monotonic()
            for process, event in hub.receive():
                self._handle(process, event, now)
            tick = now >= ticked + TICK
            if tick:
                ticked = now
                if now >= beaten + 1:
                    beaten = now
                    self._heartbeat(now)
                scheduler.tick(now)
            self._send(tick)

    def _stop(self, reason: str) -> None:
        self._stopping = self._stopping or reason

    def _heartbeat(self, now: float) -> None:
        parent = self._settings.parent
        if parent and system.birth(parent.pid) != parent.birth:
            self._stop("the process that started the cluster has ended")
        for process, left in self._hub.heartbeat():
            self._handle(process, left, now)

    def _handle(self, process: str, event: Arrived | Left | Sequence[m.Message], now: float) -> None:
        scheduler = self._scheduler
        if isinstance(event, Arrived):
            if event.hello.role != "node":
                scheduler.handle(process, ClientJoined(), now)
        elif isinstance(event, Left):
            scheduler.handle(process, PeerLeft(event.reason, event.may_return), now)
        elif event:
            try:
                scheduler.handle(process, event, now)
            except PeerError as error:
                self._handle(process, self._hub.drop(process, f"it sent {error}"), now)

    def _send(self, everything: bool) -> None:
        while commands := self._scheduler.commands():
            for message in commands.pop(m.HEAD, ()):
                self._serve(message)
            for process, messages in commands.items():
                if earlier := self._unhurried.pop(process, None):
                    messages = earlier + messages
                # The end of a plain lease can ride with the next message: a round trip saves a wake-up.
                if len(messages) == 1 and type(messages[0]) is m.Close and messages[0].unhurried:
                    self._unhurried[process] = messages
                else:
                    self._hub.send(process, messages)
        while everything and self._unhurried:
            self._hub.send(*self._unhurried.popitem())

    def _serve(self, message: m.Message) -> None:
        """What the scheduler leaves to the head, because it needs a disk or a socket."""
        state = self._scheduler.state
        if not isinstance(message, m.Ask):
            self._depot.handle(message)
        elif message.topic == "stop":
            for node in state.nodes:
                self._hub.send(node, [m.Stop("the cluster was stopped")])
            self._hub.send(maker_of(message.id), [m.Answer(message.id, m.encode(os.getpid()))])
            self._stop("the cluster was stopped")
        else:
            try:
                file = self._file or self.listen("embedded", cluster_file.tcp_address(message.subject))
                answer = m.Answer(message.id, m.encode(file))
            except (OSError, ValueError) as error:
                answer = m.Answer(message.id, error=str(error))
            state.tell(maker_of(message.id), answer)

    def close(self) -> None:
        log.info("stopping: %s", self._stopping or "an error")
        self._hub.close(self._stopping or "the head failed")
        self._depot.close()
        if self._settings.directory:
            shutil.rmtree(self._settings.directory, ignore_errors=True)


def open_standing(settings: HeadSettings, name: str, listen: str | None) -> tuple[Head, ClusterFile]:
    """A head that listens, with its cluster file written. An existing file keeps its keys and its port."""
    path = Path(settings.cluster_file)
    before = cluster_file.read(path) if path.exists() else None
    address = listen or (before and (before.listen or before.address)) or "127.0.0.1:0"
    head = Head(settings)
    try:
        file = head.listen(name, cluster_file.tcp_address(address), before)
        cluster_file.write(path, file)
    except BaseException:
        head.close()
        raise
    return head, file


def main() -> None:
    """An embedded cluster's head."""
    head = Head(msgspec.json.decode(sys.argv[-1], type=HeadSettings))
    try:
        head.run()
    finally:
        head.close()
