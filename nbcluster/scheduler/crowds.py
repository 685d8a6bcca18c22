"""Bounds on the processes of tasks that CPUs do not bound: those that reserve none, and those that lend.

A thousand tasks that each wait for one slow actor would otherwise start a thousand processes. But the
tasks that wait may be waiting for those that have yet to start. So while none of them ends, their bound
doubles, each time after twice as long.
"""

from nbcluster.scheduler.capacity import Grant
from nbcluster.scheduler.state import Node, Shape, State

CROWD = 32


def _bound(node: Node) -> int:
    return max(CROWD, len(node.capacity.slot_total))


def is_crowded(shape: Shape, node: Node, grant: Grant | None = None) -> bool:
    if len(shape.leases) < CROWD or shape.kind != "task" or shape.request.reserve_nothing:
        return False
    here = [lease for lease in node.leases if lease.shape is shape]
    waiting = sum(lease.blocked is not None for lease in here)
    if grant and not grant.cpus and len(here) - waiting >= _bound(node):
        return True
    return waiting >= _bound(node) * shape.crowds


def tick(state: State) -> None:
    for shape in state.waiting:
        nodes = {lease.node for lease in shape.leases if lease.blocked}
        if not any(is_crowded(shape, node) for node in nodes):
            shape.moved = state.now
        elif state.now - shape.moved > shape.crowds:
            shape.moved, shape.crowds = state.now, 2 * shape.crowds
            for lease in shape.leases:
                state.wake_node(lease.node)
