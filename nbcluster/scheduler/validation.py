"""Refusing a message that makes no sense before it changes anything, so that no handler fails halfway."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.scheduler.state.scheduler_state import SchedulerState

_MOST_CPUS = 10**9
_LONGEST = 1e10


class PeerError(Exception):
    """A peer sent a message that it has no business sending."""


def _new_id(state: SchedulerState, message: m.Submit | m.TaskSpec | m.Put | m.Announce) -> str:
    taken = message.id in state.entries or message.id in state.tasks or message.id in state.groups
    return "an id that is in use" if taken else ""


def _task_spec(state: SchedulerState, task_spec: m.TaskSpec) -> str:
    if problem := _new_id(state, task_spec):
        return problem
    request, kind = task_spec.request, task_spec.kind
    if (kind == "group") != bool(request.bundles) or (kind == "group" and request.group):
        return "a task spec that contradicts its kind"
    if kind != "cell" and (kind == "call") != bool(task_spec.actor):
        return "a task spec that contradicts its kind"
    if task_spec.streams and kind not in ("task", "call"):
        return "a task spec that contradicts its kind"
    for each in (request, *request.bundles):
        if problem := _request(each):
            return problem
    return ""


def _request(request: Request) -> str:
    amounts = (request.cpus or 0, request.gpus, request.gpu_memory, request.memory)
    counts = (request.per_node, request.concurrency, request.bundle or 0)
    if min(amounts + counts) < 0:
        return "a negative amount"
    for name, amount in request.resources:
        if amount <= 0:
            return "a negative amount"
        if name in ("cpus", "memory"):
            return "a request that names something twice"
    if len(set(request.gpu_ids)) < len(request.gpu_ids):
        return "a request that names something twice"
    return ""


def _offer(spec: m.NodeSpec) -> str:
    if not 0 < spec.cpus <= _MOST_CPUS:
        return "an offer of no CPUs, or of too many"
    if {"cpus", "memory"} & dict(spec.resources).keys():
        return "an offer that names something twice"
    return ""


def _join(state: SchedulerState, join: m.Join) -> str:
    for each in join.workspaces:
        is_plain = (
            each.kind == "workspace" and each.request.detached and not (each.refs or each.request.group)
        )
        if not is_plain or _task_spec(state, replace(each, id="")):
            return "a workspace that cannot be taken in"
    return _offer(join.spec) if join.spec.cores else "an offer of no cores"


def _opened(state: SchedulerState, message: m.Opened) -> str:
    lease, known = state.leases.get(message.lease), state.processes.get(message.process)
    taken = (known and lease and known.node is not lease.node) or message.process in state.nodes
    return "a worker whose id is taken" if taken else ""


CHECKS: dict[type, Callable[[SchedulerState, Any], str]] = {
    m.TaskSpec: _task_spec,
    m.Submit: _new_id,
    m.Put: _new_id,
    m.Announce: _new_id,
    m.Join: _join,
    m.Promise: lambda _, promise: _offer(promise.spec),
    m.Opened: _opened,
    m.Drain: lambda _, drain: "" if 0 <= drain.deadline < _LONGEST else "a deadline that is no time",
}
"""By kind of message: what is wrong with one, or nothing."""
