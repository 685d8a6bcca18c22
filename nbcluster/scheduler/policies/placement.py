"""Where a request can go: now, or ever."""

from collections.abc import Iterable, Iterator, Sequence

from nbcluster.protocol.request import Request
from nbcluster.protocol.states import GroupState, NodeState
from nbcluster.scheduler.state.records import Capacity, Node, Pool, SchedulingClass, Task
from nbcluster.scheduler.state.resources import Grant
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import PoolState

Layout = list[tuple[Capacity, Grant]]
_SEARCH_STEPS = 20_000


def matches(node: Node, request: Request) -> bool:
    if (request.node and request.node != node.name) or (request.outlives_head and not node.spec.mailbox):
        return False
    return all(node.labels.get(key) == value for key, value in request.labels)


def matching_nodes(state: SchedulerState, request: Request) -> Iterator[Node]:
    if request.node:
        nodes: Iterable[Node | None] = [state.nodes_by_name.get(request.node)]
    else:
        nodes = state.nodes.values()
    return (
        node for node in nodes if node and node.state is not NodeState.DRAINING and matches(node, request)
    )


def places(state: SchedulerState, request: Request) -> list[Capacity]:
    """The capacities that a request may draw on."""
    if not request.group:
        return [node.capacity for node in matching_nodes(state, request)]
    group = state.groups.get(request.group)
    if group is None or group.state is not GroupState.READY:
        return []
    return [
        bundle
        for number, (bundle, _) in enumerate(group.bundles)
        if request.bundle in (None, number) and matches(bundle.node, request)
    ]


def gpu_nodes(state: SchedulerState, request: Request) -> list[str]:
    """The nodes whose GPUs a request's `gpu_ids` could mean."""
    return list({place.node.name: None for place in places(state, request) if place.gpu_total})


def has_worker_room(node: Node, request: Request) -> bool:
    if not node.spec.max_workers or request.reserve_nothing:
        return True
    return sum(not lease.sched_class.request.reserve_nothing for lease in node.leases) < node.spec.max_workers


def lay_out(request: Request, capacities: Sequence[Capacity], heed_others: bool = True) -> Layout | None:
    """A place for every bundle of a group, or for none. The capacities are left as they were."""
    capacities = [capacity for capacity in capacities if matches(capacity.node, request)]
    if request.strategy in ("pack", "strict_pack") and not request.per_node:
        for capacity in capacities:
            if layout := _search(request, [capacity], heed_others):
                return layout
        if request.strategy == "strict_pack":
            return None
    return _search(request, capacities, heed_others)


def _search(request: Request, capacities: Sequence[Capacity], heed_others: bool) -> Layout | None:
    """Greedy, with bounded backtracking: unlike bundles can fit one way round and not the other."""
    bundles = request.bundles
    together = request.per_node or 1
    apart = request.strategy == "strict_spread" or bool(request.per_node)
    if apart and len(capacities) * together < len(bundles):
        return None
    alike = len(set(bundles)) == 1
    order = list(range(len(bundles)))
    if not alike:
        order.sort(key=lambda n: (not bundles[n].gpu_ids, -bundles[n].gpus, -(bundles[n].cpus or 0)))
    scratch: dict[Capacity, Capacity] = {}
    load = dict.fromkeys(capacities, 0)

    def options(chunk: list[int]) -> Iterator[Layout]:
        """Each way to place these bundles on one node. It is taken while the iterator rests on it."""
        sign = 1 if request.strategy == "spread" else -1
        for capacity in sorted(capacities, key=lambda each: sign * load[each]):
            if apart and load[capacity]:
                continue
            trial = scratch.get(capacity) or scratch.setdefault(capacity, capacity.copy())
            grants = []
            for number in chunk:
                grant = trial.fit(bundles[number], 0, heed_others)
                if isinstance(grant, str) or not matches(capacity.node, bundles[number]):
                    break
                trial.adjust(grant, -1)
                grants.append(grant)
            else:
                load[capacity] += 1
                yield [(capacity, grant) for grant in grants]
                load[capacity] -= 1
            for grant in grants:
                trial.adjust(grant, +1)

    chunks = [order[start : start + together] for start in range(0, len(order), together)]
    stack = [options(chunks[0])]
    chosen: list[Layout] = []
    for _ in range(_SEARCH_STEPS // len(capacities or [0]) + len(chunks)):
        if option := next(stack[-1], None):
            chosen.append(option)
            if len(chosen) == len(chunks):
                placed = dict(zip(order, (place for part in chosen for place in part), strict=True))
                return [placed[number] for number in range(len(bundles))]
            stack.append(options(chunks[len(chosen)]))
        elif alike or not chosen:
            break
        else:
            stack.pop()
            chosen.pop()
    return None


def pool_room(state: SchedulerState, pool: Pool) -> int:
    """How many more nodes a pool may provide."""
    if pool.state is PoolState.REMOVED or pool.promise.error:
        return 0
    name = pool.promise.pool
    return pool.promise.most - sum(
        n.spec.pool == name and n.state is not NodeState.DRAINING for n in state.nodes.values()
    )


def fits_ever(sched_class: SchedulingClass, capacities: Sequence[Capacity]) -> bool:
    if sched_class.kind == "group":
        return lay_out(sched_class.request, capacities, heed_others=False) is not None
    return any(
        matches(capacity.node, sched_class.request)
        and not isinstance(
            capacity.fit(sched_class.request, sched_class.default_cpus, heed_others=False), str
        )
        for capacity in capacities
    )


def promised(state: SchedulerState, sched_class: SchedulingClass, pool: Pool) -> list[Capacity]:
    """Empty stand-ins for as many of a pool's future nodes as one request of this class could use."""
    count = min(pool_room(state, pool), len(sched_class.request.bundles) or 1)
    return [pool.template.whole.emptied() for _ in range(count)]


def may_provide(state: SchedulerState, sched_class: SchedulingClass, pool: Pool) -> bool:
    return pool_room(state, pool) > 0 and suits(sched_class, pool)


def suits(sched_class: SchedulingClass, pool: Pool) -> bool:
    """Whether a node of this pool could hold the work, or a bundle of it."""
    if sched_class.request.group or not matches(pool.template, sched_class.request):
        return False
    if pool.promise.open_ended:
        return True
    if sched_class.kind != "group":
        return fits_ever(sched_class, [pool.template.whole])
    return any(
        not isinstance(pool.template.whole.fit(each, 0, False), str) for each in sched_class.request.bundles
    )


def is_feasible(state: SchedulerState, sched_class: SchedulingClass) -> bool:
    """Judged against totals, never against what is free now."""
    request = sched_class.request
    if request.group:
        group = state.groups[request.group]
        return group.state is GroupState.WAITING or fits_ever(
            sched_class, [b.emptied() for b in places(state, request)]
        )
    wholes = [node.whole for node in matching_nodes(state, request)]
    for pool in state.pools.values():
        if may_provide(state, sched_class, pool):
            if pool.promise.open_ended:
                return True
            wholes += promised(state, sched_class, pool)
    return fits_ever(sched_class, wholes)


def input_location(state: SchedulerState, task: Task) -> Capacity | None:
    """The node that has the task's largest input."""
    if not task.args.refs or len(state.nodes) < 2:
        return None
    values = (entry.value for ref in task.args.refs if (entry := state.entries.get(ref)))
    names = [task.args.segment, *(value.segment for value in values if value)]
    segments = [state.segments[name] for name in names if name in state.segments]
    if not segments:
        return None
    stores = max(segments, key=lambda segment: segment.size).stores
    return next((state.nodes[store].capacity for store in stores if store in state.nodes), None)
