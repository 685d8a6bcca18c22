"""What a cell's variables cost, in units of one `pickle.loads(pickle.dumps(value))` in the same kernel."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.sampling import check
from benchmarks.scale import Finding
from benchmarks.workloads import WORKERS
from tests.support.kernel import Kernel

START = f"""
%load_ext nbcluster
import gc, pickle, time, types
import nbcluster as nbc, networkx as nx, pandas as pd
nbc.init(cpus={WORKERS})
def round_trip(value):
    began = time.perf_counter()
    copy = pickle.loads(pickle.dumps(value))
    return time.perf_counter() - began
"""
PLACES = {"plain": "%%remote\n", "workspace": "%%remote -w bench\n"}


class Value(NamedTuple):
    title: str
    count: int
    make: str
    """An expression of `n`, the number of items."""
    item: str
    """Something in `v` that can be assigned."""
    repeats: int = 3


VALUES = {
    "dicts": Value(
        "200,000 small dicts",
        200_000,
        "[{'id': i, 'name': f'row {i}', 'score': i / 2} for i in range(n)]",
        "v[7]['name']",
    ),
    "frame": Value(
        "A DataFrame of 2,000,000 strings",
        2_000_000,
        "pd.DataFrame({'text': pd.Series([f'text {i}' for i in range(n)], dtype=object)})",
        "v.iloc[7, 0]",
    ),
    "graph": Value(
        "A networkx graph of 50,000 nodes", 50_000, "nx.circulant_graph(n, [1, 2])", "v.nodes[7]['label']"
    ),
    "strings": Value("A list of 2,000,000 strings", 2_000_000, "[f'text {i}' for i in range(n)]", "v[7]"),
    "tuple": Value(
        "250 objects that share a 20,000-item tuple",
        250,
        "(lambda words: [types.SimpleNamespace(name=i, words=words) for i in range(n)])"
        "(tuple(f'word {i}' for i in range(n * 80)))",
        "v[7].name",
        repeats=25,
    ),
}
STEPS = {
    "first": ("First read", 2.5),
    "again": ("Unchanged", 1),
    "edited": ("Changed here", 3),
    "edits": ("Changed there", 3),
    "made": ("Made there", 2),
}
MOST_GROWTH, MOST_MEMORY = 12, 3


@contextmanager
def _kernel():
    with tempfile.TemporaryDirectory() as folder, closing(Kernel(folder)) as kernel:
        kernel.run(START)
        for header in PLACES.values():
            kernel.run(f"{header}import networkx, pandas")
        yield kernel
        kernel.attempt("nbc.shutdown(discard=True)")


def _seconds(kernel, *cells):
    began = time.perf_counter()
    for code in cells:
        kernel.run(code)
    return time.perf_counter() - began


def _one_pass(kernel, header, value, count):
    """Seconds for each step, less those of a cell that has no variables, and for the unit."""
    read = f"{header}size = len(v)"
    kernel.run(f"v = None\nn = {count}\nv = {value.make}\ngc.collect();")
    unit = float(kernel.value("round_trip(v)"))
    empty = statistics.median(_seconds(kernel, f"{header}size = 0") for _ in range(5))
    seconds = {"first": _seconds(kernel, read), "again": _seconds(kernel, read)}
    check(kernel.value("size"), str(count))
    kernel.run(f"{value.item} = 'here'")
    seconds["edited"] = _seconds(kernel, f"{header}seen = {value.item}")
    seconds["edits"] = _seconds(kernel, f"{header}{value.item} = 'there'")
    check(kernel.value(f"seen, {value.item}"), "('here', 'there')")
    kernel.run("v = None\ngc.collect();")
    kernel.run(f"{header}size = 0")
    making = f"{header}began = time.perf_counter()\nv = {value.make}\nmaking = time.perf_counter() - began"
    seconds["made"] = _seconds(kernel, making, "size = len(v)") - _seconds(kernel, "size = len(v)")
    seconds["made"] -= float(kernel.value("making"))
    check(kernel.value("size"), str(count))
    return {step: each - empty for step, each in seconds.items()} | {"unit": unit, "empty": empty}


def _medians(kernel, header, value, count):
    samples = defaultdict(list)
    for _ in range(value.repeats):
        for step, seconds in _one_pass(kernel, header, value, count).items():
            samples[step].append(seconds)
    return {step: statistics.median(each) for step, each in samples.items()}


def _kilobytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def _peak_memory(header, value):
    """The kernel's growth through a first read and a re-run, the value included, over the value's size."""
    with _kernel() as kernel:
        before = _kilobytes(kernel.pid, "VmRSS")
        kernel.run(f"n = {value.count}\nv = {value.make}")
        size = _kilobytes(kernel.pid, "VmRSS") - before
        Path(f"/proc/{kernel.pid}/clear_refs").write_text("5")  # This resets the peak.
        _seconds(kernel, *[f"{header}size = len(v)"] * 2)
        return (_kilobytes(kernel.pid, "VmHWM") - before) / size


def measure(names):
    """The rows of the table of costs, and the findings on growth and memory."""
    rows, findings = [], []
    for value in map(VALUES.get, names):
        print(f"Measuring {value.title}", file=sys.stderr)
        growths = []
        with _kernel() as kernel:
            for place, header in PLACES.items():
                full = _medians(kernel, header, value, value.count)
                rows.append((value.title, place, full))
                tenth = _medians(kernel, header, value, value.count // 10)
                totals = [sum(each[step] + each["empty"] for step in STEPS) for each in (full, tenth)]
                growths.append(totals[0] / totals[1])
        findings.append(_finding(f"{value.title}: time against a tenth of it", growths, MOST_GROWTH))
        if value.count >= 10_000:  # A smaller value is lost in the kernel's own memory.
            peaks = [_peak_memory(header, value) for header in PLACES.values()]
            findings.append(_finding(f"{value.title}: peak memory against its own", peaks, MOST_MEMORY))
    return rows, findings


def _finding(what, ratios, most):
    figure = ", ".join(f"{ratio:.1f}x {place}" for ratio, place in zip(ratios, PLACES, strict=True))
    return Finding(what, figure, f"at most {most}x", max(ratios) <= most)


def holds(seconds):
    return all(seconds[step] / seconds["unit"] <= most for step, (_, most) in STEPS.items())
