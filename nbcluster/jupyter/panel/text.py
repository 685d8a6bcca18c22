"""The panel as text, for terminals and saved notebooks.

It leaves out measured use, durations and process ids, so that nbval can compare it between runs.
"""

from collections.abc import Iterator

from nbcluster.api import session
from nbcluster.jupyter.panel import work
from nbcluster.jupyter.panel.failures import error_line
from nbcluster.jupyter.panel.header import number
from nbcluster.jupyter.panel.markup import printable
from nbcluster.jupyter.panel.reading import Reading
from nbcluster.protocol.amounts import plural, show_ids
from nbcluster.protocol.states import NodeState, Status
from nbcluster.protocol.views import NodeView, Snapshot


def describe(reading: Reading) -> str:
    snapshot = reading.snapshot
    if snapshot is None:
        return reading.message
    total, free = snapshot.resources.total, snapshot.resources.free
    reserved = f"{number(total['cpus'] - free['cpus'])} of {number(total['cpus'])} CPUs"
    if total["gpus"]:
        kind = "simulated GPUs" if snapshot.simulated else "GPUs"
        reserved += f" and {number(total['gpus'] - free['gpus'])} of {number(total['gpus'])} {kind}"
    lines = [f"{reading.title}: {plural(snapshot.node_count, 'node')}, {reserved} reserved"]
    lines += (line for view in snapshot.nodes for line in _node(view))
    if count := snapshot.more.get("nodes"):
        lines.append(f"  and {plural(count, 'more node')}")
    lines += (f"  pool {name}: {status}" for name, status in snapshot.pools.items() if status)
    lines += ["Work:", *_work(snapshot)] if work.has_rows(snapshot) else ["Nothing has run yet."]
    return "\n".join(printable(line).replace("\n", " ") for line in lines)


def _node(view: NodeView) -> Iterator[str]:
    info = view.info
    if not info.alive:
        yield f"  {info.name}: {info.state}"
        return
    state = "" if info.state == NodeState.READY else f" ({info.state})"
    yield f"  {info.name}{state}: {number(view.reserved['cpus'])} of {number(info.cpus)} CPUs reserved"
    pretend = "simulated " * any(gpu.simulated for gpu in info.gpus)
    for gpu in info.gpus:
        shares = ((each, each.gpus[gpu.index][0]) for each in view.holdings if gpu.index in each.gpus)
        holders = [f"{each.kind} {each.name}" + f" ({share:g})" * (share < 1) for each, share in shares]
        if gpu.reserved:
            yield f"    {pretend}GPU {gpu.index}: {', '.join(holders) or 'other work'}"
    if free := [gpu.index for gpu in info.gpus if not gpu.reserved]:
        yield f"    {pretend}GPU {show_ids(free)}: free"


def _work(snapshot: Snapshot) -> Iterator[str]:
    for view in snapshot.work:
        if view.progress.total != 1:
            standing = ", ".join(work.counts(view.progress))
        elif (state := work.state_of(view.progress)) is Status.RUNNING:
            standing = f"{state} on {view.place}"
        else:
            standing = state
        yield f"  {view.kind} {view.name}: {standing}"
        if view.why:
            yield f"    {session.frontend.tell(view.why)}"
        if view.failure:
            yield f"    {error_line(view.failure)}"
    for each in (*snapshot.residents, *snapshot.ended):
        yield f"  {each.kind} {each.name}: {each.state}" + f" on {each.place}" * bool(each.place)
        if each.why:
            yield f"    {session.frontend.tell(each.why)}"
    if count := snapshot.more.get("work", 0) + snapshot.more.get("residents", 0):
        yield f"  and {count:,} more"
