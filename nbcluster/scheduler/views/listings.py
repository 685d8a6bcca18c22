"""The rows of `nbc.nodes()`, `tasks()`, `actors()`, `groups()` and `resources()`."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from nbcluster.protocol import views
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import describe
from nbcluster.protocol.states import ActorState, GroupState, Status
from nbcluster.scheduler.state.records import Actor, Group, Lease, Node, Owner, Task
from nbcluster.scheduler.state.scheduler_state import HISTORY, SchedulerState
from nbcluster.scheduler.state.transitions import SENT
from nbcluster.scheduler.views.why import is_running, task_status

_LISTED = ("task", "cell", "call")


def node_info(node: Node) -> views.NodeInfo:
    spec = node.spec
    gpus = []
    for gpu in spec.gpus:
        seen = node.gpu_usage.get(gpu.index)
        reserved = 1 - node.capacity.gpu_free[gpu.index] / UNIT
        usage = (seen.used, seen.others, seen.utilization) if seen else (None, 0, None)
        gpus.append(views.GpuInfo(gpu.index, gpu.uuid, gpu.name, gpu.memory, gpu.simulated, reserved, *usage))
    return views.NodeInfo(
        name=spec.name,
        alive=node.alive,
        state=node.describe_state(),
        pid=spec.pid,
        host=spec.host,
        cpus=spec.cpus / UNIT,
        cpu_ids=list(spec.cores),
        memory=spec.memory,
        gpus=gpus,
        resources={name: amount / UNIT for name, amount in spec.resources},
        labels=node.labels,
        pool=spec.pool,
    )


def nodes(state: SchedulerState) -> list[views.NodeInfo]:
    alive = sorted(state.nodes.values(), key=lambda node: (len(node.name), node.name))
    return [node_info(node) for node in (*alive, *state.lost_nodes)]


def resources(state: SchedulerState) -> views.Resources:
    total = Counter(cpus=0, gpus=0, memory=0)
    free = total.copy()
    for node in state.nodes.values():
        capacity = node.capacity
        total.update(capacity.total, gpus=sum(capacity.gpu_total.values()))
        free.update(
            {name: max(0, n) for name, n in capacity.free.items()}, gpus=sum(capacity.gpu_free.values())
        )

    def plain(amounts: Counter[str]) -> dict[str, float]:
        return {name: amount if name == "memory" else amount / UNIT for name, amount in amounts.items()}

    return views.Resources(plain(total), plain(free))


def _whereabouts(lease: Lease | None) -> tuple[str | None, int | None, list[int], list[int], bool]:
    if lease is None:
        return None, None, [], [], False
    gpus = [index for index, _ in lease.grant.gpus]
    return lease.node.name, lease.pid or None, list(lease.cores), gpus, _simulated(lease.node, gpus)


def _simulated(node: Node, gpus: Iterable[int]) -> bool:
    return any(node.gpus[index].simulated for index in gpus)


def task_info(state: SchedulerState, task: Task) -> views.TaskInfo:
    task_spec, status = task.definition.task_spec, task_status(task)
    lease = None if status is Status.WAITING else task.lease
    seconds = task.seconds
    if status in (Status.WAITING, Status.RUNNING):
        seconds = state.now - (lease.start_of(task) if lease else task.since)
    return views.TaskInfo(
        task.id,
        task_spec.name,
        task_spec.kind,
        status.value,
        *_whereabouts(lease),
        task.attempt,
        round(seconds, 4),
        task_spec.origin,
    )


def tasks(state: SchedulerState, owner: Owner) -> list[views.TaskInfo]:
    """The owner's latest finished and earliest unfinished work, and what anyone has running."""
    own = (task for task in state.tasks.values() if task.definition.owner is owner)
    found = dict.fromkeys(task for task in state.history if task.definition.owner is owner)
    found.update(dict.fromkeys(islice(own, HISTORY)))
    found.update(
        {task: None for lease in state.leases.values() for task in lease.running if task.state is SENT}
    )
    listed = (task for task in found if task.definition.task_spec.kind in _LISTED)
    return [task_info(state, task) for task in sorted(listed, key=lambda task: task.order)]


def count_unlisted(state: SchedulerState, owner: Owner) -> int:
    if len(state.tasks) <= HISTORY:
        return 0
    own = (task for task in state.tasks.values() if task.definition.owner is owner)
    rest = islice(own, HISTORY, None)
    return sum(task.definition.task_spec.kind in _LISTED and not is_running(task) for task in rest)


def actor_info(actor: Actor) -> views.ActorInfo:
    task_spec = actor.definition.task_spec
    lease = None if actor.state is ActorState.DEAD else actor.lease
    queued = len(actor.ready) + sum(map(len, actor.held_back.values()))
    if lease and actor.state is ActorState.ALIVE:
        queued += len(lease.tasks)
    request = task_spec.request
    return views.ActorInfo(
        actor.id, task_spec.name, task_spec.kind, actor.state.value, *_whereabouts(lease), describe(request),
        queued, actor.restarts, request.detached,
    )  # fmt: skip


def actors(state: SchedulerState) -> list[views.ActorInfo]:
    living = [actor for actor in state.actors.values() if actor.state is not ActorState.DEAD]
    return [actor_info(actor) for actor in (*living, *state.ended_actors)]


def group_info(group: Group) -> views.GroupInfo:
    task_spec = group.definition.task_spec
    placed = group.bundles if group.state is GroupState.READY else []
    return views.GroupInfo(
        group.id,
        task_spec.name,
        group.state.value,
        task_spec.request.strategy,
        [describe(bundle) for bundle in task_spec.request.bundles],
        [bundle.node.name for bundle, _ in placed],
        [list(bundle.gpu_total) for bundle, _ in placed],
        any(_simulated(bundle.node, bundle.gpu_total) for bundle, _ in placed),
    )


def groups(state: SchedulerState) -> list[views.GroupInfo]:
    return [group_info(group) for group in (*state.groups.values(), *state.ended_groups)]
