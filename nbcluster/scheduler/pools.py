"""Pools that grow and shrink, and draining a node without losing its values."""

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed, show_duration
from nbcluster.protocol.states import NodeState
from nbcluster.protocol.views import Demand
from nbcluster.scheduler import leases, placement, queues
from nbcluster.scheduler.capacity import Capacity
from nbcluster.scheduler.state import (
    Node,
    Pool,
    Process,
    SchedulerState,
    SchedulingClass,
    capitalized,
    label,
)
from nbcluster.scheduler.transitions import PoolState, TaskState, transition

_LOOK_AT = 2_000
_MOVES_AT_ONCE = 4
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


def demand(state: SchedulerState, name: str) -> Demand:
    """A job whose nodes all drain is still listed, without them."""
    pool = state.pools[name]
    jobs: dict[str, dict[str, float]] = {}
    for node in state.nodes.values():
        if node.spec.pool == name:
            idle = jobs.setdefault(node.spec.job, {})
            if node.state is not NodeState.DRAINING:
                idle[node.name] = 0.0 if node.leases or node.groups else state.now - node.busy_at
    wanted: list[Capacity] = []
    for sched_class in state.waiting:
        if placement.may_provide(state, sched_class, pool):
            _add_wanted(state, sched_class, pool, wanted)
    return Demand(len(wanted), jobs, pool.state is PoolState.REMOVED)


def _add_wanted(
    state: SchedulerState, sched_class: SchedulingClass, pool: Pool, wanted: list[Capacity]
) -> None:
    """Pack a queue into imaginary nodes, to count how many it could use."""
    room = placement.pool_room(state, pool)
    for task, _ in zip(sched_class.queue, range(_LOOK_AT), strict=False):
        if task.state is not TaskState.QUEUED:
            continue
        spare = [
            pool.template.whole.emptied()
            for _ in range(min(room - len(wanted), len(sched_class.request.bundles) or 1))
        ]
        if pool.promise.open_ended:
            wanted += spare
            return
        if sched_class.kind == "group":
            present = [capacity.copy() for capacity in placement.places(state, sched_class.request)]
            layout = placement.lay_out(sched_class.request, [*present, *wanted, *spare]) or []
        else:
            fits = (
                (each, each.fit(sched_class.request, sched_class.default_cpus)) for each in (*wanted, *spare)
            )
            layout = [(each, grant) for each, grant in fits if not isinstance(grant, str)][:1]
        if not layout:
            return
        for capacity, grant in layout:
            capacity.adjust(grant, -1)
            if capacity in spare and capacity not in wanted:
                wanted.append(capacity)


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
        state.send(pool.process, m.Drain(node.spec.job, message.reason))
    for lease in node.leases:
        leases.recall(state, lease)
    if message.deadline >= 1 and (at_risk := occupants(node)):
        text = (
            f"Node {node.name} ends in {show_duration(message.deadline)}, as {message.reason}. "
            f"It takes no new work, and its stored values are being moved. {capitalized(listed(at_risk))} "
            "will be lost unless finished by then; `%cluster fetch NAME` saves a workspace's variable."
        )
        state.broadcast(m.Notice(text))
    queues.reconsider_all(state)


def tick(state: SchedulerState) -> None:
    for node in state.nodes.values():
        if node.spec.job and node.spec.pool not in state.pools and node.stop_at is None:
            drain(state, m.Drain(node.name, "its pool has ended", deadline=0.001))
    for node in list(state.draining):
        sole = [
            (name, segment)
            for name in sorted(node.segments)
            if (segment := state.segments[name])
            if all(store in state.nodes and state.nodes[store] in state.draining for store in segment.stores)
        ]
        late = -1.0 if node.stop_at is None else state.now - node.stop_at
        if late > _LAST_MOVES or (not sole and (late >= 0 or not (node.leases or node.groups))):
            state.outbox[node.id].append(m.Stop(node.leave_reason))
            continue
        others = [other for other in state.nodes.values() if other.state is NodeState.READY]
        target = min(others, key=lambda other: other.usage.stored).id if others else m.HEAD
        for name, segment in sole[:_MOVES_AT_ONCE]:
            if not segment.moving:
                segment.moving = True
                state.outbox[target].append(m.Replicate(name))
