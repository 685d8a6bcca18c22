"""Pools coming and going, and draining a node without losing its values."""

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed, show_duration
from nbcluster.protocol.states import NodeState
from nbcluster.scheduler.lifecycle import copies, leases, queues
from nbcluster.scheduler.state.records import Node, Pool, Process
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import PoolState, transition
from nbcluster.scheduler.state.wording import capitalized, label

_LAST_MOVES = 60.0
"""Seconds past its deadline in which a node that is still there may hand its values over."""


def promise(state: SchedulerState, process: Process, message: m.Promise) -> None:
    before = state.pools.get(message.pool)
    if before and before.process != process.id:
        state.send(process.id, m.Stop(f"a pool called {message.pool!r} is in the cluster already"))
        return
    pool_state = before.state if before else PoolState.ACTIVE
    state.pools[message.pool] = Pool(message, process.id, Node("", message.spec), pool_state)
    if message.failure and not (before and before.promise.failure == message.failure):
        state.broadcast(m.Notice(f"Pool {message.pool}: {message.failure}"))
    if not before or _offer(before.promise) != _offer(message):
        queues.reconsider_all(state)


def _offer(promise: m.Promise) -> object:
    return promise.spec, promise.most, promise.open_ended, promise.error


def joined(state: SchedulerState, node: Node) -> None:
    """Its pool is told, as a node can come and go between two of the pool's questions."""
    if pool := state.pools.get(node.spec.pool):
        state.send(pool.process, m.Join(node.spec))


def remove(state: SchedulerState, name: str) -> None:
    pool = state.pools[name]
    if pool.state is PoolState.ACTIVE:
        transition(pool, PoolState.REMOVED)
    queues.reconsider_all(state)


def occupants(node: Node) -> list[str]:
    work = (lease.actor or lease.current for lease in node.leases)
    return [label(each.definition) for each in (*work, *node.groups) if each]


def drain(state: SchedulerState, message: m.Drain) -> None:
    node = state.nodes_by_name.get(message.node)
    if node is None or (message.only_if_idle and (node.leases or node.groups)):
        return
    if message.deadline:
        node.stop_at = min(state.now + message.deadline, node.stop_at or float("inf"))
    if node.state is NodeState.DRAINING:
        return
    transition(node, NodeState.DRAINING)
    node.leave_reason = message.reason
    state.draining[node] = None
    if pool := state.pools.get(node.spec.pool):
        state.send(pool.process, replace(message, job=node.spec.job))
    for lease in node.leases:
        leases.recall(state, lease)
    if message.is_forced and (at_risk := occupants(node)):
        when = f"in {show_duration(message.deadline)}" if message.deadline else "soon"
        text = (
            f"Node {node.name} ends {when}, as {message.reason}. "
            f"It takes no new work, and its stored values are being moved. {capitalized(listed(at_risk))} "
            "will be lost unless finished by then; `%cluster fetch NAME` saves a workspace's variable."
        )
        state.broadcast(m.Notice(text))
    queues.reconsider_all(state)


def tick(state: SchedulerState) -> None:
    for node in state.nodes.values():
        if node.spec.job and node.spec.pool not in state.pools and node.stop_at is None:
            node.is_abandoned = True
            drain(state, m.Drain(node.name, "its pool has ended", deadline=0.001))
    for node in list(state.draining):
        late = -1.0 if node.stop_at is None else state.now - node.stop_at
        is_moving, is_stuck = copies.evacuate(state, node)
        is_wanted = is_stuck or node.leases or node.groups
        if late > _LAST_MOVES or (not is_moving and (late >= 0 or not is_wanted)):
            state.outbox[node.id].append(m.Stop(node.leave_reason, spares_detached=node.is_abandoned))
