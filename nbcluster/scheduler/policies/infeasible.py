"""Why a request is impossible, in sentences. (`views/why.py` tells why possible work waits.)"""

from nbcluster.protocol.amounts import UNIT, listed, plural, show_amount, show_ids, show_resource, show_size
from nbcluster.protocol.request import Request, describe
from nbcluster.protocol.states import NodeState
from nbcluster.scheduler.policies import placement
from nbcluster.scheduler.state.records import Capacity, SchedulingClass
from nbcluster.scheduler.state.scheduler_state import SchedulerState

_ADD = "add a node with %cluster add"


def impossible(state: SchedulerState, sched_class: SchedulingClass, who: str) -> str:
    request = sched_class.request
    asked = f"{who} asks for {describe(request, sched_class.default_cpus)}"
    if request.group:
        group = state.groups[request.group]
        bundles = group.definition.request.bundles
        if request.bundle is not None and request.bundle >= len(bundles):
            return f"{who} asks for bundle {request.bundle}, but its group has only 0 to {len(bundles) - 1}."
        chosen = bundles if request.bundle is None else [bundles[request.bundle]]
        have = listed(dict.fromkeys(describe(bundle) for bundle in chosen))
        return f"{asked}, but its place in the group has only {have}. Ask for less, or make a larger bundle."
    failures = [
        f"pool {pool.promise.pool} could not provide a node: {pool.promise.error}"
        for pool in state.pools.values()
        if pool.promise.error and placement.suits(sched_class, pool)
    ]
    text = f"{asked}, but " + ("\nAlso, ".join(failures) or _shortfall(state, sched_class))
    for node in list(state.lost_nodes)[-3:]:
        if placement.matches(node, request):
            text += f"\nNode {node.name} was {node.describe_state()}."
    return text


def ambiguous(sched_class: SchedulingClass, nodes: list[str], who: str) -> str:
    option = f"--node {nodes[0]}" if sched_class.kind in ("cell", "workspace") else f"node={nodes[0]!r}"
    gpus = show_ids(sched_class.request.gpu_ids)
    return (
        f"{who} asks for GPU {gpus}, but {listed(nodes)} each number their own "
        f"GPUs. Say which node you mean, as with {option}."
    )


def _shortfall(state: SchedulerState, sched_class: SchedulingClass) -> str:
    request = sched_class.request
    nodes = [node for node in state.nodes.values() if node.state is not NodeState.DRAINING]
    nodes += [pool.template for pool in state.pools.values() if placement.pool_room(state, pool) > 0]
    if not nodes:
        return f"the cluster has no nodes. Start one with `nbcluster node`, or {_ADD}."
    wholes = [node.whole for node in nodes if placement.matches(node, request)]
    if not wholes:
        if request.node and request.node not in state.nodes_by_name:
            return f"there is no such node. The cluster has {listed(node.name for node in nodes)}."
        if request.outlives_head and not request.labels:
            return "only the nodes of those pools can outlive this kernel."
        named = [node for node in nodes if request.node in ("", node.name)]
        labels = dict.fromkeys(f"{key}={value}" for node in named for key, value in node.labels.items())
        where = f"on {request.node}" if request.node else "in the cluster"
        return f"no node matches. The labels {where} are: {listed(labels) or 'none'}."
    none = "no node" if len(wholes) == len(nodes) else "no matching node"
    if sched_class.kind != "group":
        return _too_large(request, sched_class.default_cpus, wholes, sched_class.kind, none)
    for bundle in dict.fromkeys(request.bundles):
        if all(isinstance(whole.fit(bundle, 0, heed_others=False), str) for whole in wholes):
            return _too_large(bundle, 0, wholes, sched_class.kind, none)
    have = listed(f"{whole.node.name} has {_offer(whole)}" for whole in wholes)
    return (
        f"the {plural(len(wholes), 'node')} cannot hold them all that way: {have}. Ask for less, or {_ADD}."
    )


def _offer(whole: Capacity) -> str:
    amounts = {**whole.total, "gpus": UNIT * len(whole.gpu_total)}
    return ", ".join(show_resource(name, amount) for name, amount in amounts.items() if amount)


def _too_large(request: Request, default_cpus: int, wholes: list[Capacity], kind: str, none: str) -> str:
    short = {str(whole.fit(request, default_cpus, heed_others=False)) for whole in wholes}
    if len(short) > 1:
        have = listed(f"{whole.node.name} has {_offer(whole)}" for whole in wholes)
        return f"no one node has all of that: {have}. Ask for less, or {_ADD}."
    (name,) = short
    if name != "gpus":
        show = show_size if name == "memory" else show_amount
        amounts = sorted(((whole.total.get(name, 0), whole.node.name) for whole in wholes), reverse=True)
        if not amounts[0][0]:
            return (
                f"{none} has any {name}. "
                "Declare it with nbc.init(resources=...) or `nbcluster node --resource`."
            )
        each = ", ".join(f"{node}: {show(amount)}" for amount, node in amounts[:6])
        return f"{none} has more than {show_resource(name, amounts[0][0])} ({each}). Ask for less, or {_ADD}."
    equipped = sorted((whole for whole in wholes if whole.gpu_total), key=lambda whole: -len(whole.gpu_total))
    if not equipped:
        return (
            f"{none} has a GPU. `nbcluster doctor` on a node's machine says why. To try things out, "
            f"restart with `%cluster start --simulate-gpus 1`; for real ones, {_ADD}."
        )
    if request.gpu_ids and not any(whole.gpu_total.keys() >= set(request.gpu_ids) for whole in equipped):
        each = listed(f"{whole.node.name} has GPU {show_ids(whole.gpu_total)}" for whole in equipped)
        return f"{none} has that: {each}."
    most = len(equipped[0].gpu_total)
    if request.gpu_count > most:
        each = ", ".join(f"{whole.node.name}: {len(whole.gpu_total)}" for whole in equipped[:6])
        ranks = f" use --ranks {request.gpu_count} --gpus 1," if kind == "cell" and len(equipped) > 1 else ""
        return f"{none} has more than {plural(most, 'GPU')} ({each}). Ask for fewer,{ranks} or {_ADD}."
    largest = max(gpu.memory or 0 for whole in equipped for gpu in whole.node.gpus.values())
    if not largest:
        return "no GPU here reports its memory. Ask for a share with gpus=0.5 instead."
    return f"the largest GPU has {show_size(largest)}. Ask for less, or {_ADD}."
