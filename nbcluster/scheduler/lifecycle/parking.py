"""Keeping a lease open for a moment after its last task, for a loop that makes one call at a time.

Only the next call of the same function can take it. It is closed before any other work is placed and before
any question is answered, so no one sees that it holds resources.
"""

from nbcluster.protocol.states import NodeState
from nbcluster.scheduler.lifecycle import leases
from nbcluster.scheduler.state.records import Lease, Task
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import QUEUED, transition


def park_or_close(state: SchedulerState, lease: Lease) -> None:
    """For a lease that runs nothing. One that pins cores or has GPUs would keep those from its node."""
    close(state)  # A node gives the next lease the worker that was the last to be closed.
    sched_class = lease.sched_class
    is_plain = sched_class.kind == "task" and not (
        lease.cores or lease.grant.gpus or sched_class.request.single_use or lease.capacity.is_bundle
    )
    if is_plain and lease.last_succeeded and not state.waiting and sched_class.owner.alive:
        state.parked = lease
    else:
        leases.close(state, lease)


def take(state: SchedulerState, lease: Lease, task: Task) -> bool:
    """Whether the parked lease has taken this task, which is ready and has not been queued."""
    if task.definition is not lease.last_succeeded or task.args.refs or state.waiting:
        return False
    if lease.node.state is not NodeState.READY or lease.capacity.free.get("cpus", 0) < 0:
        return False
    state.parked = None
    transition(task, QUEUED)
    leases.send(state, lease, task)
    return True


def close(state: SchedulerState) -> None:
    if state.parked:
        leases.close(state, state.parked)
