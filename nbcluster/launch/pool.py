"""When a pool asks its engine for jobs, and when it gives them back.

Each `step` compares three things: the jobs that it has asked for, the nodes of those that the head has,
and the work that waits. A job's node is *coming*, *present*, *released* (it was told to drain) or *lost*.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from nbcluster.errors import ClusterError
from nbcluster.launch.engine import Order, Report
from nbcluster.launch.pool_options import PoolPlan
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT, listed, plural, show_duration
from nbcluster.protocol.views import Demand
from nbcluster.transport.cluster_file import ClusterFile

REMOVED = "it was removed"
POOL_REMOVED = "its pool was removed"
AT_ONCE = 0.001
"""The deadline of a drain that waits for values to move, but not for work to finish."""
_STEADY = 1.0
"""Work that waits for less than this gets no machine of its own."""
_UNWANTED = 10.0
_RETURN = 30.0
"""Seconds that a job is kept for a node that was cut off."""
_STRAGGLER = 60.0
_REFUSING = 5.0
"""Seconds after a failure in which the work that needs this pool fails too, instead of waiting."""
_UNKNOWN = 2**50
"""Memory that is promised until a node has shown how much there is."""


@dataclass(eq=False)
class PoolJob:
    id: str
    report: Report
    coming: int
    wanted_only: bool
    """It was asked for because work waited, not because the user gave a number."""
    asked_at: float
    expected: int = 0
    """Nodes that have joined and were not released."""
    present: int = 0
    names: set[str] = field(default_factory=set)
    joined_at: float = 0.0
    seen_at: float = 0.0

    @property
    def lacks_a_node(self) -> bool:
        return bool(self.coming) or self.present < self.expected


class Pool:
    def __init__(self, plan: PoolPlan, cluster: ClusterFile, send: Callable[[m.Message], None]) -> None:
        self._plan, self._engine, self._cluster, self._send = plan, plan.engine, cluster, send
        self._least, self._most = plan.least, plan.most
        self.jobs: dict[str, PoolJob] = {}
        self.failure = ""
        self._vague = plan.engine.vague
        self._numbers = itertools.count(1)
        self._failures = 0
        self._failed_at = self._refusing_until = self._retry_at = 0.0
        self._short_since: float | None = None
        self._needed_at = 0.0
        node = self._engine.node
        pretend = not node.gpus
        gpus = (m.Gpu(n, "", "GPU", _UNKNOWN, pretend) for n in range(node.gpus or node.simulate_gpus))
        self._spec = m.NodeSpec(
            f"pool {plan.name}", node.cpus or UNIT, (0,), node.memory or _UNKNOWN, tuple(gpus),
            node.resources, node.labels, node.max_workers,
        )  # fmt: skip

    @property
    def coming(self) -> int:
        return sum(job.coming for job in self.jobs.values())

    def begin(self, now: float) -> None:
        first = self._plan.first
        # Nodes that are kept together are asked for together, so that none idles while another queues.
        together = self._engine.GANGS and not self._plan.idle
        for count in [first] * bool(first) if together else [1] * first:
            if not self._start(now, count, wanted_only=False):
                break

    def joined(self, now: float, spec: m.NodeSpec) -> None:
        job = self.jobs.get(spec.job)
        if job is None or spec.name in job.names:
            return
        job.names.add(spec.name)
        job.coming = max(0, job.coming - 1)
        job.expected += 1
        job.present += 1
        job.joined_at = job.seen_at = now
        if job.asked_at > self._failed_at:
            self.failure, self._failures = "", 0
        # From now on, promise what a real node offered. The next may get other GPUs of the same machine.
        gpus = tuple(replace(gpu, index=n, uuid="") for n, gpu in enumerate(spec.gpus))
        self._spec = replace(self._spec, cpus=spec.cpus, memory=spec.memory, gpus=gpus)
        self._vague = self._vague and not self._engine.ALLOCATES

    def promise(self, now: float) -> m.Promise:
        news = Counter(job.report.text for job in self.jobs.values() if job.lacks_a_node)
        status = listed((text + f" ({n} times)" * (n > 1) for text, n in news.items()), most=4)
        if not status and self.failure and now < self._retry_at:
            status = f"its last job failed, so the next is put off for {show_duration(self._backoff)}"
        present = sum(job.present for job in self.jobs.values())
        return m.Promise(
            self._plan.name,
            self._spec,
            self._most,
            status or f"has {present} of at most {plural(self._most, 'node')}, and grows when work waits",
            open_ended=self._vague,
            error=self.failure if now < self._refusing_until and not self.coming else "",
            coming=self.coming,
            failure=self.failure,
        )

    def released(self, job_id: str, reason: str) -> None:
        """The head has begun to drain one of a job's nodes."""
        if job := self.jobs.get(job_id):
            job.expected = max(0, job.expected - 1)
            if reason == REMOVED:
                self._most = max(0, self._most - 1)
                self._least = min(self._least, self._most)
                self._engine.retire(job_id)

    def poll(self) -> None:
        """Call it before asking for the demand, so that the head's word on an ended job is never older."""
        lacking = [job.id for job in self.jobs.values() if job.lacks_a_node]
        for job_id, report in self._engine.poll(lacking).items():
            self.jobs[job_id].report = report

    def step(self, now: float, demand: Demand) -> bool:
        """False once the pool has nothing more to do."""
        for job in list(self.jobs.values()):
            self._follow(now, job, demand.jobs.get(job.id))
        if demand.removed or not self._most:
            self._stop([job for job in self.jobs.values() if job.id not in demand.jobs])
            for name in itertools.chain(*demand.jobs.values()):
                self._send(m.Drain(name, POOL_REMOVED))
            return bool(self.jobs)
        present = sum(job.present for job in self.jobs.values())
        # A pool that keeps failing asks again only for work, which someone is there to see fail.
        missing = max(demand.wanted, (self._least - present) * (self._failures < 3))
        self._grow(now, missing - self.coming)
        self._withdraw(now, self.coming - missing)
        if self._plan.idle and not demand.wanted:
            self._shrink(demand, present - self._least)
        return True

    def _follow(self, now: float, job: PoolJob, nodes: dict[str, float] | None) -> None:
        before, job.present = job.present, len(nodes or ())
        if job.present < min(before, job.expected) and not job.report.ended:
            job.report = Report("a node was lost, and its job is being checked")
        if nodes is not None:
            job.seen_at = now
            if job.coming and now > job.joined_at + _STRAGGLER:
                self._fail(now, f"{plural(job.coming, 'node')} of a job did not join", job)
                job.coming = 0
        elif not (job.coming or job.expected):
            self._stop([job])
        elif job.report.ended or (job.names and now > job.seen_at + _RETURN):
            self._fail(now, job.report.text if job.report.ended else "a lost node did not come back", job)
            self._stop([job])

    @property
    def _backoff(self) -> float:
        return min(120.0, _REFUSING * 2.0 ** min(self._failures - 1, 5))

    def _fail(self, now: float, what: str, job: PoolJob | None = None) -> None:
        log = self._engine.log(job.id) if job else ""
        self.failure = f"{what}. Its output:\n{log}" if log else what
        self._failures += 1
        self._failed_at = now
        # The loss of a node that worked says nothing against the next one.
        if job is None or job.coming:
            self._refusing_until = now + _REFUSING
            self._retry_at = now + self._backoff

    def _start(self, now: float, count: int, wanted_only: bool) -> bool:
        job_id = f"{self._plan.name}-{next(self._numbers)}"
        settings = replace(self._engine.node, pool=self._plan.name, job=job_id)
        try:
            report = self._engine.start(Order(job_id, count, settings, self._cluster))
        except (ClusterError, OSError) as error:
            self._fail(now, str(error))
            return False
        self.jobs[job_id] = PoolJob(job_id, report, count, wanted_only, now)
        return True

    def _grow(self, now: float, short: int) -> None:
        room = self._most - sum(job.coming + (job.present or job.expected) for job in self.jobs.values())
        if self._engine.size is not None:
            room = min(room, self._engine.size - len(self.jobs))
        if min(short, room) <= 0:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        elif now >= max(self._short_since + _STEADY, self._retry_at):
            for _ in range(min(short, room)):
                if not self._start(now, 1, wanted_only=True):
                    break

    def _withdraw(self, now: float, surplus: int) -> None:
        """Take back jobs that still queue for work that has gone, the newest first."""
        if surplus <= 0:
            self._needed_at = now
        elif now > self._needed_at + min(_UNWANTED, self._plan.idle or _UNWANTED):
            queued = [job for job in self.jobs.values() if job.wanted_only and not job.names]
            self._stop(queued[-surplus:])

    def _shrink(self, demand: Demand, spare: int) -> None:
        idle = self._plan.idle
        unused = [
            name for nodes in demand.jobs.values() for name, seconds in nodes.items() if seconds >= idle
        ]
        for name in unused[: max(0, spare)]:
            self._send(m.Drain(name, f"it was idle for {show_duration(idle)}", only_if_idle=True))

    def _stop(self, jobs: list[PoolJob]) -> None:
        if jobs:
            self._engine.stop([self.jobs.pop(job.id).id for job in jobs])

    def close(self) -> None:
        self._stop(list(self.jobs.values()))
