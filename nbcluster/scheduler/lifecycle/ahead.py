"""Sending short tasks to a worker that is still busy, so that it never waits for the head.

A task whose last missing input is the result of the task just before it can go too. Its worker then hands
that result on. If it cannot, the task comes back unstarted, and waits for its input like any other.
"""

from nbcluster.protocol.states import NodeState
from nbcluster.scheduler.lifecycle import leases
from nbcluster.scheduler.policies import placement
from nbcluster.scheduler.state.records import Lease, Task
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import NEEDS_INPUTS, QUEUED, SENT, LeaseState, transition

AHEAD_SECONDS = 0.02
"""A worker is sent about this much work ahead."""
MOST_AHEAD = 512
_STALLED = 0.1


def _room(lease: Lease) -> int:
    """How many more tasks it may be sent now. They go in batches, so there is none until half have run."""
    sched_class = lease.sched_class
    request = sched_class.request
    if sched_class.kind != "task" or not request.retries or request.time_limit or request.single_use:
        return 0
    if lease.blocked or lease.recalling or lease.state is not LeaseState.OPEN:
        return 0
    depth = min(MOST_AHEAD, int(AHEAD_SECONDS / (sched_class.seconds + 1e-5)))
    return 0 if len(lease.tasks) > depth // 2 else depth - len(lease.tasks)


def send_queued(state: SchedulerState, lease: Lease) -> None:
    sched_class = lease.sched_class
    queue = sched_class.queue
    if queue and (room := _room(lease)):
        for _ in range(min(room, -(-len(queue) // len(sched_class.leases)))):
            task = queue.popleft()
            if task.state is QUEUED:
                leases.send(state, lease, task)
        state.first_queued(sched_class)
        leases.note_sent_ahead(state, lease)


def send_chain(state: SchedulerState, lease: Lease) -> None:
    """Only while no work is queued anywhere, as a chain would take its turn."""
    last = next(reversed(lease.tasks.values()), None)
    successor = last and _successor(state, lease, last)
    if not successor or state.waiting or state.put_off_cancels or lease.node.state is not NodeState.READY:
        return
    if lease.capacity.is_bundle or lease.capacity.free.get("cpus", 0) < 0:
        return
    # All that follows a result which cannot be handed on comes back, so trust grows with each that can.
    for _ in range(min(_room(lease), lease.sched_class.plain_results + 1 - len(lease.tasks))):
        transition(successor, QUEUED)
        leases.send(state, lease, successor)
        if not (successor := _successor(state, lease, successor)):
            break
    leases.note_sent_ahead(state, lease)


def _successor(state: SchedulerState, lease: Lease, task: Task) -> Task | None:
    entry = state.entries.get(task.id)
    if entry is None or not entry.dependents or task.stream or task.state is not SENT:
        return None
    first = entry.dependents[0]
    if first.state is not NEEDS_INPUTS or first.missing > 1:
        return None
    is_alike = first.definition.sched_class is lease.sched_class and not first.stream
    return first if is_alike and placement.input_location(state, first) in (None, lease.capacity) else None


def tick(state: SchedulerState) -> None:
    """Tasks that were sent ahead of one that turns out to be long go back to their queue."""
    for sched_class in state.sent_ahead:
        for lease in sched_class.sent_ahead:
            if state.now - lease.progressed > _STALLED:
                sched_class.seconds = max(sched_class.seconds, state.now - lease.progressed)
                leases.recall(state, lease)
