"""A node's workers: which process serves each lease, on which cores, and when a process ends."""

import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nbcluster import system
from nbcluster.node.gpus import Devices
from nbcluster.node.worker_handle import WorkerHandle, WorkerKey, describe_exit
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT, show_duration
from nbcluster.transport.loop import Loop

log = logging.getLogger("nbcluster")
KILL_AFTER = 5.0
"""Seconds that cancelled work has to stop by itself."""
GPU_WARM = 30.0
SURPLUS_IDLE = 2.0
_POOLS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR")
THREAD_VARIABLES = (*(f"{pool}_NUM_THREADS" for pool in _POOLS), "VECLIB_MAXIMUM_THREADS")


@dataclass(slots=True, eq=False)
class NodeLease:
    """A lease, as the node sees it."""

    order: m.Open
    key: WorkerKey
    allocation: bytes
    worker: WorkerHandle | None = None
    tasks: dict[str, None] = field(default_factory=dict)
    early: list[tuple[str, bytes]] = field(default_factory=list)
    """Assignments that came while another process was still leaving its place, or its GPU."""
    deadlines: dict[str, tuple[float, str, str]] = field(default_factory=dict)
    """By task: when to kill the worker if that task still runs, and what to report."""
    lending: bool = False


class WorkerPool:
    def __init__(
        self,
        loop: Loop,
        spec: m.NodeSpec,
        devices: Devices,
        idle_timeout: float,
        send: Callable[[m.Message], None],
    ) -> None:
        self.workers: dict[int, WorkerHandle] = {}
        self.leases: dict[str, NodeLease] = {}
        self._loop, self._spec, self._devices, self._send = loop, spec, devices, send
        self._idle_timeout = idle_timeout
        self._slots = math.ceil(spec.cpus / UNIT)
        self._by_id: dict[str, WorkerHandle] = {}
        self._idle: dict[WorkerHandle, None] = {}
        self._spare: WorkerHandle | None = None
        self._spare_due = 0.0
        self._floating = spec.cores
        self._task_specs: dict[str, bytes] = {}
        self._keep_spare(time.monotonic())

    def define(self, task_spec: m.TaskSpec) -> None:
        self._task_specs[task_spec.id] = m.encode(task_spec)

    def forget(self, name: str) -> None:
        if not self._task_specs.pop(name, None):
            for worker in [worker for worker in self._idle if worker.key and worker.key.client == name]:
                self._retire(worker)

    def open(self, order: m.Open) -> None:
        request = order.request
        if order.cores:
            self._refloat(order.cores)
        cores = order.cores or self._floating
        if request.cpus:
            threads = min(len(cores), math.ceil(request.cpus / UNIT))
        else:
            threads = len(cores) if order.kind in ("cell", "workspace") else 1
        gpus = request.visible_gpus or order.gpus
        env = (
            dict.fromkeys(THREAD_VARIABLES, str(threads))
            | self._devices.environment(gpus)
            | dict(request.env)
        )
        allocation = m.encode(m.Allocation(self._spec.name, cores, order.gpus, env))
        key = WorkerKey(order.client, request.env, gpus, threads, request.memory)
        lease = self.leases[order.lease] = NodeLease(order, key, allocation)
        self._assign_worker(lease)

    def _assign_worker(self, lease: NodeLease) -> None:
        order, key = lease.order, lease.key
        fresh = bool(order.actor) or order.request.single_use
        worker = None if fresh else next((each for each in reversed(self._idle) if each.key == key), None)
        if key.gpus and not self._clear_gpus(key.gpus, keep=worker):
            return
        if worker:
            del self._idle[worker]
        elif not self._make_room(lease):
            return
        else:
            try:
                worker = self._new_worker(lease)
            except OSError as error:
                del self.leases[order.lease]
                reason = f"got no worker: node {self._spec.name} could not start one ({error})."
                self._send(m.Exited("", order.lease, "UnschedulableError", reason, list(lease.tasks)))
                self._refloat()
                return
        lease.worker, worker.lease, worker.reason = worker, order.lease, order.reason
        worker.output.actor = order.actor
        worker.pin(order.cores or self._floating)
        self._send(m.Opened(order.lease, worker.id, worker.pid))
        for task, assignment in lease.early:
            worker.give(task, assignment)
        lease.early.clear()

    def _clear_gpus(self, gpus: tuple[int, ...], keep: WorkerHandle | None) -> bool:
        """A warm worker must have left a GPU before any other process gets it. True if all have."""
        clear = True
        for worker in self.workers.values():
            if worker is not keep and not worker.lease and worker.key and set(worker.key.gpus) & set(gpus):
                self._idle.pop(worker, None)
                worker.kill()
                clear = False
        return clear

    def _surplus(self, unused: int) -> int:
        """How many of that many workers without a lease are more than the node should have."""
        beyond_cpus = unused + sum(not lease.order.actor for lease in self.leases.values()) - self._slots
        limit = self._spec.max_workers
        return min(unused, max(beyond_cpus, unused + len(self.leases) - limit if limit else 0))

    def _leaving(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers.values() if worker.fate and not worker.lease]

    def _make_room(self, lease: NodeLease) -> bool:
        """End the idle workers that a new one displaces. False if it must wait until they have gone."""
        for worker in list(self._idle)[: self._surplus(len(self._idle))]:
            del self._idle[worker]
            worker.kill()
        if self._spare and not lease.key.env:
            return True
        leaving = self._leaving()
        return not (leaving and self._surplus(len(self._idle) + len(leaving)))

    def _new_worker(self, lease: NodeLease) -> WorkerHandle:
        if self._spare and not lease.key.env:
            worker, self._spare = self._spare, None
            self._spare_due = time.monotonic() + 0.3  # After the work that is waiting now has started.
        else:
            worker = self._spawn(dict(lease.key.env))
        worker.key, worker.first_reason = lease.key, lease.order.reason
        log.info("worker %d started for %s", worker.pid, lease.order.reason)
        return worker

    def _spawn(self, env: dict[str, str]) -> WorkerHandle:
        environment = {**os.environ, **self._devices.environment(()), **env}
        arguments = (self._spec.name, self._spec.store_path)
        worker = WorkerHandle(self._loop, environment, arguments, self._send, self._from_worker)
        self.workers[worker.pid] = self._by_id[worker.id] = worker
        return worker

    def _keep_spare(self, now: float) -> None:
        limit = self._spec.max_workers
        if self._spare or now < self._spare_due:
            return
        if not self._leaving() and not 0 < limit <= len(self.workers):
            self._spare_due = now + 5  # One that dies at once is not started in a tight loop.
            with contextlib.suppress(OSError):
                self._spare = self._spawn({})

    def _refloat(self, also_pinned: tuple[int, ...] = ()) -> None:
        """Keep work that pinned nothing off the cores that other work has pinned, if any are left."""
        pinned = {core for lease in self.leases.values() if not lease.lending for core in lease.order.cores}
        pinned.update(also_pinned)
        self._floating = tuple(core for core in self._spec.cores if core not in pinned) or self._spec.cores
        for lease in self.leases.values():
            if lease.worker and not lease.order.cores:
                lease.worker.pin(self._floating)

    def run(self, run: m.Run) -> None:
        if lease := self.leases.get(run.lease):
            lease.tasks[run.id] = None
            assignment = m.encode(m.Assignment(run, self._task_specs[run.task_spec], lease.allocation))
            if lease.worker:
                lease.worker.give(run.id, assignment)
            else:
                lease.early.append((run.id, assignment))

    def recall(self, message: m.Recall | m.Interrupt) -> None:
        if lease := self.leases.get(message.lease):
            taken = lease.worker.take_back() if lease.worker else [task for task, _ in lease.early]
            lease.early.clear()
            for task in taken:
                del lease.tasks[task]
            self._send(m.Returned(message.lease, taken))

    def interrupt(self, message: m.Interrupt) -> None:
        lease = self.leases.get(message.lease)
        if lease is None or message.id not in lease.tasks:
            return
        if not lease.order.actor:
            self.recall(message)
        if lease.worker is None or message.id not in lease.tasks:
            return
        if message.kill:
            lease.worker.kill(m.CANCELLED, "was killed, as it did not stop when interrupted.")
            return
        lease.worker.send(message)
        if not lease.order.actor:
            reason = f"was killed, as it did not stop within {KILL_AFTER:g} s of being interrupted."
            lease.deadlines[message.id] = (time.monotonic() + KILL_AFTER, m.CANCELLED, reason)

    def close(self, message: m.Close) -> None:
        lease = self.leases.get(message.lease)
        if lease is None:
            return
        worker = lease.worker
        if message.kill and worker:
            worker.kill() if lease.tasks else worker.ask_to_exit()
            return
        del self.leases[message.lease]
        if lease.order.cores:
            self._refloat()
        if message.kill:
            self._send(m.Exited("", message.lease, "WorkerLostError", "was stopped.", []))
        elif worker:
            worker.lease, worker.idle_since = "", time.monotonic()
            if lease.order.request.single_use:
                worker.ask_to_exit()
            elif not worker.fate:
                self._idle[worker] = None

    def relay(self, message: m.Relay) -> None:
        if worker := self._by_id.get(message.process):
            worker.send(message.message)

    def _from_worker(self, worker: WorkerHandle, messages: list[m.AnyMessage]) -> None:
        lease = self.leases.get(worker.lease)
        for message in messages:
            if isinstance(message, m.Done):
                worker.has_answered = True
                if worker.output.holding:
                    worker.output.release()
                if lease:
                    lease.tasks.pop(message.id, None)
                    if lease.deadlines:
                        lease.deadlines.pop(message.id, None)
                self._send(message)
            elif isinstance(message, m.Started):
                if lease:
                    limit = lease.order.request.time_limit
                    reason = (
                        f"ran for {{used}}, past its time limit of {show_duration(limit)}, and was stopped."
                    )
                    lease.deadlines.setdefault(
                        message.id, (time.monotonic() + limit, "TimeLimitError", reason)
                    )
            else:
                if isinstance(message, m.Blocked) and lease and lease.order.cores:
                    lease.lending = bool(message.ids)
                    self._refloat()
                self._send(m.Relay(worker.id, message))

    def reap(self) -> None:
        """Collect the dead. Any child process that is not a worker was left behind by one that has ended."""
        died = False
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if worker := self.workers.pop(found[0], None):
                    self._died(worker, found[1])
                    died = True
        if died:
            self._kill_strays()
            for lease in [lease for lease in self.leases.values() if lease.worker is None]:
                self._assign_worker(lease)

    def _kill_strays(self) -> None:
        ours = {pid for worker in self.workers.values() for pid in worker.tree()}
        for pid in set(system.descendants(os.getpid())) - ours:
            # Look again: a live worker may have started it since its tree was read.
            if not any(pid in worker.tree() for worker in self.workers.values()):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)

    def _died(self, worker: WorkerHandle, status: int) -> None:
        unstarted = set(worker.finalize(status))
        del self._by_id[worker.id]
        self._idle.pop(worker, None)
        if worker is self._spare:
            self._spare = None
        how = describe_exit(status)
        error, reason = worker.fate or (
            "WorkerLostError",
            f"lost its worker: process {worker.pid} on node {self._spec.name} {how}.",
        )
        lease = self.leases.pop(worker.lease, None)
        started = [task for task in lease.tasks if task not in unstarted] if lease else []
        if (
            lease
            and not worker.has_answered
            and not started
            and (not worker.fate or error == "MemoryLimitError")
        ):
            # It could not even start. That must count against the task, or it would be tried for ever.
            started = list(lease.tasks)[:1]
            reason += f" It printed: {worker.output.last_words.strip()}" * bool(worker.output.last_words)
        log.info("worker %d (%s) %s", worker.pid, worker.reason, reason if worker.fate else how)
        self._send(m.Exited(worker.id, worker.lease, error, reason, started))
        if lease and lease.order.cores:
            self._refloat()

    def _retire(self, worker: WorkerHandle) -> None:
        del self._idle[worker]
        worker.ask_to_exit()

    def tick(self, now: float) -> None:
        for lease in self.leases.values():
            for deadline, error, reason in lease.deadlines.values():
                if now >= deadline and lease.worker:
                    used = show_duration(now - deadline + lease.order.request.time_limit)
                    lease.worker.kill(error, reason.format(used=used))
        for worker in self.workers.values():
            worker.output.release(held_before=now - 1)
            worker.push_assignments()
            if worker.kill_at and now >= worker.kill_at:
                worker.kill()
        surplus = self._surplus(len(self._idle))
        for number, worker in enumerate(list(self._idle)):
            patience = (
                min(self._idle_timeout, GPU_WARM) if worker.key and worker.key.gpus else self._idle_timeout
            )
            if now - worker.idle_since > (min(patience, SURPLUS_IDLE) if number < surplus else patience):
                self._retire(worker)
        self._keep_spare(now)

    @property
    def quiet(self) -> bool:
        """Whether a tick a second is enough."""
        return not self.leases and self._spare is not None

    def processes(self) -> tuple[m.Process, ...]:
        rows = []
        for worker in self.workers.values():
            state = (
                "stopping" if worker.fate else "busy" if worker.lease else "idle" if worker.key else "spare"
            )
            reason = worker.reason
            if state == "idle":
                reason = f"kept warm after {reason}"
            if worker.first_reason not in ("", worker.reason):
                reason += f"; first started for {worker.first_reason}"
            rows.append(m.Process(worker.pid, state, reason, round(worker.cpu, 2), worker.memory))
        return tuple(rows)

    def shutdown(self) -> None:
        """End every process below the node, and wait until they have gone."""
        deadline = time.monotonic() + 3
        while (pids := system.descendants(os.getpid())) and time.monotonic() < deadline:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)
            with contextlib.suppress(ChildProcessError):
                while (found := os.waitpid(-1, os.WNOHANG))[0]:
                    if worker := self.workers.pop(found[0], None):
                        worker.finalize(found[1])
