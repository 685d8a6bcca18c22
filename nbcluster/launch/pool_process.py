"""A pool's own process, which is a client of the cluster.

It is apart from the kernel so that it scales while the kernel holds the GIL, and so that it can end its
jobs after the kernel has been killed. It gets its `PoolSettings` on standard input, and answers with one
message on standard output: nothing if its first jobs were accepted, or else why not.
"""

import contextlib
import itertools
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import BinaryIO, TypeVar, cast

import msgspec

from nbcluster import system
from nbcluster.errors import ClusterError, ClusterLostError
from nbcluster.launch.engine import tail
from nbcluster.launch.pool import AT_ONCE, POOL_REMOVED, Pool
from nbcluster.launch.pool_options import PoolPlan
from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import new_process_id
from nbcluster.protocol.settings import Parent
from nbcluster.transport.cluster_file import ClusterFile
from nbcluster.transport.loop import Loop
from nbcluster.transport.uplink import new_uplink

T = TypeVar("T")
_STEP = 0.25
_HANDOVER_TIMEOUT = 15.0
"""Seconds for a standing cluster to move values off the nodes of a pool whose notebook has gone."""
_EXIT_TIMEOUT = 90.0
"""Seconds after which a process that should leave exits, even if its engine has not ended its jobs."""
_STARTED = b"+"


@dataclass(frozen=True)
class PoolSettings:
    """What a pool's process is started with."""

    plan: PoolPlan
    cluster: ClusterFile | str
    """A standing cluster's file, or the address of a private cluster's head."""
    parents: tuple[Parent, ...]


class PoolProcess:
    """A pool's process, as the notebook or head that started it sees it."""

    def __init__(self, settings: PoolSettings) -> None:
        self.name = settings.plan.name
        self._owner = os.getpid()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            system.python_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        # The process may end long before `stop` is called, and must not stay a zombie until then.
        threading.Thread(target=self._process.wait, name="nbcluster-pool", daemon=True).start()
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pickle.dump(settings, pipe)

    def started(self, timeout: float | None) -> bool:
        """Whether its first jobs have been accepted. Raises ClusterError if they never will be."""
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            return False
        if (answer := self._process.stdout.read()) == _STARTED:
            return True
        self._process.wait()
        reason = answer.decode() or f"its process failed:\n{tail(self._errors.fileno())}"
        raise ClusterError(f"Pool {self.name} could not start: {reason}")

    def stop(self) -> None:
        """Wait while it ends its jobs. If that takes long, it goes on alone."""
        if os.getpid() == self._owner:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_HANDOVER_TIMEOUT + 10)
            assert self._process.stdout
            self._process.stdout.close()
            self._errors.close()


class _Leave(Exception):
    """The time for handing values over is up, so the pool must end its jobs now."""


class _PoolClient:
    """The pool's side of its connection to the head."""

    def __init__(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._id = new_process_id()
        cluster = settings.cluster
        address, keys = (cluster, None) if isinstance(cluster, str) else (cluster.address, cluster.keys)
        self._uplink = new_uplink(address, keys, "client", self._id)
        self._loop = Loop()
        self._loop.watch(self._uplink.attach(self._loop))
        self._inbox: deque[m.Message] = deque()
        self._query_numbers = itertools.count()
        self._pool: Pool | None = None
        self._promised: m.Promise | None = None
        self._leave_at = float("inf")
        self._asked_to_leave = False

    def _listen_for_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_asked_to_leave", True))

    def _watch_parents(self) -> None:
        """Set the deadline for leaving, then enforce it. This runs on a thread, as an engine can hang."""
        while not self._asked_to_leave and all(parent.lives() for parent in self._settings.parents):
            time.sleep(0.2)
        private = isinstance(self._settings.cluster, str)
        self._leave_at = time.monotonic() + (0 if private else _HANDOVER_TIMEOUT)
        time.sleep(_EXIT_TIMEOUT if self._pool else 5)
        os._exit(1)

    def _leave_if_due(self) -> None:
        if time.monotonic() >= self._leave_at:
            raise _Leave

    def _ask(self, query: m.Query[T]) -> T:
        """Messages are handled in order, so the pool knows of each join and drain before the answer."""
        uplink, query_id = self._uplink, f"{self._id}-q{next(self._query_numbers)}"
        uplink.send([m.Ask(query_id, cast(m.AnyQuery, query))])
        while True:
            while self._inbox:
                message = self._inbox.popleft()
                if isinstance(message, m.Answer):
                    if message.error:
                        raise ClusterError(message.error)
                    return query.decode_answer(message.data)
                if isinstance(message, m.Stop):
                    raise ClusterError(message.reason)
                if isinstance(message, m.Join) and self._pool:
                    self._pool.joined(time.monotonic(), message.spec)
                if isinstance(message, m.Drain) and self._pool:
                    self._pool.released(message)
            self._leave_if_due()
            if time.monotonic() >= uplink.beat_at:
                uplink.heartbeat()
                if uplink.given_up:
                    raise ClusterLostError("the head does not answer")
            for messages in uplink.receive(self._loop.wait(uplink.readable, _STEP, 1)):
                self._inbox += messages

    def _publish(self, pool: Pool, now: float) -> None:
        if (promise := pool.promise(now)) != self._promised:
            self._promised = promise
            self._uplink.send([promise])

    def run(self, answer: BinaryIO) -> None:
        self._listen_for_signals()
        threading.Thread(target=self._watch_parents, name="nbcluster-parents", daemon=True).start()
        try:
            with contextlib.ExitStack() as cleanup:
                self._uplink.connect(30, self._leave_if_due)
                cleanup.push(lambda _, error, __: self._uplink.close(self._failure(error, answer)))
                pool = self._begin(cleanup)
                with contextlib.suppress(BrokenPipeError), answer:
                    answer.write(_STARTED)
                while self._step(pool):
                    time.sleep(_STEP)
        except (_Leave, ClusterError, OSError) as error:
            if not answer.closed:
                answer.write((str(error) or "its cluster has ended").encode())

    def _failure(self, error: BaseException | None, answer: BinaryIO) -> str:
        """For the head to tell the notebooks, once no one waits for the `answer` any more."""
        if error is None or isinstance(error, _Leave) or not answer.closed:
            return ""
        return str(error).rstrip(".") if isinstance(error, ClusterError) else f"it failed with {error!r}"

    def _begin(self, cleanup: contextlib.ExitStack) -> Pool:
        plan, cluster = self._settings.plan, self._settings.cluster
        cleanup.callback(plan.engine.close)
        default_address = plan.engine.open()
        self._listen_for_signals()  # Ray puts its own handlers in their place.
        if plan.engine.listen or isinstance(cluster, str):
            file = self._ask(m.Listen(plan.engine.listen or default_address))
            cluster = msgspec.json.decode(file, type=ClusterFile)
        pool = self._pool = Pool(plan, cluster, lambda message: self._uplink.send([message]))
        cleanup.callback(pool.close)
        self._publish(pool, time.monotonic())
        self._ask(m.Ping())  # A name that is taken must be refused before a job is sent.
        pool.begin(time.monotonic())
        if pool.failure and not pool.jobs:
            raise ClusterError(pool.failure)
        self._publish(pool, time.monotonic())
        self._ask(m.Ping())
        return pool

    def _step(self, pool: Pool) -> bool:
        name = self._settings.plan.name
        pool.poll()
        demand = self._ask(m.GetDemand(name))
        if self._leave_at < float("inf"):
            demand = pool.without_detached(demand)
            nodes = itertools.chain(*demand.jobs.values())
            self._uplink.send([m.Drain(node, POOL_REMOVED, AT_ONCE) for node in nodes])
        # Both calls get the same time. Otherwise a slow engine could use up the period in which a failure
        # makes waiting work fail, and the head would never hear of that failure.
        now = time.monotonic()
        has_more_to_do = pool.step(now, demand)
        self._publish(pool, now)
        return has_more_to_do


def main() -> None:
    with open(os.dup(1), "wb", buffering=0) as answer:
        os.dup2(2, 1)  # What an engine prints must not be taken for the answer, nor keep its pipe open.
        _PoolClient(pickle.load(sys.stdin.buffer)).run(answer)
