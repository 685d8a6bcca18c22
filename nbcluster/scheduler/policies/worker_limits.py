"""Bounds on the processes of tasks that CPUs do not bound: those that reserve none, and those that lend.

A thousand tasks that each wait for one slow actor would otherwise start a thousand processes. But the
tasks that wait may be waiting for those that have yet to start. So while none of them ends, their bound
doubles, each time after twice as long.
"""

from nbcluster.scheduler.state.records import Node, SchedulingClass
from nbcluster.scheduler.state.resources import Grant
from nbcluster.scheduler.state.scheduler_state import SchedulerState

WORKER_LIMIT = 32


def may_be_at_limit(sched_class: SchedulingClass, workers: int) -> bool:
    """With this many in the whole cluster."""
    return sched_class.request.is_brief or workers >= WORKER_LIMIT


def _bound(sched_class: SchedulingClass, node: Node) -> int:
    return 1 if sched_class.request.is_brief else max(WORKER_LIMIT, len(node.capacity.slot_total))


def is_at_limit(sched_class: SchedulingClass, node: Node, grant: Grant | None = None) -> bool:
    if (
        not may_be_at_limit(sched_class, len(sched_class.leases))
        or sched_class.kind != "task"
        or sched_class.request.reserve_nothing
    ):
        return False
    here = [lease for lease in node.leases if lease.sched_class is sched_class]
    waiting = sum(lease.blocked is not None for lease in here)
    if grant and not grant.cpus and len(here) - waiting >= _bound(sched_class, node):
        return True
    return waiting >= _bound(sched_class, node) * sched_class.limit_factor


def tick(state: SchedulerState) -> None:
    for sched_class in state.waiting:
        nodes = {lease.node for lease in sched_class.leases if lease.blocked}
        if not any(is_at_limit(sched_class, node) for node in nodes):
            sched_class.moved = state.now
        elif state.now - sched_class.moved > sched_class.limit_factor:
            sched_class.moved, sched_class.limit_factor = state.now, 2 * sched_class.limit_factor
            for lease in sched_class.leases:
                state.wake_node(lease.node)
