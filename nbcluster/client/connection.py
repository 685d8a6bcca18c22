"""A client that has a socket to the head. One thread owns that, so bursts of calls travel as batches."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from nbcluster.client import shortcut
from nbcluster.client.client import Client
from nbcluster.client.frontend import Frontend
from nbcluster.client.liveness import Liveness
from nbcluster.client.peers import Peers
from nbcluster.client.refs import Ref, Slot
from nbcluster.errors import ClusterLostError
from nbcluster.process_state import built_in
from nbcluster.process_state.registry import settings
from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import new_process_id
from nbcluster.protocol.keys import Keys
from nbcluster.protocol.peers import Origin
from nbcluster.transport.local_uplink import HeadEnded, LocalUplink
from nbcluster.transport.loop import Loop
from nbcluster.transport.uplink import new_uplink
from nbcluster.values import pickling
from nbcluster.values.runtime_env import InstallationWatcher, Sources, Watcher

_TICK = 0.25
"""The most seconds until the head hears of Refs that were dropped."""
_BURST_GAP = 20e-6
_BACKLOG = 64 * 1024 * 1024


class Connection(Client):
    def __init__(
        self,
        address: str,
        keys: Keys | None,
        frontend: Frontend,
        timeout: float,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` raises ClusterLostError once the head is known to have ended."""
        super().__init__(new_process_id(), frontend)
        built_in.register()
        settings.read()  # A node that was just started has inherited this process's environment variables.
        self.watcher = Watcher()
        self.peers = Peers(self, self.watcher)
        self._installed = InstallationWatcher()
        self._sent_sources: tuple[Sources, Ref[Any]] | None = None
        self._sources_lock = threading.Lock()
        self._looked_at = self._look_cost = self._submitted_at = 0.0
        self._looked_for = ""
        self._check = check
        self._outbox: deque[m.Message] = deque()
        self._awake = self._closing = False
        self._way_to_head = address, keys
        self._uplink = uplink = new_uplink(address, keys, "client", self.id)
        uplink.connect(timeout, check)
        self._loop = Loop()
        self._socket_lock = threading.RLock()
        self._has_waited = False
        """Since the last message, so the next is not part of a burst."""
        self._shortcut: shortcut.Shortcut | None = None
        if shortcut.IS_POSSIBLE and isinstance(uplink, LocalUplink):
            self._shortcut = shortcut.Shortcut(uplink, self.holds, self._outbox, self._socket_lock)
        fd = uplink.attach(self._loop)
        self._loop.watch(self._shortcut.fileno() if self._shortcut else fd)
        self._thread = threading.Thread(target=self._run, name="nbcluster-client", daemon=True)
        self._thread.start()

    def send(self, message: m.Message) -> None:
        if self.ended:
            return
        if self._has_waited:
            self._has_waited = False
            if self._shortcut and type(message) is m.Submit and self._shortcut.send(message):
                self._submitted_at = time.perf_counter()
                return
        self._outbox.append(message)
        if not self._awake and type(message) is not m.TaskSpec:  # Work follows that, and can share its batch.
            self._awake = True
            self._loop.wake()
        elif type(message) is m.Submit and message.args.data[1000:1001]:
            while self._uplink.backlog > _BACKLOG and not self.lost:
                time.sleep(0.01)
        self._submitted_at = time.perf_counter()

    def wait_briefly(self, slot: Slot) -> None:
        if self._shortcut and not self.ended and slot.id in self.holds.unsettled:
            self._has_waited = True
            self._shortcut.wait(slot)

    def origin(self) -> Origin:
        return self.peers.origin()

    def way_to_head(self) -> tuple[str, Keys | None]:
        return self._way_to_head

    def answer(self, message: m.Forward) -> None:
        self.peers.answer(message)

    def choose_files(self, patterns: tuple[str, ...]) -> tuple[str, ...]:
        self.peers.named.add_patterns(patterns)
        return super().choose_files(patterns)

    def digest_of_folder(self, patterns: tuple[str, ...] | None) -> bytes:
        return self.peers.digest_of_folder(patterns)

    def sources(self, with_data: bool) -> Ref[Any]:
        """Look at the disk, and into modules' data, for each call, except in a burst or if that is slow."""
        now, sent = time.perf_counter(), self._sent_sources
        age = now - self._looked_at
        if sent and now - self._submitted_at < _BURST_GAP and age < 0.1:
            return sent[1]
        tag = self.frontend.origin(self.id).tag
        if sent and self._look_cost > 0.001 and age < 20 * self._look_cost and tag == self._looked_for:
            return sent[1]
        with self._sources_lock:
            began = time.thread_time()
            found, sent = self.watcher.look(), self._sent_sources
            self.installations += self._installed.has_changed()
            if with_data:
                settings.read(thoroughly=True)
            if sent is None or sent[0] is not found:
                ref = self.put(pickling.dumps(found), "local modules", is_code=True)
                sent = self._sent_sources = found, ref
                began = time.thread_time()
            self._looked_at, self._look_cost, self._looked_for = (
                time.perf_counter(),
                time.thread_time() - began,
                tag,
            )
        return sent[1]

    def _run(self) -> None:
        reason = "The cluster was shut down."
        try:
            self._serve()
        except ClusterLostError as error:
            reason = f"The cluster is gone: {self._cause(error)}. Its Refs and actors have gone with it."
        except Exception as error:
            reason = f"The connection to the cluster failed: {error!r}."
            raise
        finally:
            self.holds.on_drop = None
            self.set_lost(reason, for_good=True)
            if self._shortcut:
                self._shortcut.close()
            self._uplink.close()

    def _cause(self, error: ClusterLostError) -> str:
        """A process's sockets close a moment before its exit code can be read."""
        try:
            for _ in range(50 if isinstance(error, HeadEnded) else 0):
                self._check()
                time.sleep(0.01)
        except ClusterLostError as fuller:
            error = fuller
        return str(error).rstrip(".")

    def _serve(self) -> None:
        uplink, outbox, holds = self._uplink, self._outbox, self.holds
        liveness, quiet_from = Liveness(self, uplink), 0.0
        while True:
            self._awake = False
            closing = self._closing
            if not holds.dropped.empty():
                quiet_from = time.monotonic() + _TICK
                holds.release_dropped(outbox.append)
            if outbox:
                with self._socket_lock:
                    uplink.send([outbox.popleft() for _ in range(len(outbox))])
            if closing:
                return
            # While Refs are being dropped, looking now and then is cheaper than being woken for each.
            now = time.monotonic()
            holds.on_drop = self._loop.wake if now >= quiet_from else None
            is_quiet = now >= quiet_from and holds.dropped.empty()
            frames = self._loop.wait(uplink.readable, uplink.beat_at - now if is_quiet else _TICK, 64)
            if frames:
                self._deliver(frames)
            if time.monotonic() >= uplink.beat_at:
                self._check()
                liveness.heartbeat()
                if self._shortcut:
                    self._shortcut.ring_again()

    def _deliver(self, frames: int) -> None:
        if self._shortcut:
            with self._socket_lock:
                self._shortcut.is_barred = True
        for messages in self._uplink.receive(frames):
            self.receive(messages)
        if self._shortcut:
            self._shortcut.is_barred = False

    def close(self) -> None:
        if os.getpid() == self.pid and not self._closing:
            self._closing = True
            self._loop.wake()
            self._thread.join()
            self._loop.close()
            self.peers.close()
            self._sent_sources = self._sent_runtime_env = None
