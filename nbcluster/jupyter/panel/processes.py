"""The worker processes with their reasons, and the end of a node's log."""

from nbcluster.jupyter.panel.header import size
from nbcluster.jupyter.panel.markup import Html, badge, join, printable, sentences, tag
from nbcluster.protocol.views import Snapshot

_LOG_LINES, _LOG_WIDTH = 200, 500


def table(snapshot: Snapshot) -> Html:
    if not snapshot.workers:
        return tag(".empty", "No worker process is running.")
    heads = ("Node", "PID", "State", "CPU", "Memory", "Why it exists")
    rows = [tag(".process.dim", (tag("span", head) for head in heads))]
    for each in snapshot.workers:
        cells = each.node, str(each.pid), badge(each.state), f"{each.cpu:.1f}", size(each.memory), each.reason
        rows.append(tag(".process", (tag("span", cell) for cell in cells)))
    note = tag(".note", sentences("`%cluster workers` lists the rest."))
    return join([rows, note if "workers" in snapshot.more or "nodes" in snapshot.more else None])


def log(text: str) -> Html:
    lines = [line[:_LOG_WIDTH] for line in printable(text).splitlines()[-_LOG_LINES:]]
    return tag("pre", "\n".join(lines)) if lines else tag(".empty", "The log is empty.")
