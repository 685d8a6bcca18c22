"""A node's workers: which process serves each lease, on which cores, and when a process ends.

A lease gets an idle worker with an equal `WorkerKey` if there is one, else the spare, else a new process.
When the lease closes, its worker stays idle until it times out or a new worker needs its place.

A kept worker holds live values of a notebook. It serves only the leases that name it, and it gives way only
to work that cannot start otherwise. A warm worker, which has stored values on its GPUs, stays as long, but
serves any lease with its key. So does one that has the frames of a failure, for a shorter time.
"""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable

from nbcluster import system
from nbcluster.node.gpus import Devices
from nbcluster.node.lease import LeaseState, NodeLease
from nbcluster.node.trackers import Trackers
from nbcluster.node.worker_handle import (
    STOPPED,
    StopReason,
    WorkerHandle,
    WorkerKey,
    WorkerState,
    describe_exit,
    stopped_as,
)
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT, show_duration
from nbcluster.protocol.peers import OWN_NODE
from nbcluster.transport.loop import Loop

log = logging.getLogger("nbcluster")
GPU_IDLE_TIMEOUT = 30.0
"""The most seconds for which an idle worker keeps its hold on a GPU."""
SURPLUS_IDLE_TIMEOUT = 2.0
"""The most seconds for which an idle worker is kept while the node has more workers than it should."""
_SPARE_DELAY = 0.3
"""Seconds until the spare is replaced, so that its start does not slow the work that took the last one."""
_SPARE_RETRY = 5.0
"""Seconds between two starts of a spare, so that one that dies at once is not started in a tight loop."""
_MOST_WITH_FRAMES = 8
"""Idle workers that are kept only for their frames, on a node with fewer CPUs than this."""
_DEEP_QUEUE, _SHORT_TASK = 64, 1e-4
_LEFT_RUNNING = "This cell was not run. The one that it waited for goes on."


class WorkerPool:
    def __init__(
        self,
        loop: Loop,
        spec: m.NodeSpec,
        devices: Devices,
        idle_timeout: float,
        send: Callable[[m.Message], None],
        pins: bool = True,
    ) -> None:
        self.workers: dict[int, WorkerHandle] = {}
        """Every worker that has not been reaped, by its pid."""
        self.leases: dict[str, NodeLease] = {}
        self.trackers = Trackers()
        self.is_streaming = False
        """A worker is running through a long queue of tiny tasks, whose results are best read in batches."""
        self._loop, self._spec, self._devices, self._send = loop, spec, devices, send
        self._idle_timeout, self._pins = idle_timeout, pins
        self._has_gpus = any(not gpu.simulated for gpu in spec.gpus)
        self._whole_cpus = math.ceil(spec.cpus / UNIT)
        self._workers_by_id: dict[str, WorkerHandle] = {}
        self._next_spare_at = 0.0
        self._shared_cores = spec.cores
        """Where work runs that has pinned no cores."""
        self._task_specs: dict[str, bytes] = {}
        self.on_question: Callable[[WorkerHandle, m.Forward], None] = lambda worker, message: None
        """Takes what a worker asks of its node."""
        self.on_end: Callable[[WorkerHandle], None] = lambda worker: None
        self._keep_spare(time.monotonic())

    # Messages from the head.

    def define(self, task_spec: m.TaskSpec) -> None:
        self._task_specs[task_spec.id] = m.encode(task_spec)

    def forget(self, ended: str) -> None:
        """`ended` may be the id of a task spec or of a client. No other client can use a client's workers."""
        if self._task_specs.pop(ended, None):
            return
        for worker in (*self._idle_workers(), *self.kept_workers()):
            if worker.key and worker.key.client == ended:
                worker.ask_to_exit()

    def open(self, message: m.Open) -> None:
        request = message.request
        if message.cores:
            self._update_shared_cores(also_pinned=message.cores)
        cores = message.cores or self._shared_cores
        threads = _thread_count(message, cores)
        gpus = message.gpus
        key = WorkerKey(
            message.client, request.env, request.visible_gpus or gpus, threads, request.memory,
            request.packages, request.installations,
        )  # fmt: skip
        if (kept := self._workers_by_id.get(request.worker)) and kept.key:
            gpus = kept.key.gpus or gpus
            key = kept.key._replace(gpus=gpus)
        env = dict.fromkeys(system.THREAD_VARIABLES, str(key.threads))
        env |= self._devices.environment(key.gpus)
        env |= dict(key.env)
        allocation = m.encode(m.Allocation(self._spec.name, cores, gpus, env, key.gpus, self._has_gpus))
        lease = self.leases[message.lease] = NodeLease(message, key, allocation)
        self._serve(lease)

    def run(self, run: m.Run) -> None:
        if lease := self.leases.get(run.lease):
            lease.add_task(run, self._task_specs[run.task_spec])
            if lease.inherited and lease.worker:
                self._send(m.Relay(lease.worker.id, m.Activity("the cell that was left running there")))

    def recall(self, message: m.Recall) -> None:
        if lease := self.leases.get(message.lease):
            self._send(m.Returned(lease.id, lease.take_back()))

    def interrupt(self, message: m.Interrupt) -> None:
        """An actor is treated gently: its queued calls stay in order, and a slow stop need not kill it."""
        lease = self.leases.get(message.lease)
        if lease is None or message.id not in lease.tasks:
            return
        if not lease.actor:
            self._send(m.Returned(lease.id, lease.take_back()))
        elif lease.inherited and lease.withdraw(message.id):
            self._send(m.Done(lease.id, message.id, m.failure(m.CANCELLED, _LEFT_RUNNING)))
        if lease.worker is None or message.id not in lease.tasks:
            return
        if message.how == "kill":
            lease.worker.kill(StopReason(m.CANCELLED, "was killed, as it did not stop when interrupted."))
            return
        lease.worker.send(message)
        if message.how in ("interrupt", "abort") or (message.how == "cancel" and not lease.actor):
            lease.task_interrupted(message.id, time.monotonic())

    def close(self, message: m.Close) -> None:
        lease = self.leases.get(message.lease)
        if lease is None:
            return
        worker = lease.worker
        if message.kill and worker:
            # The lease stays until the process has gone, as its resources are in use until then.
            if lease.tasks:
                worker.kill()
            else:
                worker.ask_to_exit()
            return
        self._remove_lease(lease)
        if message.kill:
            self._send(m.Exited("", lease.id, STOPPED.error, STOPPED.text, []))
        elif worker:
            worker.end_lease()
            worker.is_spent = lease.request.single_use
            if worker.is_spent and not worker.frames_for:
                worker.ask_to_exit()
            if worker.kept_for or lease.request.worker:
                self.serve_waiting_leases()

    def relay(self, message: m.Relay) -> None:
        worker = self._workers_by_id.get(message.process)
        if worker is None:
            return
        if isinstance(message.message, m.Stop):
            worker.kill(stopped_as(message.message.reason))
        else:
            worker.send(message.message)

    # From one head to the next.

    def keep_only(self, kept: list[NodeLease]) -> None:
        """Kill every other worker. The leases that are left get ids that no head would give."""
        for worker in self.workers.values():
            if all(worker is not lease.worker for lease in kept) and worker.state is not WorkerState.SPARE:
                worker.kill()
                worker.lease = ""
        self._task_specs.clear()
        for lease in kept:
            lease.rename(f"of worker {id(lease)}")
        self.leases = {lease.id: lease for lease in kept}

    def hand_over(self, lease: NodeLease, message: m.Open) -> None:
        """A lease that has outlived its head becomes this new one."""
        worker = lease.worker
        assert worker
        self.leases[message.lease] = self.leases.pop(lease.id)
        lease.rename(message.lease)
        lease.actor = worker.output.actor = message.actor
        lease.pinned_cores, lease.inherited = message.cores, set(lease.tasks)
        self._update_shared_cores()
        self._pin(worker, lease)
        self._send(m.Opened(lease.id, worker.id, worker.pid))

    # Finding a worker for a lease.

    def serve_waiting_leases(self) -> None:
        """Call it after a worker has ended, or a kept one has become idle: leases wait for nothing else."""
        for lease in list(self.leases.values()):
            if lease.state is LeaseState.WAITING:
                self._serve(lease)

    def _serve(self, lease: NodeLease) -> None:
        """Give a lease its worker, or leave it waiting for other processes to end."""
        if lease.request.worker:
            worker = self._workers_by_id.get(lease.request.worker)
            if worker is None or not worker.kept_for:
                return self._refuse(lease, "ObjectLostError", "needs a worker that has ended.")
            if worker.state is not WorkerState.IDLE:
                return
        else:
            worker = self._reusable_worker(lease)
        if lease.gpus and not self._vacate_gpus(lease, keep=worker):
            return
        if worker is None:
            if not self._make_room(lease):
                return
            try:
                worker = self._fresh_worker(lease)
            except OSError as error:
                reason = f"got no worker: node {self._spec.name} could not start one ({error})."
                return self._refuse(lease, "UnschedulableError", reason)
        worker.begin_lease(lease.id, lease.key, lease.reason, lease.actor)
        self._pin(worker, lease)
        self._send(m.Opened(lease.id, worker.id, worker.pid))
        lease.activate(worker)

    def _refuse(self, lease: NodeLease, error: str, reason: str) -> None:
        self._remove_lease(lease)
        self._send(m.Exited("", lease.id, error, reason, list(lease.tasks)))

    def _idle_workers(self, kept: bool = False) -> list[WorkerHandle]:
        """The one that is best to end comes first."""
        idle = (worker for worker in self.workers.values() if worker.state is WorkerState.IDLE)
        chosen = (worker for worker in idle if bool(worker.holds_values_for) == kept)
        return sorted(chosen, key=lambda worker: (bool(worker.kept_for), worker.idle_since))

    def kept_workers(self) -> list[WorkerHandle]:
        """Those that are idle, and the warm ones."""
        return self._idle_workers(kept=True)

    def _spare(self) -> WorkerHandle | None:
        return next((worker for worker in self.workers.values() if worker.state is WorkerState.SPARE), None)

    def _leaving_workers(self) -> list[WorkerHandle]:
        """Those that are stopping, and that the head no longer counts, as they have no lease."""
        return [worker for worker in self.workers.values() if worker.stopping and not worker.lease]

    def _reusable_worker(self, lease: NodeLease) -> WorkerHandle | None:
        if lease.actor or lease.request.single_use:
            return None
        idle = [*self._idle_workers(), *(worker for worker in self.kept_workers() if not worker.kept_for)]
        fitting = (it for it in reversed(idle) if it.key == lease.key and not (it.is_spent or it.is_debugged))
        return min(fitting, key=lambda worker: bool(worker.frames_for and not worker.warm_for), default=None)

    def _usable_spare(self, lease: NodeLease) -> WorkerHandle | None:
        """The user's environment variables must be set before Python starts, which rules out the spare."""
        return None if lease.key.env else self._spare()

    def _vacate_gpus(self, lease: NodeLease, keep: WorkerHandle | None) -> bool:
        """End the workers that may hold memory on its GPUs without a grant. True if none is left."""
        vacant = True
        for worker in self.workers.values():
            if worker is keep or not worker.key or set(worker.key.gpus).isdisjoint(lease.key.gpus):
                continue
            theirs = self.leases.get(worker.lease)
            if theirs is None:
                worker.make_way(f"its GPU was needed for {lease.reason}")
            if theirs is None or (theirs.request.worker and not theirs.gpus):
                vacant = False
        return vacant

    def _surplus(self, unleased: int) -> int:
        """How many of that many workers without a lease are more than the node should have.

        It should have one worker for each CPU, not counting actors, and at most `max_workers` in all.
        """
        task_leases = sum(not lease.actor for lease in self.leases.values())
        surplus = unleased + task_leases - self._whole_cpus
        if self._spec.max_workers:
            others = len(self.leases) + len(self.kept_workers())
            surplus = max(surplus, unleased + others - self._spec.max_workers)
        return max(0, min(unleased, surplus))

    def _at_max_workers(self) -> bool:
        return 0 < self._spec.max_workers <= len(self.workers)

    def _make_room(self, lease: NodeLease) -> bool:
        """Kill the workers that a fresh one displaces. False if the lease must wait until they have gone."""
        idle = self._idle_workers()
        for worker in idle[: self._surplus(len(idle))]:
            worker.kill()
        if self._usable_spare(lease):
            return True
        if self._at_max_workers() and not self._leaving_workers() and (spare := self._spare()):
            spare.kill()
        if self._at_max_workers() and not self._leaving_workers() and (kept := self.kept_workers()):
            kept[0].make_way(f"node {self._spec.name} is at its max_workers, and {lease.reason} needed one")
        leaving = self._leaving_workers()
        if not leaving:
            return True
        return not self._at_max_workers() and not self._surplus(len(self._idle_workers()) + len(leaving))

    def _fresh_worker(self, lease: NodeLease) -> WorkerHandle:
        if worker := self._usable_spare(lease):
            self._next_spare_at = time.monotonic() + _SPARE_DELAY
        else:
            worker = self._spawn(dict(lease.key.env))
        log.info("worker %d started for %s", worker.pid, lease.reason)
        return worker

    def _spawn(self, env: dict[str, str]) -> WorkerHandle:
        environment = {**os.environ, **self._devices.environment(()), **env}
        arguments = (self._spec.name, self._spec.store_path)
        worker = WorkerHandle(self._loop, environment, arguments, self._send, self._from_worker)
        self.workers[worker.pid] = self._workers_by_id[worker.id] = worker
        return worker

    def _keep_spare(self, now: float) -> None:
        if now < self._next_spare_at or self._spare() or self._leaving_workers() or self._at_max_workers():
            return
        self._next_spare_at = now + _SPARE_RETRY
        with contextlib.suppress(OSError):
            self._spawn({})

    def _remove_lease(self, lease: NodeLease) -> None:
        lease.close()
        del self.leases[lease.id]
        if lease.pinned_cores:
            self._update_shared_cores()

    def _update_shared_cores(self, also_pinned: tuple[int, ...] = ()) -> None:
        """Keep work that pinned nothing off the cores that other work has pinned, if any are left."""
        pinned = set(also_pinned)
        for lease in self.leases.values():
            if lease.state is not LeaseState.LENDING:
                pinned.update(lease.pinned_cores)
        unpinned = tuple(core for core in self._spec.cores if core not in pinned)
        self._shared_cores = unpinned or self._spec.cores
        for lease in self.leases.values():
            if lease.worker and not lease.pinned_cores:
                self._pin(lease.worker, lease)

    def _pin(self, worker: WorkerHandle, lease: NodeLease) -> None:
        if self._pins:
            worker.pin(lease.pinned_cores or self._shared_cores)

    # News of workers.

    def _from_worker(self, worker: WorkerHandle, messages: list[m.AnyMessage]) -> None:
        lease = self.leases.get(worker.lease)
        for message in messages:
            if isinstance(message, m.Done):
                worker.has_finished_a_task = True
                worker.output.release()  # A task's last output must reach the user before its result.
                if lease and lease.inherited == {message.id}:
                    self._send(m.Relay(worker.id, m.Activity("")))
                if lease:
                    lease.task_finished(message.id)
                    self.is_streaming = len(lease.tasks) > _DEEP_QUEUE and message.seconds < _SHORT_TASK
                self._send(message)
            elif isinstance(message, m.Started):
                if lease:
                    lease.task_started(message, time.monotonic())
            elif isinstance(message, m.Finished):
                if lease:
                    lease.code_finished(message.id)
            elif isinstance(message, m.Forward) and message.to == OWN_NODE:
                self.on_question(worker, message)
            elif isinstance(message, m.Output):
                self._send(m.Output(message.tag, message.kind, message.text, worker.output.actor))
            elif isinstance(message, m.LastResult):
                worker.ask_to_exit(StopReason(STOPPED.error, message.reason))
            elif isinstance(message, m.HoldsFrames):
                worker.frames_for, worker.is_debugged = message.seconds, message.is_debugged
            else:
                if isinstance(message, m.Answer):
                    worker.output.release()
                if isinstance(message, m.Keep):
                    worker.kept_for = message.seconds
                if isinstance(message, m.Warm):
                    worker.warm_for = message.seconds
                if isinstance(message, m.Blocked) and lease and lease.pinned_cores:
                    lease.set_lending(bool(message.ids))
                    self._update_shared_cores()
                self._send(m.Relay(worker.id, message))

    def remove_worker(self, pid: int, status: int) -> list[str]:
        """Take a worker's status from `waitpid`, and return the tasks that it never started."""
        worker = self.workers.pop(pid)
        del self._workers_by_id[worker.id]
        return worker.finalize(status, self.trackers)

    def worker_ended(self, pid: int, status: int) -> None:
        """Remove a dead worker, and tell the head which tasks were lost with it."""
        worker = self.workers[pid]
        unstarted = set(self.remove_worker(pid, status))
        self.on_end(worker)
        how = describe_exit(status)
        crashed = StopReason(
            "WorkerLostError", f"lost its worker: process {pid} on node {self._spec.name} {how}."
        )
        error, reason = worker.stop_reason or crashed
        started = []
        if lease := self.leases.get(worker.lease):
            self._remove_lease(lease)
            started = [task for task in lease.tasks if task not in unstarted]
            if not started and worker.failed_to_start:
                # That must use up a retry, or the task would be given to new workers for ever.
                started = list(lease.tasks)[:1]
                if worker.output.stderr_tail:
                    reason += f" It printed: {worker.output.stderr_tail.strip()}"
        log.info("worker %d (%s) %s", pid, worker.reason, reason if worker.stop_reason else how)
        self._send(m.Exited(worker.id, worker.lease, error, reason, started))

    # Time.

    def tick(self, now: float) -> None:
        for lease in self.leases.values():
            lease.enforce_deadlines(now)
        for worker in self.workers.values():
            worker.tick(now)
        self.trackers.tick(now)
        self._stop_idle_workers(now)
        self._keep_spare(now)

    def _stop_idle_workers(self, now: float) -> None:
        idle = self._idle_workers()
        surplus = self._surplus(len(idle))
        for position, worker in enumerate(idle):
            timeout = self._idle_timeout
            if worker.key and worker.key.gpus:
                timeout = min(timeout, GPU_IDLE_TIMEOUT)
            if position < surplus:
                timeout = min(timeout, SURPLUS_IDLE_TIMEOUT)
            if now - worker.idle_since > timeout or worker.is_spent:
                worker.ask_to_exit()
        kept = self.kept_workers()
        with_frames = [it for it in kept if not (it.kept_for or it.warm_for or it.is_debugged)]
        for worker in with_frames[: -max(_MOST_WITH_FRAMES, self._whole_cpus)]:
            worker.ask_to_exit()
        for worker in kept:
            if now - worker.idle_since > worker.holds_values_for and not worker.is_debugged:
                worker.make_way(f"no cell had used it for {show_duration(worker.holds_values_for)}")

    @property
    def quiet(self) -> bool:
        """Whether one tick a second is enough, as no deadline is near and no spare is due."""
        return not any(lease.tasks for lease in self.leases.values()) and self._spare() is not None

    def processes(self) -> tuple[m.Process, ...]:
        return tuple(worker.describe() for worker in self.workers.values())


def _thread_count(message: m.Open, cores: tuple[int, ...]) -> int:
    """The size for numerical libraries' thread pools. A cell that names no CPUs may use all its cores."""
    if message.request.cpus:
        return min(len(cores), math.ceil(message.request.cpus / UNIT))
    share = max(1, len(cores) // message.request.ranks_on_node)
    return share if message.kind in ("cell", "workspace") else 1
