"""A pool's own process, which is a client of the cluster.

It is apart from the kernel so that it scales while the kernel holds the GIL, and so that it can end its
jobs after the kernel has been killed. It gets its `Brief` on standard input, and answers with one message
on standard output: nothing if its first jobs were accepted, or else why not.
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
from nbcluster.protocol.views import Demand
from nbcluster.transport.cluster_file import ClusterFile
from nbcluster.transport.uplink import Uplink

T = TypeVar("T")
_STEP = 0.25
_HANDOVER = 15.0
"""Seconds for a standing cluster to move values off the nodes of a pool whose notebook has gone."""
_LAST_RESORT = 90.0
_STARTED = b"+"


@dataclass(frozen=True)
class Brief:
    plan: PoolPlan
    cluster: ClusterFile | str
    """A standing cluster's file, or the address of a private cluster's head."""
    parents: tuple[Parent, ...]


class PoolProcess:
    """The handle of whoever started it."""

    def __init__(self, brief: Brief) -> None:
        self.name = brief.plan.name
        self._owner = os.getpid()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            system.python_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        threading.Thread(target=self._process.wait, name="nbcluster-pool", daemon=True).start()  # No zombie.
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pickle.dump(brief, pipe)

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
                self._process.wait(_HANDOVER + 10)
            assert self._process.stdout
            self._process.stdout.close()
            self._errors.close()


class _Leave(Exception):
    pass


class _Member:
    """The pool's side of its connection to the head."""

    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._id = new_process_id()
        cluster = brief.cluster
        address, keys = (cluster, None) if isinstance(cluster, str) else (cluster.address, cluster.keys)
        self._uplink = Uplink(address, keys, "client", self._id)
        self._inbox: deque[m.Message] = deque()
        self._questions = itertools.count()
        self._beaten = 0.0
        self._pool: Pool | None = None
        self._promised: m.Promise | None = None
        self._leave_at = float("inf")
        self._asked_to_leave = False

    def _listen_for_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_asked_to_leave", True))

    def _watch_parents(self) -> None:
        """On a thread, as an engine's call can hang."""
        while not self._asked_to_leave and all(parent.lives() for parent in self._brief.parents):
            time.sleep(0.2)
        private = isinstance(self._brief.cluster, str)
        self._leave_at = time.monotonic() + (0 if private else _HANDOVER)
        time.sleep(_LAST_RESORT if self._pool else 5)
        os._exit(1)

    def _check(self) -> None:
        if time.monotonic() >= self._leave_at:
            raise _Leave

    def _ask(self, query: m.Query[T]) -> T:
        """Messages are handled in order, so the pool knows of each join and drain before the answer."""
        uplink, question = self._uplink, f"{self._id}-q{next(self._questions)}"
        uplink.send([m.Ask(question, cast(m.AnyQuery, query))])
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
                    self._pool.released(message.node, message.reason)
            self._check()
            if time.monotonic() >= self._beaten + 1:
                self._beaten = time.monotonic()
                uplink.heartbeat()
                if uplink.given_up:
                    raise ClusterLostError("the head does not answer")
            if uplink.readable():
                self._inbox.extend(next(uplink.receive(1)))
            else:
                select.select([uplink.fileno()], [], [], _STEP)

    def _publish(self, pool: Pool, now: float) -> None:
        if (promise := pool.promise(now)) != self._promised:
            self._promised = promise
            self._uplink.send([promise])

    def run(self, answer: BinaryIO) -> None:
        self._listen_for_signals()
        threading.Thread(target=self._watch_parents, name="nbcluster-parents", daemon=True).start()
        try:
            with contextlib.ExitStack() as cleanup:
                self._uplink.connect(30, self._check)
                cleanup.callback(self._uplink.close)
                pool = self._begin(cleanup)
                with contextlib.suppress(BrokenPipeError), answer:
                    answer.write(_STARTED)
                while self._step(pool):
                    time.sleep(_STEP)
        except (_Leave, ClusterError, OSError) as error:
            if not answer.closed:
                answer.write((str(error) or "its cluster has ended").encode())

    def _begin(self, cleanup: contextlib.ExitStack) -> Pool:
        plan, cluster = self._brief.plan, self._brief.cluster
        cleanup.callback(plan.engine.close)
        usual = plan.engine.open()
        self._listen_for_signals()  # Ray puts its own handlers in their place.
        if plan.engine.listen or isinstance(cluster, str):
            file = self._ask(m.Listen(plan.engine.listen or usual))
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
        name = self._brief.plan.name
        pool.poll()
        demand = self._ask(m.GetDemand(name))
        if self._leave_at < float("inf"):
            demand = Demand(0, demand.jobs, removed=True)
            nodes = itertools.chain(*demand.jobs.values())
            self._uplink.send([m.Drain(node, POOL_REMOVED, AT_ONCE) for node in nodes])
        now = time.monotonic()  # One time for both, so that a slow engine cannot make a refusal lapse unsaid.
        going_on = pool.step(now, demand)
        self._publish(pool, now)
        return going_on


def main() -> None:
    with open(os.dup(1), "wb", buffering=0) as answer:
        os.dup2(2, 1)  # Nothing that an engine prints may pass for the answer, or keep its pipe open.
        _Member(pickle.load(sys.stdin.buffer)).run(answer)
