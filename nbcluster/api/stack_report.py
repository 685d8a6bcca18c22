"""What `nbc.stack` returns: workers with equal stacks together, as text and as HTML."""

import html
import itertools
import linecache
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbcluster.api.own_frames import short_path, users_frames
from nbcluster.protocol.amounts import listed, plural, show_ids
from nbcluster.protocol.stacks import MAIN_THREAD, Frame, Thread, WorkerStacks

_MOST_SECTIONS = 30
_MOST_FRAMES = 60
_HOLDS_GIL = "It is inside compiled code that holds the GIL."
_IDLE = "It is idle."
_NO_FRAMES = "It is in no Python code of yours: it loads inputs, packs results or runs a compiled function."


class Sighting(NamedTuple):
    """One worker, as its node saw it."""

    label: str
    node: str
    pid: int
    is_idle: bool
    stacks: WorkerStacks


class _Line(NamedTuple):
    text: str
    code: str = ""
    is_frame: bool = False
    is_in_a_cell: bool = False
    depth: int = 1


class Stacks:
    """The stacks of running work. Show it, or print it."""

    def __init__(
        self, sightings: list[Sighting], notes: list[str], name_of_cell: Callable[[str], str]
    ) -> None:
        alike: dict[tuple[str, str, tuple[_Line, ...]], list[Sighting]] = {}
        for each in sightings:
            lines = () if each.stacks.problem else tuple(_describe(each, name_of_cell))
            alike.setdefault((each.label, each.stacks.problem, lines), []).append(each)
        # The odd one out of a hung gang is the likeliest cause, so the smallest groups come first.
        ordered = sorted(alike.items(), key=lambda pair: (pair[0][0], len(pair[1])))
        self._sections = [(_heading(group), lines) for (_, _, lines), group in ordered[:_MOST_SECTIONS]]
        self._notes = list(notes)
        if left_out := ordered[_MOST_SECTIONS:]:
            self._notes.append(
                f"Not shown: {plural(len(left_out), 'more stack')}. Name the work to see them."
            )

    def __repr__(self) -> str:
        sections = ["\n".join([heading, *map(_as_text, lines)]) for heading, lines in self._sections]
        return "\n\n".join(filter(None, [*sections, "\n".join(self._notes)]))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        sections = [
            "\n".join([f"<b>{html.escape(heading)}</b>", *map(_as_html, lines)])
            for heading, lines in self._sections
        ]
        text = "\n\n".join(filter(None, [*sections, html.escape("\n".join(self._notes))]))
        # The class keeps MathJax from reading `$` in users' code.
        return f'<pre class="tex2jax_ignore" style="margin:0;white-space:pre-wrap">{text}</pre>'


def _as_text(line: _Line) -> str:
    indent = "  " * line.depth
    return indent + line.text + (f"\n{indent}  {line.code}" if line.code else "")


def _as_html(line: _Line) -> str:
    text = html.escape(_as_text(line))
    if not line.is_frame:
        return f"<i>{text}</i>"
    return text if line.is_in_a_cell else f'<span style="opacity:.7">{text}</span>'


def _heading(group: list[Sighting]) -> str:
    first = group[0]
    who = first.label[:1].upper() + first.label[1:]
    ranks = [each.stacks.rank for each in group if each.stacks.rank is not None]
    if len(ranks) == len(group):
        who += f", {'rank' if len(ranks) == 1 else 'ranks'} {show_ids(ranks)},"
    elif len(group) > 1:
        who += f", {len(group):,} workers,"
    nodes = listed(dict.fromkeys(each.node for each in group))
    pids = f"{'pid' if len(group) == 1 else 'pids'} {listed((str(each.pid) for each in group), most=4)}"
    heading = f"{who} on {nodes} ({pids})"
    return f"{heading} {first.stacks.problem}." if first.stacks.problem else f"{heading}:"


def _describe(sighting: Sighting, name_of_cell: Callable[[str], str]) -> Iterator[_Line]:
    threads: dict[tuple[_Line, ...], list[Thread]] = {}
    for thread in sighting.stacks.threads:
        if lines := tuple(_frame_lines(list(users_frames(thread.frames)), name_of_cell)):
            threads.setdefault(lines, []).append(thread)
    if sighting.is_idle:
        yield _Line(_IDLE)
    elif not threads:
        yield _Line(_NO_FRAMES)
    # Threads start in any order, which must not keep equal workers apart.
    for lines, group in sorted(threads.items(), key=lambda pair: (pair[1][0].name != MAIN_THREAD, pair[0])):
        if len(threads) > 1 or len(group) > 1 or sighting.is_idle:
            yield _Line(_thread_heading(group))
            yield from (line._replace(depth=2) for line in lines)
        else:
            yield from lines
    if sighting.stacks.holds_gil:
        yield _Line(_HOLDS_GIL)


def _thread_heading(group: list[Thread]) -> str:
    first = group[0]
    if len(group) > 1:
        kinds = Counter("asyncio task" if each.is_task else "thread" for each in group)
        return f"In {listed(plural(count, kind) for kind, count in kinds.items())}:"
    if first.is_task:
        return "In an asyncio task:"
    if first.name == MAIN_THREAD:
        return "In the main thread:"
    is_named = first.name and not first.name.startswith("nbcluster")
    return f"In thread {first.name!r}:" if is_named else "In a thread:"


def _frame_lines(frames: list[Frame], name_of_cell: Callable[[str], str]) -> list[_Line]:
    lines = []
    for frame, repeats in itertools.groupby(frames):
        cell = name_of_cell(frame.file)
        place = f"Cell {cell}" if cell else f'File "{short_path(frame.file)}"'
        function = "" if frame.function == "<module>" else f", in {frame.function}"
        count = len(list(repeats))
        times = f" ({count:,} times)" if count > 1 else ""
        code = frame.code or linecache.getline(frame.file, frame.line).strip()
        lines.append(_Line(f"{place}, line {frame.line}{function}{times}", code, True, bool(cell)))
    if len(lines) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        lines[half:-half] = [_Line(f"[{plural(len(lines) - _MOST_FRAMES, 'more frame')}]")]
    return lines
