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
from nbcluster.node.child import Child, Key, describe_exit
from nbcluster.node.gpus import Devices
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
class Post:
    """A lease, as the node sees it."""

    order: m.Open
    key: Key
    seat: bytes
    child: Child | None = None
    tasks: dict[str, None] = field(default_factory=dict)
    early: list[tuple[str, bytes]] = field(default_factory=list)
    """Jobs that came while another process was still leaving its place, or its GPU."""
    deadlines: dict[str, tuple[float, str, str]] = field(default_factory=dict)
    """By task: when to kill the worker if that task still runs, and what to report."""
    lending: bool = False


class Crew:
    def __init__(
        self,
        loop: Loop,
        spec: m.NodeSpec,
        devices: Devices,
        idle_timeout: float,
        send: Callable[[m.Message], None],
    ) -> None:
        self.children: dict[int, Child] = {}
        self.posts: dict[str, Post] = {}
        self._loop, self._spec, self._devices, self._send = loop, spec, devices, send
        self._idle_timeout = idle_timeout
        self._slots = math.ceil(spec.cpus / UNIT)
        self._by_id: dict[str, Child] = {}
        self._idle: dict[Child, None] = {}
        self._spare: Child | None = None
        self._spare_due = 0.0
        self._floating = spec.cores
        self._templates: dict[str, bytes] = {}
        self._keep_spare(time.monotonic())

    def define(self, template: m.Template) -> None:
        self._templates[template.id] = m.encode(template)

    def forget(self, name: str) -> None:
        if not self._templates.pop(name, None):
            for child in [child for child in self._idle if child.key and child.key.client == name]:
                self._retire(child)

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
        seat = m.encode(m.Seat(self._spec.name, cores, order.gpus, env))
        key = Key(order.client, request.env, gpus, threads, request.memory)
        post = self.posts[order.lease] = Post(order, key, seat)
        self._staff(post)

    def _staff(self, post: Post) -> None:
        order, key = post.order, post.key
        fresh = bool(order.actor) or order.request.single_use
        child = None if fresh else next((each for each in reversed(self._idle) if each.key == key), None)
        if key.gpus and not self._clear_gpus(key.gpus, keep=child):
            return
        if child:
            del self._idle[child]
        elif not self._make_room(post):
            return
        else:
            try:
                child = self._new_worker(post)
            except OSError as error:
                del self.posts[order.lease]
                reason = f"got no worker: node {self._spec.name} could not start one ({error})."
                self._send(m.Exited("", order.lease, "UnschedulableError", reason, list(post.tasks)))
                self._refloat()
                return
        post.child, child.lease, child.reason = child, order.lease, order.reason
        child.prints.actor = order.actor
        child.pin(order.cores or self._floating)
        self._send(m.Opened(order.lease, child.id, child.pid))
        for task, job in post.early:
            child.give(task, job)
        post.early.clear()

    def _clear_gpus(self, gpus: tuple[int, ...], keep: Child | None) -> bool:
        """A warm worker must have left a GPU before any other process gets it. True if all have."""
        clear = True
        for child in self.children.values():
            if child is not keep and not child.lease and child.key and set(child.key.gpus) & set(gpus):
                self._idle.pop(child, None)
                child.kill()
                clear = False
        return clear

    def _surplus(self, unused: int) -> int:
        """How many of that many workers without a lease are more than the node should have."""
        beyond_cpus = unused + sum(not post.order.actor for post in self.posts.values()) - self._slots
        limit = self._spec.max_workers
        return min(unused, max(beyond_cpus, unused + len(self.posts) - limit if limit else 0))

    def _leaving(self) -> list[Child]:
        return [child for child in self.children.values() if child.fate and not child.lease]

    def _make_room(self, post: Post) -> bool:
        """End the idle workers that a new one displaces. False if it must wait until they have gone."""
        for child in list(self._idle)[: self._surplus(len(self._idle))]:
            del self._idle[child]
            child.kill()
        if self._spare and not post.key.env:
            return True
        leaving = self._leaving()
        return not (leaving and self._surplus(len(self._idle) + len(leaving)))

    def _new_worker(self, post: Post) -> Child:
        if self._spare and not post.key.env:
            child, self._spare = self._spare, None
            self._spare_due = time.monotonic() + 0.3  # After the work that is waiting now has started.
        else:
            child = self._spawn(dict(post.key.env))
        child.key, child.first_reason = post.key, post.order.reason
        log.info("worker %d started for %s", child.pid, post.order.reason)
        return child

    def _spawn(self, env: dict[str, str]) -> Child:
        environment = {**os.environ, **self._devices.environment(()), **env}
        arguments = (self._spec.name, self._spec.store_path)
        child = Child(self._loop, environment, arguments, self._send, self._from_worker)
        self.children[child.pid] = self._by_id[child.id] = child
        return child

    def _keep_spare(self, now: float) -> None:
        limit = self._spec.max_workers
        if self._spare or now < self._spare_due:
            return
        if not self._leaving() and not 0 < limit <= len(self.children):
            self._spare_due = now + 5  # One that dies at once is not started in a tight loop.
            with contextlib.suppress(OSError):
                self._spare = self._spawn({})

    def _refloat(self, also_pinned: tuple[int, ...] = ()) -> None:
        """Keep work that pinned nothing off the cores that other work has pinned, if any are left."""
        pinned = {core for post in self.posts.values() if not post.lending for core in post.order.cores}
        pinned.update(also_pinned)
        self._floating = tuple(core for core in self._spec.cores if core not in pinned) or self._spec.cores
        for post in self.posts.values():
            if post.child and not post.order.cores:
                post.child.pin(self._floating)

    def run(self, run: m.Run) -> None:
        if post := self.posts.get(run.lease):
            post.tasks[run.id] = None
            job = m.encode(m.Job(run, self._templates[run.template], post.seat))
            if post.child:
                post.child.give(run.id, job)
            else:
                post.early.append((run.id, job))

    def recall(self, message: m.Recall | m.Interrupt) -> None:
        if post := self.posts.get(message.lease):
            taken = post.child.take_back() if post.child else [task for task, _ in post.early]
            post.early.clear()
            for task in taken:
                del post.tasks[task]
            self._send(m.Returned(message.lease, taken))

    def interrupt(self, message: m.Interrupt) -> None:
        post = self.posts.get(message.lease)
        if post is None or message.id not in post.tasks:
            return
        if not post.order.actor:
            self.recall(message)
        if post.child is None or message.id not in post.tasks:
            return
        if message.kill:
            post.child.kill(m.CANCELLED, "was killed, as it did not stop when interrupted.")
            return
        post.child.send(message)
        if not post.order.actor:
            reason = f"was killed, as it did not stop within {KILL_AFTER:g} s of being interrupted."
            post.deadlines[message.id] = (time.monotonic() + KILL_AFTER, m.CANCELLED, reason)

    def close(self, message: m.Close) -> None:
        post = self.posts.get(message.lease)
        if post is None:
            return
        child = post.child
        if message.kill and child:
            child.kill() if post.tasks else child.ask_to_exit()
            return
        del self.posts[message.lease]
        if post.order.cores:
            self._refloat()
        if message.kill:
            self._send(m.Exited("", message.lease, "WorkerLostError", "was stopped.", []))
        elif child:
            child.lease, child.idle_since = "", time.monotonic()
            if post.order.request.single_use:
                child.ask_to_exit()
            elif not child.fate:
                self._idle[child] = None

    def relay(self, message: m.Relay) -> None:
        if child := self._by_id.get(message.process):
            child.send(message.message)

    def _from_worker(self, child: Child, messages: list[m.AnyMessage]) -> None:
        post = self.posts.get(child.lease)
        for message in messages:
            if isinstance(message, m.Done):
                child.has_answered = True
                if child.prints.holding:
                    child.prints.release()
                if post:
                    post.tasks.pop(message.id, None)
                    if post.deadlines:
                        post.deadlines.pop(message.id, None)
                self._send(message)
            elif isinstance(message, m.Started):
                if post:
                    limit = post.order.request.time_limit
                    reason = (
                        f"ran for {{used}}, past its time limit of {show_duration(limit)}, and was stopped."
                    )
                    post.deadlines.setdefault(
                        message.id, (time.monotonic() + limit, "TimeLimitError", reason)
                    )
            else:
                if isinstance(message, m.Blocked) and post and post.order.cores:
                    post.lending = bool(message.ids)
                    self._refloat()
                self._send(m.Relay(child.id, message))

    def reap(self) -> None:
        """Collect the dead. Any child that is not a worker was left behind by one that has ended."""
        died = False
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self.children.pop(found[0], None):
                    self._died(child, found[1])
                    died = True
        if died:
            self._kill_strays()
            for post in [post for post in self.posts.values() if post.child is None]:
                self._staff(post)

    def _kill_strays(self) -> None:
        ours = {pid for child in self.children.values() for pid in child.tree()}
        for pid in set(system.descendants(os.getpid())) - ours:
            # Look again: a live worker may have started it since its tree was read.
            if not any(pid in child.tree() for child in self.children.values()):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)

    def _died(self, child: Child, status: int) -> None:
        unstarted = set(child.bury(status))
        del self._by_id[child.id]
        self._idle.pop(child, None)
        if child is self._spare:
            self._spare = None
        how = describe_exit(status)
        error, reason = child.fate or (
            "WorkerLostError",
            f"lost its worker: process {child.pid} on node {self._spec.name} {how}.",
        )
        post = self.posts.pop(child.lease, None)
        started = [task for task in post.tasks if task not in unstarted] if post else []
        if (
            post
            and not child.has_answered
            and not started
            and (not child.fate or error == "MemoryLimitError")
        ):
            # It could not even start. That must count against the task, or it would be tried for ever.
            started = list(post.tasks)[:1]
            reason += f" It printed: {child.prints.last_words.strip()}" * bool(child.prints.last_words)
        log.info("worker %d (%s) %s", child.pid, child.reason, reason if child.fate else how)
        self._send(m.Exited(child.id, child.lease, error, reason, started))
        if post and post.order.cores:
            self._refloat()

    def _retire(self, child: Child) -> None:
        del self._idle[child]
        child.ask_to_exit()

    def tick(self, now: float) -> None:
        for post in self.posts.values():
            for deadline, error, reason in post.deadlines.values():
                if now >= deadline and post.child:
                    used = show_duration(now - deadline + post.order.request.time_limit)
                    post.child.kill(error, reason.format(used=used))
        for child in self.children.values():
            child.prints.release(held_before=now - 1)
            child.push_jobs()
            if child.kill_at and now >= child.kill_at:
                child.kill()
        surplus = self._surplus(len(self._idle))
        for number, child in enumerate(list(self._idle)):
            patience = (
                min(self._idle_timeout, GPU_WARM) if child.key and child.key.gpus else self._idle_timeout
            )
            if now - child.idle_since > (min(patience, SURPLUS_IDLE) if number < surplus else patience):
                self._retire(child)
        self._keep_spare(now)

    @property
    def quiet(self) -> bool:
        """Whether a tick a second is enough."""
        return not self.posts and self._spare is not None

    def processes(self) -> tuple[m.Process, ...]:
        rows = []
        for child in self.children.values():
            state = "stopping" if child.fate else "busy" if child.lease else "idle" if child.key else "spare"
            reason = child.reason
            if state == "idle":
                reason = f"kept warm after {reason}"
            if child.first_reason not in ("", child.reason):
                reason += f"; first started for {child.first_reason}"
            rows.append(m.Process(child.pid, state, reason, round(child.cpu, 2), child.memory))
        return tuple(rows)

    def disband(self) -> None:
        """End every process below the node, and wait until they have gone."""
        deadline = time.monotonic() + 3
        while (pids := system.descendants(os.getpid())) and time.monotonic() < deadline:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)
            with contextlib.suppress(ChildProcessError):
                while (found := os.waitpid(-1, os.WNOHANG))[0]:
                    if child := self.children.pop(found[0], None):
                        child.bury(found[1])
