"""Streams and recovery beside Ray; unread results, distinct requests and draining against their bounds."""

import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import nbcluster as nbc
from benchmarks import recovery as chain
from benchmarks.sampling import check, timed
from benchmarks.scale import Finding, cluster, process_of
from benchmarks.table import SYSTEMS, TURNS, US, in_new_process
from benchmarks.workloads import ITEMS
from nbcluster.scheduler.lifecycle.small_values import HEAD_BUDGET, PROCESS_BUDGET
from tests.support.kernel import Kernel
from tests.support.lab import new_lab

RESULTS, RESULT_SIZE = 100_000, 200_000
BUDGETS = {"head": 2 * HEAD_BUDGET, "caller": 2 * PROCESS_BUDGET}
"""For the values that each keeps, and as much again for messages that are under way."""
BOOKKEEPING = 1000
"""Bytes for each Ref, whatever its value."""
DRAINED, DRAINED_SIZE = 1000, 300_000


def by_turns(systems, module, *rows):
    """`{row: {system: median}}`, for those of the systems that these rows compare."""
    samples = defaultdict(lambda: defaultdict(list))
    for _, system in itertools.product(range(TURNS), [each for each in (US, "ray") if each in systems]):
        for row, figures in in_new_process(module, system, rows).items():
            samples[row][system] += figures
    return {row: {name: statistics.median(it) for name, it in each.items()} for row, each in samples.items()}


def beside_ray(what, figures, unit, target, holds):
    shown = {system: unit.format(figure) for system, figure in figures.items()}
    if len(shown) == 1:
        return Finding(what, "".join(f"{SYSTEMS[system]}: {text}" for system, text in shown.items()), target)
    ratio = figures[US] / figures["ray"]
    return Finding(what, f"{shown[US]} against Ray's {shown['ray']}: {ratio:.2f}x", target, holds(ratio))


def streams(systems):
    for figures in by_turns(systems, "workloads", "stream").values():
        what = f"Small items a second, in a stream of {ITEMS:,}"
        yield beside_ray(what, figures, "{:,.0f}", "at least 3x", lambda ratio: ratio >= 3)


def recovery(systems):
    what = f"Recovering a chain of {chain.STEPS} tasks"
    if os.geteuid():
        yield Finding(what, "not run, as it needs root")
        return
    starts = {"from_kill": "from the kill", "from_notice": "once the node is listed as lost"}
    for row, figures in by_turns(systems, "recovery").items():
        yield beside_ray(f"{what}, {starts[row]}", figures, "{:.2f} s", "at most 1x", lambda it: it <= 1)


_UNREAD = f"""
refs = [make.remote(number) for number in range({RESULTS})]
nbc.wait(refs, len(refs))
"""
_READ_SOME = (
    f"all(refs[n].result() == n.to_bytes(4, 'big') * {RESULT_SIZE // 4} for n in range(0, len(refs), 97))"
)


def _memory(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def unread(systems):
    what, room = f"{RESULTS:,} unread results of {RESULT_SIZE // 1000} kB", 1.25 * RESULTS * RESULT_SIZE
    if shutil.disk_usage(tempfile.gettempdir()).free < room:
        yield Finding(what, f"not run, as it needs {room / 1e9:.0f} GB in the temporary folder")
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Kernel(folder, {"TMPDIR": folder})) as kernel,
    ):
        kernel.run("import nbcluster as nbc\nnbc.init(cpus=2)")
        kernel.run(f"make = nbc.remote(lambda number: number.to_bytes(4, 'big') * {RESULT_SIZE // 4})")
        kernel.run("make.remote(0).result();")
        pids = {"head": process_of(kernel.pid, "nbcluster.head").pid, "caller": kernel.pid}
        before = {name: _memory(pid, "VmRSS") for name, pid in pids.items()}
        kernel.run(_UNREAD, timeout=1800)
        growth = {name: _memory(pid, "VmHWM") - before[name] for name, pid in pids.items()}
        check(kernel.value(_READ_SOME), "True")
        kernel.run("nbc.shutdown()", timeout=300)
    for name, budget in BUDGETS.items():
        yield Finding(
            f"Peak growth of the {name} with {what}",
            f"{growth[name] / 1e6:.0f} MB",
            f"at most {budget / 1e6:.0f} MB and {BOOKKEEPING // 1000} kB a result",
            growth[name] <= budget + RESULTS * BOOKKEEPING,
        )


def _with_own_limits(count):
    with cluster():
        increment = nbc.remote(lambda number: number + 1)
        nbc.get([increment.remote(number) for number in range(200)])
        return timed(
            lambda: nbc.get([increment.options(time_limit=600 + n).remote(n) for n in range(count)]),
            list(range(1, count + 1)),
        )


def own_limits(systems):
    turns = [(_with_own_limits(2000), _with_own_limits(20_000)) for _ in range(TURNS)]
    small, large = map(statistics.median, zip(*turns, strict=True))
    yield Finding(
        "20,000 tasks that each have their own `time_limit`, against 2,000",
        f"{large:.2f} s against {small:.2f} s: {large / small:.1f}x",
        "at most 12x",
        large <= 12 * small,
    )


def _drained_a_second():
    with new_lab() as lab:
        lab.head()
        lab.node("leaving")
        nbc.connect(lab.file)
        try:
            # With no retries, a value that was not moved cannot be made again.
            make = nbc.remote(lambda number: number.to_bytes(4, "big") * (DRAINED_SIZE // 4), retries=0)
            refs = [make.remote(number) for number in range(DRAINED)]
            nbc.wait(refs, DRAINED)
            lab.node("staying")
            began = time.perf_counter()
            nbc.remove_nodes("leaving")
            seconds = time.perf_counter() - began
            for number, ref in enumerate(refs):
                check(ref.result(), number.to_bytes(4, "big") * (DRAINED_SIZE // 4))
        finally:
            nbc.shutdown()
    return DRAINED / seconds


def drain(systems):
    rate = statistics.median(_drained_a_second() for _ in range(TURNS))
    what = f"Values of {DRAINED_SIZE // 1000} kB moved a second, off a draining node that has {DRAINED:,}"
    yield Finding(what, f"{rate:,.0f}")


MEASUREMENTS = {each.__name__: each for each in (streams, recovery, unread, own_limits, drain)}
BESIDE_RAY = {"streams", "recovery"}
