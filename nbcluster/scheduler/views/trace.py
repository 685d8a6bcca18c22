"""Each attempt that the head remembers, for `%cluster timeline`."""

from nbcluster.protocol import views
from nbcluster.protocol.states import Status
from nbcluster.scheduler.state.records import Lease, Task
from nbcluster.scheduler.state.scheduler_state import SchedulerState

_NAME = 200


def trace(state: SchedulerState) -> views.Trace:
    attempts = [_attempt(*each) for each in state.attempts]
    for lease in state.leases.values():
        for task in lease.running if lease.pid else ():
            seconds = state.now - lease.start_of(task)
            attempts.append(_attempt(task, lease, task.attempt, state.now, seconds, Status.RUNNING))
    return views.Trace(attempts, state.attempt_count - len(state.attempts))


def _attempt(
    task: Task, lease: Lease, number: int, end: float, seconds: float, outcome: Status
) -> views.Attempt:
    task_spec = task.definition.task_spec
    return views.Attempt(
        id=task.id,
        name=task_spec.name[:_NAME],
        kind=task_spec.kind,
        origin=task_spec.origin[:_NAME],
        state=outcome,
        number=number,
        node=lease.node.name,
        pid=lease.pid,
        gpu_ids=[index for index, _ in lease.grant.gpus],
        overlaps=lease.at_once > 1,
        submitted=task.since,
        end=end,
        seconds=seconds,
    )
