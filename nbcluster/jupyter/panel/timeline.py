"""What each worker has lately run."""

from collections.abc import Iterator
from itertools import groupby

from nbcluster.jupyter.panel.colours import Colours
from nbcluster.jupyter.panel.markup import Html, dotted, join, tag
from nbcluster.protocol.amounts import plural, show_duration
from nbcluster.protocol.views import Snapshot, Span

_LENGTHS = (1, 2, 4, 8, 20, 40, 60)
"""Seconds that the axis may cover. Each divides into four round parts."""


def timeline(snapshot: Snapshot, colours: Colours) -> Html:
    view = snapshot.timeline
    spans = [span for row in view.rows for span in row.spans]
    if not spans:
        return tag(".empty", "Work appears here as it runs, one row for each worker.")
    needed = view.end - min(span.start for span in spans)
    known = [length for length in _LENGTHS if length <= view.end - view.start + 0.001]
    length = next((each for each in known if each >= needed), known[-1] if known else view.end - view.start)
    length = max(length, 0.001)
    start = view.end - length
    rows, above = [], ""
    for row in view.rows:
        label = tag(".worker", tag("span", row.node * (row.node != above)), tag("span.dim", str(row.pid)))
        seen = [span for span in reversed(row.spans) if span.end > start]
        blocks = [_block(span, start, length, colours) for span in seen]
        rows.append(tag(".timeline-row", label, tag(".track", blocks, _names(seen, start, length))))
        above = row.node
    marks = [f"\N{MINUS SIGN}{length * quarter / 4:.3g} s" for quarter in (4, 3, 2, 1)]
    marks.append("now" if any(span.running for span in spans) else "last activity")
    axis = tag(".timeline-row", tag(".worker"), tag(".axis", (tag("span", mark) for mark in marks)))
    more = snapshot.more.get("timeline_rows")
    return join([rows, axis, tag(".note", f"Not shown: {plural(more, 'more worker')}.") if more else None])


def _place(since: float, until: float, start: float, length: float) -> str:
    left = 100 * max(0, since - start) / length
    return f"left:{left:.2f}%;width:{max(0, 100 * (until - start) / length - left):.2f}%"


def _names(spans: list[Span], start: float, length: float) -> Iterator[Html]:
    """So that no block is known by its colour alone, each run of one name has it inside, or else after."""
    runs = [list(run) for _, run in groupby(spans, key=lambda span: span.name)]
    limits = [*(run[0].start for run in runs[1:]), start + length]
    for run, limit in zip(runs, limits, strict=False):
        name, since, until = run[0].name, max(start, run[0].start), run[-1].end
        needed = length * (len(name) + 1) / 100  # A letter takes about a hundredth of the track.
        if until - since < min(needed, limit - until):
            since, until = until, limit
        if until - since >= min(needed, length / 20):
            yield tag("span", name, style=_place(since, until, start, length))


def _block(span: Span, start: float, length: float, colours: Colours) -> Html:
    name = span.name + f" \N{MULTIPLICATION SIGN}{span.count:,}" * (span.count > 1)
    failed = ("failed" if span.count == 1 else "some failed") * span.failed
    took = show_duration(span.end - span.start)
    return tag(
        f"i.{colours.of(span.name, span.kind)}{'.broken' * span.failed}{'.dropped' * span.cancelled}",
        style=_place(span.start, span.end, start, length),
        title=dotted(name, took, failed, "cancelled" * span.cancelled, "running" * span.running),
    )
