"""The panel's view of the cluster. Its size is bounded whatever the size of the cluster."""

import heapq
from collections import Counter
from itertools import islice

from nbcluster.protocol import views
from nbcluster.protocol.amounts import UNIT, listed
from nbcluster.scheduler import listings
from nbcluster.scheduler.capacity import Grant
from nbcluster.scheduler.state import ENDED, Lease, Node, Process, Stage, State, Tally, Task
from nbcluster.scheduler.why import Teller, is_running, place_of

NODES, HOLDINGS, WORK, ACTORS, GROUPS, SPANS, WORKERS, LOADS = 12, 48, 20, 20, 12, 300, 60, 1000
WINDOW = 60.0


def snapshot(state: State, asker: Process, node_filter: str) -> views.Snapshot:
    """`node_filter` keeps only the nodes whose name contains it. The busiest are shown."""
    matching = [node for node in (*state.nodes.values(), *state.lost_nodes) if node_filter in node.name]
    shown = heapq.nsmallest(
        NODES, matching, key=lambda node: (node.alive, not node.leases and not node.groups)
    )
    shown.sort(key=lambda node: (len(node.name), node.name))
    names = {node.name for node in shown}
    teller = Teller(state, asker)
    tallies = [
        tally
        for tally in state.tallies.values()
        if tally.owner is asker.owner and tally.latest and tally.kind in ("task", "cell", "call")
    ]
    actors = [actor for actor in state.actors.values() if actor.state != "dead"]
    groups = [group for group in state.groups.values() if group.state != "removed"]
    workers = [
        views.WorkerInfo(each.pid, node.name, each.state, each.reason, each.cpu, each.memory)
        for node in shown
        if node.alive
        for each in node.usage.processes
    ]
    waits = {actor.id: teller.actor(actor) for actor in actors[:ACTORS] if not actor.lease}
    waits |= {group.id: teller.group(group) for group in groups[:GROUPS] if group.state == "waiting"}
    counts = {"nodes": len(matching) - NODES, "work": len(tallies) - WORK, "workers": len(workers) - WORKERS}
    counts |= {"actors": len(actors) - ACTORS, "groups": len(groups) - GROUPS}
    return views.Snapshot(
        now=state.now,
        resources=listings.resources(state),
        node_count=len(state.nodes),
        cpus_used=sum(node.usage.cpu for node in state.nodes.values()),
        memory_used=sum(node.usage.memory for node in state.nodes.values()),
        load=[
            100 * _reserved(node, "cpus") // node.spec.cpus for node in islice(state.nodes.values(), LOADS)
        ],
        nodes=[_node(node, asker) for node in shown],
        pools={name: pool.promise.error or pool.promise.status for name, pool in state.pools.items()},
        work=_work(state, teller, heapq.nlargest(WORK, tallies, key=_relevance)),
        actors=[listings.actor_info(actor) for actor in actors[:ACTORS]],
        groups=[listings.group_info(group) for group in groups[:GROUPS]],
        waits=waits,
        spans=_spans(state, shown, names),
        workers=workers[:WORKERS],
        more={name: count for name, count in counts.items() if count > 0},
    )


def _relevance(tally: Tally) -> tuple[bool, int]:
    return bool(tally.unsettled), tally.latest.order if tally.latest else 0


def _reserved(node: Node, resource: str) -> int:
    return node.capacity.total[resource] - max(0, node.capacity.free[resource])


def _holding(
    node: Node, grant: Grant, about: tuple[str, str, str], blocked: bool, mine: bool, inside: list[str]
) -> views.Holding:
    cores: Counter[int] = Counter()
    for slot, share in grant.slots:
        cores[node.spec.cores[slot % len(node.spec.cores)]] += share
    return views.Holding(
        *about,
        cpus=grant.cpus / UNIT,
        cores={core: share / UNIT for core, share in cores.items()},
        gpus={index: share / UNIT for index, share in grant.gpus},
        memory=grant.amounts.get("memory", 0),
        blocked=blocked,
        mine=mine,
        inside=inside,
    )


def _node(node: Node, asker: Process) -> views.NodeView:
    holdings = []
    for lease in node.leases:
        if (work := lease.actor or lease.current) and not lease.capacity.is_bundle:
            about = (work.id, work.plan.template.name, lease.shape.kind)
            holdings.append(
                _holding(node, lease.grant, about, bool(lease.blocked), work.plan.owner is asker.owner, [])
            )
    for group in node.groups:
        for number, (bundle, grant) in enumerate(group.bundles):
            if bundle.node is node:
                within = (lease.actor or lease.current for lease in group.leases if lease.capacity is bundle)
                inside = [work.plan.template.name for work in islice(within, 8) if work]
                about = (group.id, f"{group.plan.template.name}[{number}]", "bundle")
                holdings.append(_holding(node, grant, about, False, group.plan.owner is asker.owner, inside))
    holdings.sort(key=lambda holding: (not holding.gpus, not holding.cores, not holding.cpus))
    usage = node.usage
    return views.NodeView(
        info=listings.node_info(node),
        cpus_reserved=_reserved(node, "cpus") / UNIT,
        cpus_used=usage.cpu,
        memory_reserved=_reserved(node, "memory"),
        memory_used=usage.memory,
        stored=usage.stored,
        spilled=usage.spilled,
        store_budget=usage.store_budget,
        history={name: list(samples) for name, samples in node.history.items()},
        holdings=holdings[:HOLDINGS],
        more_holdings=max(0, len(holdings) - HOLDINGS),
    )


def _work(state: State, teller: Teller, tallies: list[Tally]) -> list[views.WorkView]:
    running: dict[Tally, list[Lease]] = {tally: [] for tally in tallies}
    for lease in state.leases.values():
        for task in islice(lease.tasks.values(), lease.shape.request.concurrency or 1):
            if task.plan.tally in running and task.stage is Stage.SENT:
                running[task.plan.tally].append(lease)
    rows = []
    for tally, leases in running.items():
        waiter = _first_waiter(tally) if tally.unsettled > len(leases) else None
        rows.append(
            views.WorkView(
                tally.id, tally.name, tally.kind, tally.origin, tally.unsettled - len(leases), len(leases),
                tally.done, tally.failed, tally.cancelled,
                place=listed(dict.fromkeys(map(place_of, leases)), most=2),
                why=teller.task(waiter) if waiter else "",
                failure=tally.failure,
            )
        )  # fmt: skip
    return rows


def _first_waiter(tally: Tally) -> Task | None:
    latest = tally.latest
    assert latest
    queue = islice(latest.plan.shape.queue, 1000) if latest.plan.shape else ()
    waiters = (task for task in (*queue, latest) if task.plan.tally is tally and task.stage not in ENDED)
    return next((task for task in waiters if not is_running(task)), None)


def _spans(state: State, nodes: list[Node], names: set[str]) -> list[views.Span]:
    spans = [
        views.Span(node.name, lease.pid, task.plan.template.name, task.plan.template.kind, lease.progressed, None, 1, False)
        for node in nodes
        for lease in islice(node.leases, HOLDINGS)
        if (task := lease.current) and lease.pid
    ]  # fmt: skip
    latest: dict[tuple[str, int], int] = {}
    for each in reversed(state.stretches):
        if len(spans) >= SPANS:
            break
        if each.node not in names or each.end < state.now - WINDOW:
            continue
        span = views.Span(
            each.node,
            each.pid,
            each.tally.name,
            each.tally.kind,
            each.start,
            each.end,
            each.count,
            each.failed,
        )
        index = latest.get((each.node, each.pid), -1)
        after = spans[index] if index >= 0 else None
        # Stretches too short and too close to tell apart on a one-minute axis are drawn as one.
        brief = each.end - each.start < 0.1
        if (
            after
            and brief
            and (after.name, after.failed) == (span.name, span.failed)
            and after.start - each.end < 0.2
        ):
            spans[index] = views.Span(
                span.node,
                span.pid,
                span.name,
                span.kind,
                span.start,
                after.end,
                span.count + after.count,
                span.failed,
            )
        else:
            latest[each.node, each.pid] = len(spans)
            spans.append(span)
    return spans[:SPANS]
