"""When a pool asks its engine for jobs, and when it gives them back.

Each `step` compares three things: the jobs that it has asked for, the nodes of those that the head has,
and the work that waits.
"""

import itertools
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from nbcluster.errors import ClusterError
from nbcluster.launch.engine import Order, Report
from nbcluster.launch.left_running import Machine
from nbcluster.launch.pool_detached import DetachedMachines
from nbcluster.launch.pool_job import JobState, PoolJob
from nbcluster.launch.pool_options import PoolPlan
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT, listed, plural, show_duration
from nbcluster.protocol.views import Demand
from nbcluster.transport.cluster_file import ClusterFile

POOL_REMOVED = "its pool was removed"
AT_ONCE = 0.001
"""The deadline of a drain that waits for values to move, but not for work to finish."""
_SCALE_UP_DELAY = 1.0
"""Work that waits for fewer seconds than this gets no machine of its own."""
_WITHDRAW_DELAY = 10.0
"""The most seconds for which a job stays in the engine's queue once no work needs it."""
_RECONNECT_GRACE = 30.0
"""Seconds that a job is kept for a node that was cut off."""
_INVITE_EVERY = 10.0
"""The most seconds between two tries to reach a detached machine, which its user may be waiting for."""
_JOIN_TIMEOUT = 60.0
"""Seconds that the rest of a job's nodes have to join, once one has."""
_FAIL_FAST_PERIOD = 5.0
"""Seconds after a failure in which the work that needs this pool fails too, instead of waiting."""
_MAX_FAILURES = 3
"""After this many failures in a row, a pool asks for jobs only when work waits, so someone sees them fail."""
_UNKNOWN_MEMORY = 2**50
"""Memory that is promised until a node has shown how much there is."""
_OUTPUT = ". Its output:\n"


class Pool:
    def __init__(self, plan: PoolPlan, cluster: ClusterFile, send: Callable[[m.Message], None]) -> None:
        self._plan, self._engine, self._cluster, self._send = plan, plan.engine, cluster, send
        self._min_nodes, self._max_nodes = plan.least, plan.most
        self.jobs: dict[str, PoolJob] = {}
        self.failure = ""
        self._detached = DetachedMachines(plan)
        self._open_ended = plan.engine.vague
        self._numbers = itertools.count(1)
        self._failures = 0
        self._failed_at = self._fail_fast_until = self._retry_at = 0.0
        self._shortfall_since: float | None = None
        self._needed_at = 0.0
        node = self._engine.node
        simulated = not node.gpus
        gpus = (
            m.Gpu(n, "", "GPU", _UNKNOWN_MEMORY, simulated) for n in range(node.gpus or node.simulate_gpus)
        )
        self._spec = m.NodeSpec(
            f"pool {plan.name}", node.cpus or UNIT, (0,), node.memory or _UNKNOWN_MEMORY, tuple(gpus),
            node.resources, node.labels, node.max_workers, mailbox=self._engine.mailboxes,
        )  # fmt: skip

    @property
    def coming(self) -> int:
        return sum(job.coming for job in self.jobs.values())

    @property
    def present(self) -> int:
        return sum(job.present for job in self.jobs.values())

    def begin(self, now: float) -> None:
        """Ask for the nodes that the pool starts with."""
        self._detached.claim_earlier()
        self._invite(now)
        first = 0 if self._plan.resumes else max(0, self._plan.first - len(self.jobs))
        # Nodes that are kept together are asked for together, so that none idles while another queues.
        together = self._engine.GANGS and not self._plan.idle
        job_sizes = [first] if first and together else [1] * first
        for count in job_sizes:
            if not self._start(now, count, on_demand=False):
                break

    def _invite(self, now: float) -> None:
        for machine in self._detached.uninvited:
            self._start(now, 1, on_demand=False, resumes=machine)

    def joined(self, now: float, spec: m.NodeSpec) -> None:
        job = self.jobs.get(spec.job)
        if job is None or spec.name in job.node_names:
            return
        job.node_joined(spec.name, now)
        self._detached.joined(spec)
        if job.submitted_at > self._failed_at:
            self.failure, self._failures = "", 0
        # From now on, promise what a real node offered. The next node may get other GPUs, so drop their ids.
        gpus = tuple(replace(gpu, index=n, uuid="") for n, gpu in enumerate(spec.gpus))
        self._spec = replace(self._spec, cpus=spec.cpus, memory=spec.memory, gpus=gpus)
        self._open_ended = self._open_ended and not self._engine.ALLOCATES

    def promise(self, now: float) -> m.Promise:
        """What the head should know of this pool now."""
        statuses = Counter(job.status for job in self.jobs.values() if job.lacks_a_node)
        status = listed((f"{text} ({n} times)" if n > 1 else text for text, n in statuses.items()), most=4)
        if not status and self.failure and now < self._retry_at:
            status = f"its last job failed, so the next is put off for {show_duration(self._backoff)}"
        status = (
            status
            or f"has {self.present} of at most {plural(self._max_nodes, 'node')}, and grows when work waits"
        )
        if self.failure:
            status += f". Before that, {self.failure.partition(_OUTPUT)[0]}"
        return m.Promise(
            self._plan.name,
            self._spec,
            self._max_nodes,
            status,
            open_ended=self._open_ended,
            error=self.failure if now < self._fail_fast_until and not self.coming else "",
            coming=self.coming,
            failure=self.failure,
            detached_idle=self._engine.node.detached_idle if self._engine.mailboxes else 0.0,
        )

    def released(self, drain: m.Drain) -> None:
        """The head has begun to drain one of a job's nodes."""
        if job := self.jobs.get(drain.job):
            job.node_released()
            self._detached.released(job.id, drain.node)
            if drain.shrinks_pool:
                self._max_nodes = max(0, self._max_nodes - 1)
                self._min_nodes = min(self._min_nodes, self._max_nodes)
                self._engine.retire(job.id)

    def poll(self) -> None:
        """Call it before asking for the demand, so that the head's news is never older than the engine's."""
        lacking = [job.id for job in self.jobs.values() if job.lacks_a_node]
        try:
            reports = self._engine.poll(lacking)
        except (ClusterError, OSError) as error:
            reports = dict.fromkeys(lacking, Report(f"its jobs cannot be checked ({error})"))
        for job_id, report in reports.items():
            self.jobs[job_id].take_report(report)

    def step(self, now: float, demand: Demand) -> bool:
        """False once the pool has nothing more to do."""
        self._detached.follow(demand)
        for job in list(self.jobs.values()):
            self._reconcile(now, job, demand.jobs.get(job.id))
        if demand.removed or not self._max_nodes:
            self._stop([job for job in self.jobs.values() if job.id not in demand.jobs])
            for name in itertools.chain(*demand.jobs.values()):
                self._send(m.Drain(name, POOL_REMOVED))
            return bool(self.jobs)
        if now >= min(self._retry_at, self._failed_at + _INVITE_EVERY):
            self._invite(now)
        below_minimum = self._min_nodes - self.present if self._failures < _MAX_FAILURES else 0
        missing = max(demand.wanted, below_minimum)
        self._grow(now, missing - self.coming)
        self._withdraw(now, self.coming - missing)
        if self._plan.idle and not demand.wanted:
            self._shrink(demand, self.present - self._min_nodes)
        return True

    def _reconcile(self, now: float, job: PoolJob, nodes: dict[str, float] | None) -> None:
        """`nodes` is None if the head has no node of this job, and empty if it has only draining ones."""
        job.count_nodes(len(nodes or ()))
        if nodes is not None and job.state is JobState.ENDED and self._engine.ALLOCATES:
            self._send(m.JobEnded(self._plan.name, job.id, job.status))
        if nodes is not None:
            job.last_seen_at = now
            if job.coming and now > job.last_joined_at + _JOIN_TIMEOUT:
                self._fail(now, f"{plural(job.coming, 'node')} of a job did not join", job)
                job.coming = 0
        elif not (job.coming or job.expected):
            if job.is_revoked:
                self._fail(now, job.status, job)
            self._stop([job], has_ended=job.is_revoked)  # All of its nodes have drained.
        elif job.state is JobState.ENDED:
            self._fail(now, job.status, job)
            self._stop([job], has_ended=self._engine.ALLOCATES)  # A login may end while its node goes on.
        elif job.state is JobState.RUNNING and self._detached.are_in(job.id):
            self._stop([job])  # Its node waits to be invited.
        elif job.state is JobState.RUNNING and now > job.last_seen_at + _RECONNECT_GRACE:
            self._fail(now, "a lost node did not come back", job)
            self._stop([job])

    @property
    def _backoff(self) -> float:
        return min(120.0, _FAIL_FAST_PERIOD * 2.0 ** min(self._failures - 1, 5))

    def _fail(self, now: float, what: str, job: PoolJob | None = None) -> None:
        log = self._engine.log(job.id) if job else ""
        self.failure = what + _OUTPUT + log if log else what
        self._failures += 1
        self._failed_at = now
        # Only a failure to start suggests that the next job will fail too.
        if job is None or job.coming:
            self._fail_fast_until = now + _FAIL_FAST_PERIOD
            self._retry_at = now + self._backoff

    def _start(self, now: float, count: int, on_demand: bool, resumes: Machine | None = None) -> bool:
        job_id = f"{self._plan.name}-{next(self._numbers)}"
        settings = replace(
            self._engine.node, pool=self._plan.name, job=job_id, mailboxes=self._engine.mailboxes
        )
        try:
            order = Order(job_id, count, settings, self._cluster)
            report = self._engine.resume(order, resumes) if resumes else self._engine.start(order)
        except (ClusterError, OSError) as error:
            self._fail(now, str(error))
            return False
        if resumes:
            self._detached.invited(resumes, job_id)
        job = self.jobs[job_id] = PoolJob(job_id, count, on_demand, now)
        job.take_report(report)
        return True

    def _grow(self, now: float, shortfall: int) -> None:
        room = self._max_nodes - sum(job.coming + (job.present or job.expected) for job in self.jobs.values())
        if self._engine.size is not None:
            room = min(room, self._engine.size - len(self.jobs) - len(self._detached.uninvited))
        if min(shortfall, room) <= 0:
            self._shortfall_since = None
        elif self._shortfall_since is None:
            self._shortfall_since = now
        elif now >= max(self._shortfall_since + _SCALE_UP_DELAY, self._retry_at):
            for _ in range(min(shortfall, room)):
                if not self._start(now, 1, on_demand=True):
                    break

    def _withdraw(self, now: float, surplus: int) -> None:
        """Take back jobs that still queue for work that has gone, the newest first."""
        if surplus <= 0:
            self._needed_at = now
        elif now > self._needed_at + min(_WITHDRAW_DELAY, self._plan.idle or _WITHDRAW_DELAY):
            queued = [job for job in self.jobs.values() if job.on_demand and job.state is JobState.PENDING]
            self._stop(queued[-surplus:])

    def _shrink(self, demand: Demand, surplus: int) -> None:
        idle = self._plan.idle
        unused = [
            name for nodes in demand.jobs.values() for name, seconds in nodes.items() if seconds >= idle
        ]
        for name in unused[: max(0, surplus)]:
            self._send(m.Drain(name, f"it was idle for {show_duration(idle)}", only_if_idle=True))

    def _stop(self, jobs: list[PoolJob], has_ended: bool = False) -> None:
        """One that may have detached workspaces is left running."""
        left = [job.id for job in jobs if self._detached.are_in(job.id) and not has_ended]
        stopped = [job.id for job in jobs if job.id not in left]
        for job in jobs:
            job.stop()
            del self.jobs[job.id]
            self._detached.job_ended(job.id, is_for_good=job.id in stopped)
        if left:
            self._engine.leave(left)
        if stopped:
            self._engine.stop(stopped)

    def without_detached(self, demand: Demand) -> Demand:
        """For a pool that is ending: it leaves those jobs now, so that their nodes are not drained."""
        self._detached.follow(demand)
        self._stop([job for job in self.jobs.values() if self._detached.are_in(job.id)])
        return Demand(0, {job: nodes for job, nodes in demand.jobs.items() if job in self.jobs}, removed=True)

    def close(self) -> None:
        self._stop(list(self.jobs.values()))
