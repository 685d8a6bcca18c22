"""What is compared with the peers, and by how much nbcluster must lead."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from typing import NamedTuple

from benchmarks import cells

US = "nbcluster"
SYSTEMS = {US: US, "ray": "Ray", "dask": "Dask", "ipyparallel": "ipyparallel"}
TURNS = 3
BY_TURNS = ("start", "round_trip", "tasks", "chain", "actor_round_trip", "actor_calls")
"""Rows that are measured in several processes, by turns, lest a slow minute fall on one system."""


class Row(NamedTuple):
    title: str
    unit: str
    rivals: tuple[str, ...]
    """The best of these is the one to beat."""
    lead: float
    """How many times better than that. With no rivals, the most that the figure may be."""
    over_local: bool = False
    """Whether that limit is on what the figure adds to a local cell's."""

    def advantage(self, ours, theirs):
        better, worse = (ours, theirs) if self.unit.endswith("/s") else (theirs, ours)
        return better / worse if worse else float("inf")


ROWS = {
    "tasks": Row("4,000 trivial tasks", "tasks/s", ("ray",), 25),
    "round_trip": Row("One task's round trip", "ms", ("ray",), 4),
    "chain": Row("A chain of 500 tasks", "steps/s", ("ray",), 10),
    "actor_calls": Row("4,000 calls to one actor", "calls/s", ("ray",), 12),
    "actor_round_trip": Row("One actor call's round trip", "ms", ("ray",), 2.5),
    "put": Row("Put 400 MB, read it in 4 tasks", "ms", ("ray",), 1.2),
    "start": Row("From import to first result", "ms", ("dask",), 2),
    "idle_memory": Row("Idle memory (PSS)", "MB", ("dask",), 4 / 3),
    "idle_cpu": Row("Idle CPU", "% of a core", (), 0.2),
    "cell": Row("A trivial cell", "ms", (), 2, over_local=True),
    "rerun": Row("A cell re-run over 400 MB", "ms", ("ipyparallel",), 8),
}


def measure(systems, rows):
    """`{row: {system: median}}`."""
    samples = {row: defaultdict(list) for row in rows}
    for row, system, figure in cells.measure(systems, rows):
        samples[row][system].append(figure)
    # These come first, as they also leave bytecode and a warm disk cache for the other rows.
    passes = [[row for row in rows if row in BY_TURNS]] * (TURNS - 1)
    passes.append([row for row in rows if row not in cells.ROWS])
    for chosen, system in itertools.product(filter(None, passes), systems):
        print(f"Measuring {SYSTEMS[system]}: {', '.join(chosen)}", file=sys.stderr)
        for row, figures in in_new_process("workloads", system, chosen).items():
            samples[row][system] += figures
    return {
        row: {system: statistics.median(figures) for system, figures in samples[row].items()} for row in rows
    }


def in_new_process(module, system, rows):
    with tempfile.NamedTemporaryFile("r") as output, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", f"benchmarks.{module}", system, output.name, *rows]
        if subprocess.run(command, stdout=log, stderr=log, timeout=900).returncode:
            log.seek(0)
            sys.exit(f"{log.read()[-5000:]}\nThe benchmark of {SYSTEMS[system]} failed.")
        return json.load(output)


def verdict(row, figures):
    """The target in words, our lead in words, and whether it holds: None if a side was not measured."""
    if row.over_local:
        target = f"at most {row.lead:g} over a local cell"
        if US not in figures:
            return target, "", None
        extra = figures[US] - figures[cells.LOCAL]
        return target, f"{extra:.2f} over {figures[cells.LOCAL]:.2f}", extra <= row.lead
    if not row.rivals:
        return f"at most {row.lead:g}", "", figures[US] <= row.lead if US in figures else None
    target = f"{row.lead:.3g}x {' and '.join(SYSTEMS[rival] for rival in row.rivals)}"
    if not {US, *row.rivals} <= set(figures):
        return target, "", None
    lead = min(row.advantage(figures[US], figures[rival]) for rival in row.rivals)
    return target, f"{lead:.2f}x", lead >= row.lead
