"""Keeping resources back for a large request that a stream of small ones keeps overtaking.

Only the oldest such request has a hold, on one node, and only if it fits there once the running tasks
end. A hold that makes no progress lapses, so one long task cannot idle a node. The next is twice as
long, so a stream of long tasks cannot starve the request either.
"""

from collections import Counter

from nbcluster.protocol.amounts import UNIT
from nbcluster.scheduler import placement, queues
from nbcluster.scheduler.capacity import Capacity, Grant
from nbcluster.scheduler.state import Hold, Node, Shape, Stage, State, Task

STARVED_AFTER = 1.0
FIRST_PATIENCE = 5.0


def binds(hold: Hold, shape: Shape, task: Task) -> bool:
    """Nested work is exempt, and so is what would go first anyway."""
    if shape.depth or shape.request.group:
        return False
    starved = hold.task.plan
    if shape.request.priority != starved.request.priority:
        return shape.request.priority < starved.request.priority
    return shape.owner is not starved.owner or task.order > hold.task.order


def beside_hold(hold: Hold, capacity: Capacity) -> Capacity:
    """What is free on the hold's node for the work that it binds."""
    rest = capacity.copy()
    rest.adjust(Grant(hold.need.amounts, gpus=hold.need.gpus), -1)
    return rest


def _deficit(node: Node, need: Grant) -> float:
    capacity = node.capacity
    short = sum(max(0, amount - capacity.free[name]) / amount for name, amount in need.amounts.items())
    return short + sum(max(0, share - capacity.gpu_free[index]) / UNIT for index, share in need.gpus)


def _need_once_tasks_end(shape: Shape, node: Node) -> Grant | None:
    later = node.capacity.copy()
    for lease in node.leases:
        if not lease.actor and not lease.blocked and not lease.capacity.is_bundle:
            later.adjust(lease.grant, +1)
    if shape.kind != "group":
        grant = later.fit(shape.request, shape.default_cpus)
        return None if isinstance(grant, str) else grant
    layout = placement.lay_out(shape.request, [later])
    if layout is None:
        return None
    amounts: Counter[str] = Counter()
    gpus: Counter[int] = Counter()
    for _, part in layout:
        amounts.update(part.amounts)
        gpus.update(dict(part.gpus))
    return Grant(dict(amounts), gpus=tuple(gpus.items()))


def _is_overtaken(shape: Shape, node: Node) -> bool:
    """Whether other work got in after this found no room, or less urgent work is there.

    Work that only waits for its turn is not, or a hold would take the other notebooks' turns.
    """
    if node.granted_at > node.capacity.watchers.get(shape, node.granted_at):
        return True
    return any(lease.shape.request.priority < shape.request.priority for lease in node.leases)


def drop_if_served(state: State) -> None:
    hold = state.hold
    if hold and (hold.task.stage is not Stage.QUEUED or hold.node.state != "ready"):
        state.hold = None
        state.wake(hold.node.capacity)


def tick(state: State) -> None:
    last, patience, resting_until = state.patience
    if hold := state.hold:
        patience = 2 * patience if last == hold.task.id else FIRST_PATIENCE
        deficit = _deficit(hold.node, hold.need)
        if deficit < hold.deficit:
            hold.deficit, hold.lapses = deficit, state.now + patience
        elif state.now >= hold.lapses:
            state.patience = (hold.task.id, patience, state.now + 2 * patience)
            state.hold = None
            state.wake(hold.node.capacity)
        return
    if len(state.shapes) < 2:
        return
    starved = [
        (-shape.request.priority, task.order, shape, task)
        for shape in list(state.waiting)
        if not shape.request.group and (task := queues.first(state, shape))
        if state.now - task.since >= STARVED_AFTER and not (task.id == last and state.now < resting_until)
    ]
    for _, _, shape, task in sorted(starved, key=lambda each: each[:2])[:8]:
        for node in placement.matching_nodes(state, shape.request):
            if node.state != "ready" or not _is_overtaken(shape, node):
                continue
            if need := _need_once_tasks_end(shape, node):
                patience = 2 * patience if last == task.id else FIRST_PATIENCE
                state.hold = Hold(task, node, need, _deficit(node, need), state.now + patience)
                return
