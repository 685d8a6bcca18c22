"""The head's loop: it feeds the scheduler and sends what comes out."""

import logging
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from nbcluster import system
from nbcluster.errors import ClusterError
from nbcluster.head.head_store import HeadStore
from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.settings import HeadSettings
from nbcluster.scheduler.scheduler import TICK, ClientJoined, PeerError, PeerLeft, Scheduler
from nbcluster.transport import cluster_file
from nbcluster.transport.cluster_file import ClusterFile
from nbcluster.transport.hub import Arrived, Hub, Left
from nbcluster.transport.keys import Keys, new_keys
from nbcluster.transport.loop import Loop

log = logging.getLogger("nbcluster")


class Head:
    def __init__(self, settings: HeadSettings, keys: Keys | None = None) -> None:
        self._settings = settings
        self._loop = Loop()
        self._hub = Hub(settings.grace)
        self._scheduler = Scheduler()
        self._head_store = HeadStore(
            os.path.expanduser(settings.spill_dir) or settings.directory, self._scheduler
        )
        self._keys = keys or new_keys()
        self._ports: dict[str, ClusterFile] = {}
        self._stopping = ""
        self._unhurried: dict[str, list[m.Message]] = {}
        if settings.directory:
            self._loop.watch(self._hub.listen(f"ipc://{settings.directory}/head", None)[0])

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
        ready()
        hub, scheduler = self._hub, self._scheduler
        ticked = beaten = time.monotonic()
        while not self._stopping:
            due = ticked + TICK if scheduler.busy or self._unhurried else beaten + 1
            frames = self._loop.wait(hub.readable, due - time.monotonic(), 64)
            now = time.monotonic()
            for process, event in hub.receive(frames):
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
        if parent and not parent.lives():
            self._stop("the process that started the cluster has ended")
        for process, left in self._hub.heartbeat():
            self._handle(process, left, now)

    def _handle(self, process: str, event: Arrived | Left | list[m.AnyMessage], now: float) -> None:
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
            except Exception as error:
                # Whether the fault is the peer's or ours, everyone else's work must not end with it.
                log.exception("could not handle a message")
                reason = f"the head could not handle its message ({error!r})"
                self._handle(process, self._hub.drop(process, reason), now)

    def _send(self, everything: bool) -> None:
        while commands := self._scheduler.commands():
            own = commands.pop(m.HEAD, ())
            for message in own:
                self._serve(message)
            for process, messages in commands.items():
                if earlier := self._unhurried.pop(process, None):
                    messages = earlier + messages
                # The end of a plain lease can ride with the next message: a round trip saves a wake-up.
                if len(messages) == 1 and type(messages[0]) is m.Close and messages[0].unhurried:
                    self._unhurried[process] = messages
                else:
                    self._hub.send(process, messages)
            if not own:
                break
        while everything and self._unhurried:
            self._hub.send(*self._unhurried.popitem())

    def _serve(self, message: m.Message) -> None:
        """What the scheduler leaves to the head, because it needs a disk or a socket."""
        if not isinstance(message, m.Ask):
            self._head_store.handle(message)
        elif isinstance(message.query, m.StopCluster):
            for node in self._scheduler.node_ids:
                self._hub.send(node, [m.Stop("the cluster was stopped")])
            process = m.HeadProcess(system.machine_id(), os.getpid())
            self._hub.send(maker_of(message.id), [m.Answer(message.id, m.encode(process))])
            self._stop("the cluster was stopped")
        elif isinstance(message.query, m.Listen):
            try:
                file = self.listen(cluster_file.listen_address(message.query.address))
                answer = m.Answer(message.id, m.encode(msgspec.json.encode(file)))
            except (OSError, ValueError) as error:
                answer = m.Answer(message.id, error=str(error))
            self._scheduler.handle_from_head(answer)

    def close(self) -> None:
        log.info("stopping: %s", self._stopping or "an error")
        self._hub.close(self._stopping or "the head failed")
        self._head_store.close()
        if self._settings.directory:
            shutil.rmtree(self._settings.directory, ignore_errors=True)


def _answers(address: str) -> bool:
    try:
        socket.create_connection(cluster_file.host_and_port(address), timeout=1).close()
    except OSError:
        return False
    return True


def open_standing(settings: HeadSettings, name: str, listen: str) -> tuple[Head, ClusterFile]:
    """A head that listens, with its cluster file written. An existing file keeps its keys and its port."""
    path = Path(settings.cluster_file)
    before = cluster_file.read(path) if path.exists() else None
    address = cluster_file.listen_address(listen or "127.0.0.1")
    if before:
        earlier = cluster_file.listen_address(before.listen or before.address)
        if _answers(before.address):
            raise ClusterError(
                f"The port of cluster {before.name}, {before.address}, is in use. If that is its head, "
                f"`nbcluster stop {path}` ends it. If not, delete that file to start afresh."
            )
        if not listen:
            address = earlier
        elif address.endswith(":0"):
            address = f"{address[:-1]}{cluster_file.host_and_port(earlier)[1]}"
    head = Head(settings, before.keys if before else None)
    try:
        file = head.listen(address, name or (before.name if before else path.stem))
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
