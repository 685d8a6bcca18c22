"""The top of the panel: the state of the connection, and the whole cluster in a few figures."""

from nbcluster.jupyter.panel.markup import Html, badge, dotted, join, percent, sentences, tag
from nbcluster.jupyter.panel.reading import Reading
from nbcluster.protocol.amounts import plural, show_size
from nbcluster.protocol.views import Snapshot


def number(amount: float) -> str:
    return f"{round(amount, 2):,.10g}"


def title(reading: Reading, notice: str) -> Html:
    snapshot = reading.snapshot
    size = plural(snapshot.node_count, "node") if snapshot else ""
    message = reading.message or notice
    return join(
        [
            tag(".title", tag("b", reading.title), tag("span.dim", size), badge(reading.state)),
            message and tag(".banner", sentences(message), role="status"),
        ]
    )


def figures(snapshot: Snapshot) -> Html:
    total, free, progress = snapshot.resources.total, snapshot.resources.free, snapshot.progress
    taken = {name: total[name] - free[name] for name in total}
    tiles = []
    if total["gpus"]:
        note = dotted(f"{number(free['gpus'])} free", "simulated" * snapshot.simulated)
        tiles.append(_figure("GPUs", taken["gpus"], total["gpus"], None, note))
    if total["cpus"]:
        note = f"{snapshot.cpus_used:,.{int(snapshot.cpus_used < 100)}f} in use"
        tiles.append(_figure("CPUs", taken["cpus"], total["cpus"], snapshot.cpus_used, note))
        tiles.append(
            tag(
                ".figure",
                tag(".label", "Memory in use"),
                tag(".amount", tag("b", size(snapshot.memory_used)), f" of {show_size(total['memory'])}"),
                bar(total["memory"], taken["memory"], snapshot.memory_used),
                tag(".dim", f"{show_size(taken['memory']) if taken['memory'] else 'none'} reserved"),
            )
        )
    ended = dotted(f"{progress.done:,} done", f"{progress.failed:,} failed" * bool(progress.failed))
    tiles.append(
        tag(
            ".figure",
            tag(".label", "Your work"),
            tag(".amount", tag("b", f"{progress.running:,}"), " running"),
            tag(".queue", f"{progress.waiting:,} waiting"),
            tag(".dim", ended),
        )
    )
    return tag(".figures", tiles)


def _figure(label: str, reserved: float, total: float, used: float | None, note: str) -> Html:
    return tag(
        ".figure",
        tag(".label", f"{label} reserved"),
        tag(".amount", tag("b", number(reserved)), f" of {number(total)}"),
        bar(total, reserved, round(used or 0, 1)),
        tag(".dim", note),
    )


def size(amount: float) -> str:
    """A measured size, without the last digit, which never stands still."""
    return show_size(float(f"{amount:.2g}") if amount < 1e10 else amount) if amount else "0"


def bar(total: float, reserved: float, used: float, others: float = 0) -> Html:
    """What is reserved is a band, and what is really used a line inside it."""
    parts = (("i.reserved", reserved), ("i.used", used), ("i.others", others))
    return tag(".bar", (tag(part, style=f"width:{percent(n, total)}") for part, n in parts if n))
