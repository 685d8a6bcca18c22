"""The panel's view of the cluster. Its size is bounded whatever the size of the cluster."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from nbcluster.protocol import views
from nbcluster.protocol.amounts import UNIT, listed, plural, show_ids
from nbcluster.protocol.request import describe
from nbcluster.protocol.states import ActorState, GroupState, Status, WorkerStatus
from nbcluster.scheduler.state.records import (
    SUMMARY_PREFIX,
    Actor,
    BusySpan,
    Group,
    Lease,
    Node,
    Process,
    Task,
    TaskSummary,
)
from nbcluster.scheduler.state.resources import Grant, Shares
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    ENDED,
    SENT,
)
from nbcluster.scheduler.state.wording import label
from nbcluster.scheduler.views import listings
from nbcluster.scheduler.views.why import Explainer, is_running, place_of

NODES, LOST_NODES, LOADS, POOLS, DECLARED = 8, 3, 500, 8, 8
HOLDINGS, SLOTS = 24, 256
WORK, FINISHED, RESIDENTS, STRANGERS, DEAD, WORKERS = 16, 5, 12, 3, 3, 60
TIMELINE_ROWS, SPANS, WINDOW = 16, 400, 60.0
NAME, SENTENCE, TRACEBACK = 80, 1200, 6000


def snapshot(state: SchedulerState, asker: Process, node_filter: str) -> views.Snapshot:
    """`node_filter` keeps only the nodes whose name contains it. Of many, the busy ones are shown."""
    wanted = node_filter.strip().casefold()
    matching = sorted((node for node in state.nodes.values() if wanted in node.name.casefold()), key=_by_name)
    shown = _choose_nodes(state, asker, matching)
    lost = [node for node in state.lost_nodes if wanted in node.name.casefold()][-LOST_NODES:]

    running = _running(state)
    summaries = [
        summary
        for summary in state.summaries.values()
        if summary.owner is asker.owner and _is_listed(summary)
    ]
    chosen = _choose_work(summaries, running)
    residents: list[Actor | Group] = [
        actor for actor in state.actors.values() if actor.state is not ActorState.DEAD
    ]
    residents += (group for group in state.groups.values() if group.state is not GroupState.REMOVED)
    own = (each for each in residents if _is_mine(each, asker))
    first = heapq.nsmallest(RESIDENTS, own, key=lambda each: Status(each.state) is not Status.WAITING)
    first += islice((each for each in residents if not _is_mine(each, asker)), STRANGERS)
    dead = (each for each in reversed(state.ended_actors) if each.was_cut_short and _is_mine(each, asker))
    processes = [(node, process) for node in shown for process in node.usage.processes]
    busy_first = heapq.nsmallest(WORKERS, processes, key=lambda pair: pair[1].state != WorkerStatus.BUSY)
    timeline, rows_cut = _timeline(state, [*lost, *shown])
    resources = listings.resources(state)
    kept = list(resources.total)[: 3 + DECLARED]
    cut = {
        "nodes": len(matching) - len(shown),
        "work": len(summaries) - len(chosen),
        "residents": len(residents) - len(first),
        "workers": len(processes) - WORKERS,
        "timeline_rows": rows_cut,
    }
    return views.Snapshot(
        resources=views.Resources(
            *({k: each[k] for k in kept} for each in (resources.total, resources.free))
        ),
        simulated=any(gpu.simulated for node in state.nodes.values() for gpu in node.spec.gpus),
        node_count=len(state.nodes),
        cpus_used=sum(node.usage.cpu for node in state.nodes.values()),
        memory_used=sum(node.usage.memory for node in state.nodes.values()),
        progress=_progress(summaries, running),
        loads=[(_cut(node.name), _load(node)) for node in matching[:LOADS]] if cut["nodes"] else [],
        nodes=[_node(node, asker) for node in (*lost, *shown)],
        pools={
            _cut(name): _cut(pool.promise.error or pool.promise.status, SENTENCE)
            for name, pool in islice(state.pools.items(), POOLS)
        },
        work=[_work(state, asker, summary, running) for summary in chosen],
        residents=[_resident(state, asker, each) for each in first],
        ended=[_resident(state, asker, each) for each in islice(dead, DEAD)],
        timeline=timeline,
        workers=[
            views.WorkerInfo(each.pid, node.name, each.state, _cut(each.reason, 300), each.cpu, each.memory)
            for node, each in busy_first
        ],
        more={name: count for name, count in cut.items() if count > 0},
    )


def _cut(text: str, most: int = NAME) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _by_name(node: Node) -> tuple[str, int, str]:
    """So that `gpu-9` comes before `gpu-10`."""
    return node.name.rstrip("0123456789"), len(node.name), node.name


def _choose_nodes(state: SchedulerState, asker: Process, nodes: list[Node]) -> list[Node]:
    """Where the asker's cells run, then where GPUs are held, then where anything is."""
    sched_classes = (each for each in state.sched_classes.values() if each.owner is asker.owner)
    cells = {
        lease.node for each in sched_classes if each.kind in ("cell", "workspace") for lease in each.leases
    }

    def rank(node: Node) -> tuple[bool, bool, bool]:
        capacity = node.capacity
        return node not in cells, capacity.gpu_free == capacity.gpu_total, not (node.leases or node.groups)

    return sorted(heapq.nsmallest(NODES, nodes, key=rank), key=_by_name)


def _reserved(node: Node, resource: str) -> int:
    return node.capacity.total[resource] - max(0, node.capacity.free[resource])


def _load(node: Node) -> int:
    gpus = UNIT * len(node.gpus)
    of_gpus = 100 * (gpus - sum(node.capacity.gpu_free.values())) // gpus if gpus else 0
    return max(of_gpus, 100 * _reserved(node, "cpus") // node.spec.cpus)


class _Holder(NamedTuple):
    name: str
    kind: str
    mine: bool
    lent: bool


def _node(node: Node, asker: Process) -> views.NodeView:
    grants: defaultdict[_Holder, list[Grant]] = defaultdict(list)
    inside: defaultdict[_Holder, dict[str, None]] = defaultdict(dict)
    bundles = {}
    for group in node.groups:
        holder = _Holder(group.definition.task_spec.name, "bundle", _is_mine(group, asker), False)
        for bundle, grant in group.bundles:
            if bundle.node is node:
                bundles[bundle] = holder
                grants[holder].append(grant)
    for lease in node.leases:
        if work := lease.actor or lease.current:
            name = work.definition.task_spec.name
            if lease.capacity in bundles:
                inside[bundles[lease.capacity]][_cut(name)] = None
            else:
                holder = _Holder(name, lease.sched_class.kind, _is_mine(work, asker), bool(lease.blocked))
                grants[holder].append(lease.grant)
                if holder.kind == "workspace" and (cell := lease.current) and cell.id != work.id:
                    inside[holder][_cut(cell.definition.task_spec.name)] = None

    def rank(holder: _Holder) -> tuple[bool, bool, bool, Shares, _Holder]:
        grant = grants[holder][0]
        first = min(each.slots[:1] for each in grants[holder])
        return not grant.gpus, not grant.slots, not grant.cpus, first, holder

    info, usage = listings.node_info(node), node.usage
    declared = dict(islice(info.resources.items(), DECLARED))
    labels = {_cut(key): _cut(value) for key, value in islice(info.labels.items(), DECLARED)}
    return views.NodeView(
        info=replace(info, state=_cut(info.state, SENTENCE), resources=declared, labels=labels),
        reserved={
            "memory": _reserved(node, "memory"),
            **{name: _reserved(node, name) / UNIT for name in ("cpus", *declared)},
        },
        cpus_used=usage.cpu,
        memory_used=usage.memory,
        stored=usage.stored,
        spilled=usage.spilled,
        store_budget=usage.store_budget,
        history={name: list(samples) for name, samples in node.history.items()},
        holdings=[
            _holding(node, holder, grants[holder], list(inside[holder])[:4])
            for holder in heapq.nsmallest(HOLDINGS, grants, key=rank)
        ],
        loss_reason="" if node.alive else _cut(node.leave_reason, SENTENCE),
        more_holdings=max(0, len(grants) - HOLDINGS),
    )


def _holding(node: Node, holder: _Holder, grants: list[Grant], inside: list[str]) -> views.Holding:
    slots: Counter[int] = Counter()
    gpus: defaultdict[int, list[int]] = defaultdict(list)
    for grant in grants:
        for slot, share in grant.slots:
            slots[slot] += share
        for index, share in grant.gpus:
            gpus[index].append(share)
    cores = node.spec.cores
    return views.Holding(
        name=_cut(holder.name),
        kind=holder.kind,
        count=len(grants),
        mine=holder.mine,
        lent=holder.lent,
        cpus=sum(grant.cpus for grant in grants) / UNIT,
        cores=_cut(show_ids(cores[slot % len(cores)] for slot in slots)),
        slots=[(slot, slots[slot] / UNIT) for slot in sorted(slots)[:SLOTS]],
        gpus={index: (sum(shares) / UNIT, len(shares)) for index, shares in gpus.items()},
        inside=inside,
    )


def _is_mine(thing: Actor | Group | Task, asker: Process) -> bool:
    """A detached actor that the asker has taken up counts too."""
    return thing.definition.owner is asker.owner or (isinstance(thing, Actor) and thing.id in asker.holds)


_Running = dict[TaskSummary, list[Lease]]


def _running(state: SchedulerState) -> _Running:
    """For each summary, the lease of every task of it that runs. It is most of a large snapshot's cost."""
    found: _Running = defaultdict(list)
    for sched_class in state.sched_classes.values():
        at_once = sched_class.request.concurrency or 1
        for lease in sched_class.leases:
            tasks = lease.tasks
            for task in tasks.values() if len(tasks) <= at_once else islice(tasks.values(), at_once):
                if task.state is SENT:
                    found[task.definition.summary].append(lease)
    return found


def _is_listed(summary: TaskSummary) -> bool:
    if summary.latest is None:
        return False
    if summary.kind == "call" and not summary.name.endswith(f".{summary.latest.definition.task_spec.method}"):
        return bool(summary.unsettled or summary.failed)  # Our own chores in a workspace, such as a fetch.
    # Actors and groups have rows of their own, unless they could not be made.
    return summary.kind in ("task", "cell", "call") or bool(summary.failed and not summary.unsettled)


def _choose_work(summaries: list[TaskSummary], running: _Running) -> list[TaskSummary]:
    """What is unfinished, newest first, and then the last few that finished."""

    def age(summary: TaskSummary) -> int:
        return -int(summary.id.removeprefix(SUMMARY_PREFIX))

    unfinished = (summary for summary in summaries if summary.unsettled)
    active = sorted(heapq.nsmallest(WORK, unfinished, key=lambda t: (t not in running, age(t))), key=age)
    ended = (summary for summary in summaries if not summary.unsettled)
    return active + heapq.nlargest(FINISHED, ended, key=lambda summary: summary.changed)


def _progress(summaries: Sequence[TaskSummary], running: _Running) -> views.Progress:
    busy = sum(len(running.get(summary, ())) for summary in summaries)
    return views.Progress(
        waiting=sum(summary.unsettled for summary in summaries) - busy,
        running=busy,
        done=sum(summary.done for summary in summaries),
        failed=sum(summary.failed for summary in summaries),
        cancelled=sum(summary.cancelled for summary in summaries),
    )


def _work(state: SchedulerState, asker: Process, summary: TaskSummary, running: _Running) -> views.WorkView:
    progress, leases, latest = _progress([summary], running), running.get(summary, []), summary.latest
    assert latest
    seconds = None
    if progress.total == 1 and leases:
        seconds = state.now - leases[0].start_of(latest)
    elif progress.total == 1 and latest.lease and (progress.done or latest.seconds) and not progress.waiting:
        leases, seconds = [latest.lease], latest.seconds
    waiter = _first_waiter(state, summary, leases) if progress.waiting else None
    failure = summary.failure
    return views.WorkView(
        id=summary.id,
        name=_cut(summary.name),
        kind=summary.kind,
        origin=_cut(summary.origin),
        progress=progress,
        place=_cut(place_of(leases[0])) if len(leases) == 1 else _spread(lease.node for lease in leases),
        seconds=seconds,
        why=_story(state, asker, waiter) if waiter else None,
        failure=failure if len(failure) <= TRACEBACK else _without_middle(failure),
        recomputed=summary.recomputed,
    )


def _without_middle(traceback: str) -> str:
    """The end names the error, unless its message is long; then the start does."""
    return f"{traceback[: TRACEBACK // 2]}\n…\n{traceback[-TRACEBACK // 2 :]}"


def _spread(nodes: Iterable[Node]) -> str:
    distinct = set(nodes)
    if len(distinct) > 2:
        return plural(len(distinct), "node")
    return listed(_cut(node.name) for node in sorted(distinct, key=_by_name))


def _story(state: SchedulerState, asker: Process, waiter: Task | Actor | Group) -> views.Story:
    story = Explainer(state, asker).story_of(waiter)
    handles = {actor: _cut(who) for actor, who in islice(story.handles.items(), 4)}
    # The story of whatever waits begins with its label. A row may show only part of a long name.
    name_fits = len(waiter.definition.task_spec.name) <= NAME
    subject_length = len(label(waiter.definition)) if name_fits else 0
    text = _cut(story.text, SENTENCE)
    return replace(story, text=text, place="", handles=handles, subject_length=subject_length)


def _first_waiter(state: SchedulerState, summary: TaskSummary, leases: list[Lease]) -> Task | None:
    """Where waiting tasks are likeliest, but never through a whole queue."""

    def candidates(latest: Task) -> Iterator[Task]:
        yield from islice(latest.definition.sched_class.queue, 200) if latest.definition.sched_class else ()
        yield latest
        for lease in leases[:50]:
            yield from islice(lease.tasks.values(), 2)
        yield from islice(state.tasks.values(), 5000)

    assert summary.latest
    ours = (task for task in candidates(summary.latest) if task.definition.summary is summary)
    return next((task for task in ours if task.state not in ENDED and not is_running(task)), None)


def _resident(state: SchedulerState, asker: Process, thing: Actor | Group) -> views.Resident:
    task_spec = thing.definition.task_spec
    seconds = None
    if isinstance(thing, Actor):
        info, lease = listings.actor_info(thing), thing.lease
        queued, restarts, has_story = info.queued, info.restarts, lease is None
        if thing.state is ActorState.DEAD:
            lease, seconds, has_story = thing.last_lease, thing.ended - thing.started, True
        place = place_of(lease) if lease else ""
    else:
        queued, restarts, has_story = 0, 0, thing.state is GroupState.WAITING
        place = "" if has_story else _spread(bundle.node for bundle, _ in thing.bundles)
    return views.Resident(
        id=thing.id,
        name=task_spec.name,  # Whole, as a workspace is closed by its name.
        kind=task_spec.kind,
        origin=_cut(task_spec.origin),
        state=Status(thing.state),
        request=_cut(describe(task_spec.request), 200),
        place=_cut(place),
        queued=queued,
        restarts=restarts,
        mine=_is_mine(thing, asker),
        why=_story(state, asker, thing) if has_story else None,
        seconds=seconds,
    )


def _timeline(state: SchedulerState, nodes: list[Node]) -> tuple[views.Timeline, int]:
    """Also says how many workers were left out."""
    rows: dict[tuple[str, int], list[views.Span]] = {}
    for node in nodes:
        for lease in node.leases:
            if lease.pid and (task := lease.current):
                name, kind = _cut(task.definition.task_spec.name), task.definition.task_spec.kind
                rows[node.name, lease.pid] = [
                    views.Span(name, kind, lease.start_of(task), state.now, 1, False, True)
                ]
    names = {node.name for node in nodes}
    past = [each for each in state.busy_spans if each.node in names and each.pid]
    past.sort(key=lambda each: -each.end)
    end = state.now if rows or not past else past[0].end
    start = end - WINDOW
    past = [each for each in past if each.end > start]
    for each in past:
        rows.setdefault((each.node, each.pid), [])

    # A few workers of every node say more than all of the first.
    turns: Counter[str] = Counter()
    ranks = {}
    for worker, spans in rows.items():
        ranks[worker] = not spans, turns[worker[0]]
        turns[worker[0]] += 1
    kept = {worker: rows[worker] for worker in heapq.nsmallest(TIMELINE_ROWS, ranks, key=ranks.__getitem__)}

    # Where records run out, the axis does too: a gap must mean that the worker was idle.
    if len(state.busy_spans) == state.busy_spans.maxlen:
        start = max(start, min(end, *(each.end for each in islice(state.busy_spans, 100))))
    room = SPANS
    for each in past:
        if (each.node, each.pid) in kept:
            room -= _add_earlier(kept[each.node, each.pid], each)
            if not room:
                start = max(start, each.end)
                break
    order = {node.name: number for number, node in enumerate(nodes)}
    workers = sorted(kept, key=lambda worker: (order[worker[0]], worker[1]))
    shown = [views.TimelineRow(_cut(node), pid, kept[node, pid]) for node, pid in workers]
    return views.Timeline(start, end, shown), len(rows) - len(kept)


def _add_earlier(spans: list[views.Span], busy_span: BusySpan) -> bool:
    """Whether it took a span of its own. Spans too short to tell apart on the axis are drawn as one."""
    name, after = _cut(busy_span.summary.name), spans[-1] if spans else None
    looks = name, busy_span.failed, busy_span.cancelled
    alike = after and not after.running and (after.name, after.failed, after.cancelled) == looks
    if after and alike and after.start - busy_span.start < 0.3:
        spans[-1] = replace(
            after, start=min(after.start, busy_span.start), count=after.count + busy_span.count
        )
        return False
    spans.append(
        views.Span(
            name,
            busy_span.summary.kind,
            busy_span.start,
            busy_span.end,
            busy_span.count,
            busy_span.failed,
            running=False,
            cancelled=busy_span.cancelled,
        )
    )
    return True
