"""A node's process: it joins a cluster, and joins again when the head comes back."""

import logging
import os
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from nbcluster import caches, system
from nbcluster.errors import AuthenticationError, ClusterError, ClusterLostError
from nbcluster.node import hardware, journal
from nbcluster.node.agent import Agent, LetGo, Refused, Stopped
from nbcluster.node.gpus import Devices
from nbcluster.protocol.amounts import plural
from nbcluster.protocol.ids import new_process_id
from nbcluster.protocol.keys import Keys
from nbcluster.protocol.settings import NodeSettings
from nbcluster.transport.loop import Loop
from nbcluster.transport.uplink import AnyUplink, new_uplink

log = logging.getLogger("nbcluster")
CONNECT_TIMEOUT = 15.0
_ENVIRONMENTS_SIZE = 2 * 10**9


class Service:
    def __init__(self, settings: NodeSettings, address: str, keys: Keys | None) -> None:
        """Raises ValueError if this machine does not have what the settings name."""
        # An embedded node inherits the claims of the process that chose its cores.
        self._claims = None if settings.directory else hardware.CoreClaims()
        ((cpus, cores),) = hardware.divide_cpus(settings.cpus, settings.cpu_ids, 1, self._claims)
        name = (
            os.path.expandvars(settings.name) if settings.pool else settings.name
        ) or socket.gethostname().partition(".")[0]
        self.settings = replace(settings, name=name, cpus=cpus, cpu_ids=cores)
        if not settings.shares_cores:
            system.pin(os.getpid(), cores)
        self._devices = Devices(settings.gpu_ids, settings.simulate_gpus, settings.share)
        if len(self._devices.gpus) < settings.gpus:
            found = self._devices.problem or f"it sees {len(self._devices.gpus)}"
            raise ValueError(f"This node was allocated {plural(settings.gpus, 'GPU')}, but {found}.")
        self._address, self._keys = address, keys
        self._loop = Loop()
        self._stop_reason = self._let_go_reason = ""
        self._has_notice = False
        self._has_left_its_pool = False

    def stop(self, reason: str) -> None:
        """Safe from any thread, and from a signal handler."""
        self._stop_reason = self._stop_reason or reason
        self._loop.wake()

    def let_go(self, reason: str) -> None:
        """Like `stop`, except that detached workspaces go on."""
        self._let_go_reason = reason
        self._loop.wake()

    def _on_signal(self, name: str) -> None:
        if name == "SIGTERM" and self.settings.is_preemptible:
            self._has_notice = True
        else:
            self.stop(f"it got {name}")

    def _check(self, agent: Agent | None = None) -> None:
        """`agent` is given while it has a head, to which it can hand its values if it has notice to end."""
        parent = self.settings.parent
        if parent and not parent.lives():
            raise Stopped("the process that started it has ended")
        if self._stop_reason or (self._has_notice and agent is None):
            raise Stopped(self._stop_reason or "it got SIGTERM")
        if self._has_notice and agent:
            agent.drain("its job is being preempted or cancelled", 0)
        if self._let_go_reason and not self._has_left_its_pool:
            raise LetGo(self._let_go_reason)

    def run(self, joined: Callable[[], None] = lambda: None) -> str:
        """Serve until told to stop, and return why. `joined` is called once the head has taken it in."""
        system.adopt_orphans()
        system.collect_garbage_rarely()
        if caches.is_built_environment():
            self._environment = caches.claim(Path(sys.prefix), shared=True)
            arguments = (Path(sys.prefix).parent, _ENVIRONMENTS_SIZE)
            threading.Thread(target=caches.trim, args=arguments, name="nbcluster-trim", daemon=True).start()
        self._loop.stop_on_signals(self._on_signal)
        try:
            self._join(joined)
            while self._keys:
                self._rejoin()
            return "the head has ended"
        except Stopped as stop:
            log.info("stopped: %s", stop)
            return str(stop)

    def _join(self, joined: Callable[[], None]) -> None:
        try:
            self._connect_and_serve(CONNECT_TIMEOUT if self._keys else float("inf"), joined)
        except Refused as refusal:
            name, job = self.settings.name, self.settings.job
            if not job or name.endswith(job):
                raise ClusterError(
                    f"The head refused this node: {refusal}. Give it another --name. "
                    "If the other node has just died, the head will know within 15 s."
                ) from None
            self.settings = replace(self.settings, name=f"{name}-{job}")  # Two jobs share a machine.
            self._join(joined)

    def _rejoin(self) -> None:
        """A pool's node must not outlive its cluster. A node that a person started waits for the head."""
        try:
            self._connect_and_serve(CONNECT_TIMEOUT if self.settings.pool else float("inf"), lambda: None)
        except (AuthenticationError, Refused) as error:
            if self.settings.pool:
                raise ClusterLostError(str(error)) from None
            log.warning("could not join again, and will keep trying: %s", error)
            for _ in range(50):
                self._check()
                time.sleep(0.1)

    def _connect_and_serve(self, timeout: float, joined: Callable[[], None]) -> None:
        process = new_process_id()
        uplink = new_uplink(self._address, self._keys, "node", process)
        agent = Agent(self.settings, self._devices, self._loop, process)
        with ExitStack() as cleanup:
            cleanup.callback(lambda: uplink.close(self._stop_reason or "it stopped"))
            if not self._keys:
                agent.prepare(cleanup, None, "127.0.0.1")  # The spare worker starts while the head does.
            uplink.connect(timeout, self._check)
            if self._keys:
                agent.prepare(cleanup, self._keys, self.settings.host or uplink.own_host())
            try:
                self._serve(agent, uplink, joined)
            except (ClusterLostError, LetGo) as error:
                if agent.can_go_on_alone:
                    uplink.close("it goes on alone")
                    self._outlive_heads(agent, process)
                if isinstance(error, LetGo):
                    raise
                log.warning("left the cluster and stopped all work: %s", error)

    def _serve(self, agent: Agent, uplink: AnyUplink, joined: Callable[[], None]) -> None:
        self._loop.watch(fd := uplink.attach(self._loop))
        try:
            agent.serve(uplink, partial(self._check, agent), joined)
        finally:
            self._loop.ignore(fd)

    def _outlive_heads(self, agent: Agent, process: str) -> NoReturn:
        """Keep the detached workspaces, and join each head that asks for them."""
        self._has_left_its_pool = True
        while agent.can_go_on_alone:
            invitation, name = agent.wait_for_invitation(self._check), self.settings.name
            agent.accept(invitation, name)
            uplink = new_uplink(invitation.cluster.address, invitation.cluster.keys, "node", process)
            try:
                uplink.connect(CONNECT_TIMEOUT, self._check)
                self._serve(agent, uplink, lambda: None)
            except Refused:  # The cluster has a node of this name.
                self.settings = replace(self.settings, name=f"{name}-{invitation.job}")
                agent.invitation = None if name.endswith(invitation.job) else invitation
            except (ClusterError, LetGo) as error:
                log.info("left the cluster: %s", error)
            finally:
                uplink.close(self._stop_reason or "it stopped")
        raise Stopped("its head has gone")


def main() -> None:
    """An embedded cluster's node."""
    settings = msgspec.json.decode(sys.argv[-1], type=NodeSettings)
    try:
        service = Service(settings, f"ipc://{settings.directory}/head", None)
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(hardware.EXIT_BAD_SETTINGS)
    journal.start(journal.path_for(settings.name, settings.directory))
    service.run()
    if settings.parent and not settings.parent.lives():
        shutil.rmtree(settings.directory, ignore_errors=True)  # In case the head was killed first.
