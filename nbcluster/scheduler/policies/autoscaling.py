"""How many more nodes a pool should provide, and how long each that it has provided has been idle."""

from nbcluster.protocol.states import ActorState, NodeState
from nbcluster.protocol.views import Demand, DetachedWork
from nbcluster.scheduler.policies import placement
from nbcluster.scheduler.state.records import Capacity, Node, Pool, SchedulingClass
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import QUEUED, PoolState

_LOOK_AT = 2_000


def demand(state: SchedulerState, name: str) -> Demand:
    """A job whose nodes all drain is still listed, without them."""
    pool = state.pools[name]
    jobs: dict[str, dict[str, float]] = {}
    for node in state.nodes.values():
        if node.spec.pool == name:
            idle = jobs.setdefault(node.spec.job, {})
            if node.state is not NodeState.DRAINING:
                idle[node.name] = 0.0 if node.leases or node.groups else state.now - node.busy_at
    detached = [_detached_work(it) for it in state.nodes.values() if it.spec.pool == name and it.spec.mailbox]
    wanted: list[Capacity] = []
    for sched_class in state.waiting:
        if placement.may_provide(state, sched_class, pool):
            _add_wanted(state, sched_class, pool, wanted)
    return Demand(len(wanted), jobs, pool.state is PoolState.REMOVED, detached)


def _detached_work(node: Node) -> DetachedWork:
    actors = (lease.actor for lease in node.leases if lease.detached_workspace)
    task_specs = [
        actor.definition.task_spec for actor in actors if actor and actor.state is not ActorState.DEAD
    ]
    names, folder = sorted(each.name for each in task_specs), task_specs[0].folder if task_specs else ""
    return DetachedWork(node.name, node.spec.job, node.spec.mailbox, names, folder)


def _add_wanted(
    state: SchedulerState, sched_class: SchedulingClass, pool: Pool, wanted: list[Capacity]
) -> None:
    """Pack a queue into imaginary nodes, to count how many it could use."""
    room = placement.pool_room(state, pool)
    for task, _ in zip(sched_class.queue, range(_LOOK_AT), strict=False):
        if task.state is not QUEUED:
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
