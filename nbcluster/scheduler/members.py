"""Nodes, workers and clients arriving and leaving."""

from collections import deque
from dataclasses import replace as replace_record

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.protocol.states import NodeState
from nbcluster.scheduler import actors, groups, objects, placement, pools, queues, tasks
from nbcluster.scheduler.state import Lease, Node, Owner, Process, SchedulerState, Task, capitalized, label
from nbcluster.scheduler.transitions import LeaseState, transition


def client_joined(state: SchedulerState, process_id: str) -> None:
    state.processes[process_id] = Process(process_id, Owner(process_id))


def node_joined(state: SchedulerState, node_id: str, message: m.Join) -> None:
    spec = message.spec
    if spec.name in state.nodes_by_name or spec.name == m.HEAD:
        state.outbox[node_id].append(m.Stop(f"a node called {spec.name!r} is in the cluster already"))
        return
    node = state.nodes[node_id] = state.nodes_by_name[spec.name] = Node(node_id, spec, busy_at=state.now)
    pools.joined(state, node)
    node.gpu_usage = {gpu.index: gpu for gpu in message.gpus}
    for gone in [gone for gone in state.lost_nodes if gone.name == spec.name]:
        state.lost_nodes.remove(gone)
    for hook in state.on_join:
        _prepare(state, node, hook)
    queues.reconsider_all(state)


def add_on_join(state: SchedulerState, process: Process, hook: m.OnJoin) -> None:
    objects.add_refs(state, (hook.task_spec, *hook.args.refs))
    for number, old in enumerate(state.on_join):
        if hook.key and old.key == hook.key and state.definitions[old.task_spec].owner is process.owner:
            objects.remove_refs(state, (old.task_spec, *old.args.refs))
            state.on_join[number] = hook
            break
    else:
        state.on_join.append(hook)
    for node in state.nodes.values():
        if node.name not in hook.done_on and node.state is not NodeState.DRAINING:
            _prepare(state, node, hook)


def _prepare(state: SchedulerState, node: Node, hook: m.OnJoin) -> None:
    definition = state.definitions[hook.task_spec]
    if placement.matches(node, definition.request):
        pinned = replace(definition.request, node=node.name)
        here = replace_record(definition, request=pinned, sched_class=None, submitter="")
        task = tasks.create(state, f"join-{state.next()}", here, hook.args, hook.deps)
        if node.state is NodeState.READY:
            transition(node, NodeState.PREPARING)
        node.preparing[task.id] = None
        state.preparations[task.id] = node


def prepared(state: SchedulerState, task: Task, value: m.Value) -> None:
    node = state.preparations.pop(task.id)
    del node.preparing[task.id]
    if value.error and node.alive:
        who = capitalized(label(task.definition))
        text = f"{who} failed on node {node.name}, which has just joined:\n{value.note}"
        state.send(task.definition.owner.id, m.Notice(text))
    if not node.preparing and node.state is NodeState.PREPARING:
        transition(node, NodeState.READY)
    state.wake(node.capacity)


def usage(state: SchedulerState, node: Node, message: m.Usage) -> None:
    node.usage = message
    seen = {gpu.index: gpu for gpu in message.gpus}
    if any(index in seen and seen[index].others < gpu.others for index, gpu in node.gpu_usage.items()):
        state.wake(node.capacity)
    node.gpu_usage = seen
    shares = {
        "cpu": message.cpu / len(node.spec.cores),
        "memory": message.memory / max(1, node.spec.memory),
        "store": message.stored / max(1, message.store_budget),
        **{f"gpu{gpu.index}": (gpu.utilization or 0) / 100 for gpu in message.gpus if gpu.index in node.gpus},
    }
    for name, share in shares.items():
        if name not in node.history:
            node.history[name] = deque([0] * 60, maxlen=60)
        node.history[name].append(round(100 * share) if 0 <= share <= 1 else 100)


def opened(state: SchedulerState, node: Node, message: m.Opened) -> None:
    """A worker took a lease. The lease may have ended already, but the worker lives on."""
    lease = state.leases.get(message.lease)
    if lease is None or lease.node is not node:
        return
    process = node.processes.get(message.process)
    if process is None:
        process = Process(message.process, lease.sched_class.owner, node)
        state.processes[process.id] = node.processes[process.id] = process
    if lease.actor:
        process.owner = lease.actor.owner
    process.lease, lease.process, lease.pid = lease, process, message.pid


def lease_lost(state: SchedulerState, lease: Lease, error: str, reason: str, started: list[str]) -> None:
    if lease.actor:
        actors.lost(state, lease.actor, lease, error, reason, started)
    else:
        tasks.lost(state, lease, error, reason, started)


def worker_exited(state: SchedulerState, node: Node, message: m.Exited) -> None:
    lease = state.leases.get(message.lease)
    if lease and lease.node is node:
        error, reason = message.error, message.reason
        if lease.state is LeaseState.KILLING:
            error, reason = "WorkerLostError", "was stopped, as its placement group lost a node."
        lease_lost(state, lease, error, reason, message.started)
    if process := node.processes.pop(message.process, None):
        _forget_process(state, process)


def _forget_process(state: SchedulerState, process: Process) -> None:
    del state.processes[process.id]
    objects.remove_refs(state, sorted(process.holds))


def node_left(state: SchedulerState, node: Node, reason: str, may_return: bool) -> None:
    expected = node.state is NodeState.DRAINING
    reason = node.leave_reason = node.leave_reason or reason
    transition(node, NodeState.LOST)
    del state.nodes[node.id], state.nodes_by_name[node.name]
    state.draining.pop(node, None)
    state.outbox.pop(node.id, None)
    if not expected:
        state.lost_nodes.append(node)
        state.broadcast(m.Notice(f"Node {node.name} was lost: {reason}."))
    for segment_id in node.segments:
        segment = state.segments[segment_id]
        segment.stores.remove(node.id)
        segment.lost = f"node {node.name} was lost, as {reason}"
    for segment in state.segments.values() if state.draining else ():
        segment.moving = False
    queues.reconsider_all(state, queues.RETURN_GRACE if may_return else 0)
    for group in list(node.groups):
        queues.sched_class_of(state, group.definition, queues.RETURN_GRACE if may_return else 0)
        groups.displace(state, group)
    for lease in list(node.leases):
        started = list(lease.tasks)[: lease.sched_class.request.concurrency or 1]
        lease_lost(state, lease, "WorkerLostError", f"was lost with node {node.name}: {reason}.", started)
    for process in node.processes.values():
        _forget_process(state, process)
    node.processes, node.segments, node.history = {}, set(), {}
    state.outbox.pop(node.id, None)


def client_left(state: SchedulerState, process: Process) -> None:
    _forget_process(state, process)
    owner_ended(state, process.owner)
    for name in [name for name, pool in state.pools.items() if pool.process == process.id]:
        del state.pools[name]
        queues.reconsider_all(state)


def owner_ended(state: SchedulerState, owner: Owner) -> None:
    """End what an owner made, except detached actors, calls on them, and results that others wait for."""
    owner.alive = False
    for actor in [actor for actor in state.actors.values() if actor.owner is owner]:
        actors.end(state, actor, "ended with the notebook or program that made it.")
    groups.creator_ended(state, owner.id)
    for hook in [hook for hook in state.on_join if state.definitions[hook.task_spec].owner is owner]:
        state.on_join.remove(hook)
        objects.remove_refs(state, (hook.task_spec, *hook.args.refs))
    to_cancel = []
    roots: list[str] = []
    for task in state.tasks.values():
        target = state.actors.get(task.definition.task_spec.actor or task.id)
        if task.definition.owner is owner and not (target and target.definition.request.detached):
            to_cancel.append(task)
        else:
            roots += task.args.refs
    if to_cancel:
        roots += (
            held for other in state.processes.values() if other.owner is not owner for held in other.holds
        )
        wanted = objects.reachable(state, roots)
        for task in to_cancel:
            if task.id not in wanted:
                tasks.cancel(state, task, "cancel", "the notebook or program that submitted it has ended")
    for node in state.nodes.values():
        state.outbox[node.id].append(m.Forget(owner.id))
