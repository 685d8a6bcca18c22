"""A node's life: it joins, runs the `on_join` functions, reports its usage, and leaves."""

from collections import deque
from dataclasses import replace as replace_record

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.protocol.states import NodeState
from nbcluster.scheduler.lifecycle import (
    clients,
    copies,
    groups,
    objects,
    pools,
    queues,
    recovery,
    tasks,
    workers,
)
from nbcluster.scheduler.policies import placement
from nbcluster.scheduler.state.records import Node, Process, Task
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import transition
from nbcluster.scheduler.state.wording import capitalized, label

_LOG_KEPT, _LOGS_KEPT = 8000, 50


def node_joined(state: SchedulerState, node_id: str, message: m.Join) -> None:
    spec = message.spec
    if spec.name in state.nodes_by_name or spec.name == m.HEAD:
        state.outbox[node_id].append(m.Stop(f"a node called {spec.name!r} is in the cluster already"))
        return
    node = state.nodes[node_id] = state.nodes_by_name[spec.name] = Node(node_id, spec, busy_at=state.now)
    pools.joined(state, node)
    node.set_gpu_usage(message.gpus)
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
        task_id = f"join-{state.next()}"
        # Its name gives it a queue of its own. In a shared one it could be behind work that waits for it.
        pinned = replace(definition.request, node=node.name, name=task_id)
        here = replace_record(definition, request=pinned, sched_class=None, submitter="")
        task = tasks.create(state, task_id, here, hook.args, hook.deps)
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
    node.set_gpu_usage(message.gpus)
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


def logged(state: SchedulerState, node: Node, message: m.Logged) -> None:
    text = node.log + message.text
    node.log = text if len(text) <= _LOG_KEPT else text[-_LOG_KEPT:].partition("\n")[2]


def _keep_last_words(state: SchedulerState, node: Node) -> None:
    state.last_words.pop(node.name, None)
    state.last_words[node.name] = f"{node.log}Node {node.name} has left the cluster: {node.leave_reason}.\n"
    node.log = ""
    if len(state.last_words) > _LOGS_KEPT:
        del state.last_words[next(iter(state.last_words))]


def job_ended(state: SchedulerState, process: Process, message: m.JobEnded) -> None:
    pool = state.pools.get(message.pool)
    for node in list(state.nodes.values()) if pool and pool.process == process.id else ():
        if (node.spec.pool, node.spec.job) == (message.pool, message.job):
            node.leave_reason = message.reason
            node_left(state, node, message.reason, may_return=False)
            state.outbox[node.id].append(m.Stop(message.reason))


def node_left(state: SchedulerState, node: Node, reason: str, may_return: bool) -> None:
    expected = node.state is NodeState.DRAINING
    reason = node.leave_reason = node.leave_reason or reason
    transition(node, NodeState.LOST)
    del state.nodes[node.id], state.nodes_by_name[node.name]
    _keep_last_words(state, node)
    state.draining.pop(node, None)
    state.fail_forwarded(node.id)
    state.outbox.pop(node.id, None)
    if not expected:
        state.lost_nodes.append(node)
        state.broadcast(m.Notice(f"Node {node.name} was lost: {reason}."))
    for process_id in list(node.kept_workers):
        workers.tell_if_kept(state, node, process_id, f"ended with node {node.name}: {reason}.")
    for segment_id in node.segments:
        segment = state.segments[segment_id]
        segment.stores.remove(node.id)
        segment.lost = f"node {node.name} was lost, as {reason}"
    copies.node_left(state, node)
    grace = queues.RETURN_GRACE if may_return else 0
    queues.reconsider_all(state, grace)
    for group in list(node.groups):
        queues.sched_class_of(state, group.definition, grace)
        groups.displace(state, group)
    for lease in list(node.leases):
        fate = f"was lost with node {node.name}: {reason}."
        if (name := lease.detached_workspace) and node.spec.mailbox and (node.is_abandoned or not expected):
            fate = (
                f"is out of reach, as node {node.name} was lost: {reason}. If that machine still runs, "
                f"so does the workspace, and `%cluster attach {name}` finds it."
            )
        # The node cannot say how far it had got, so all that it was sent may have run.
        workers.lease_lost(state, lease, "WorkerLostError", fate, list(lease.tasks))
    for process in node.processes.values():
        clients.forget_process(state, process)
    recovery.recompute_lost(state, node)
    node.processes, node.segments, node.history = {}, {}, {}
    state.outbox.pop(node.id, None)
