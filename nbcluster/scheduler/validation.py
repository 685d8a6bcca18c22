"""Refusing a message that makes no sense before it changes anything, so that no handler fails halfway."""

from collections.abc import Callable
from typing import Any

from nbcluster.protocol import messages as m
from nbcluster.scheduler.state.scheduler_state import SchedulerState

_MOST_CPUS = 10**9
_LONGEST = 1e10


class PeerError(Exception):
    """A peer sent a message that it has no business sending."""


def _task_spec(state: SchedulerState, task_spec: m.TaskSpec) -> str:
    request, kind = task_spec.request, task_spec.kind
    if (kind == "group") != bool(request.bundles) or (kind == "group" and request.group):
        return "a task spec that contradicts its kind"
    if kind != "cell" and (kind == "call") != bool(task_spec.actor):
        return "a task spec that contradicts its kind"
    for each in (request, *request.bundles):
        amounts = (each.cpus or 0, each.gpus, each.gpu_memory, each.memory, each.per_node, each.concurrency)
        if min(*amounts, each.bundle or 0) < 0 or any(amount <= 0 for _, amount in each.resources):
            return "a negative amount"
        if len(set(each.gpu_ids)) < len(each.gpu_ids) or {"cpus", "memory"} & dict(each.resources).keys():
            return "a request that names something twice"
    return ""


def _offer(spec: m.NodeSpec) -> str:
    if not 0 < spec.cpus <= _MOST_CPUS:
        return "an offer of no CPUs, or of too many"
    if {"cpus", "memory"} & dict(spec.resources).keys():
        return "an offer that names something twice"
    return ""


def _opened(state: SchedulerState, message: m.Opened) -> str:
    lease, known = state.leases.get(message.lease), state.processes.get(message.process)
    taken = (known and lease and known.node is not lease.node) or message.process in state.nodes
    return "a worker whose id is taken" if taken else ""


CHECKS: dict[type, Callable[[SchedulerState, Any], str]] = {
    m.TaskSpec: _task_spec,
    m.Join: lambda _, join: _offer(join.spec) if join.spec.cores else "an offer of no cores",
    m.Promise: lambda _, promise: _offer(promise.spec),
    m.Opened: _opened,
    m.Drain: lambda _, drain: "" if 0 <= drain.deadline < _LONGEST else "a deadline that is no time",
}
"""By kind of message: what is wrong with one, or nothing."""


def validate(state: SchedulerState, message: m.Message) -> None:
    if problem := CHECKS[type(message)](state, message):
        raise PeerError(problem)
