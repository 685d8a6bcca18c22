"""One standing head with many real nodes, all on this machine."""

import statistics
import time

import psutil

from benchmarks.sampling import check, cpu_seconds
from benchmarks.scale import Finding
from tests.support.lab import NBCLUSTER, new_lab

NODES, TASKS, ROUNDS, IDLE_SECONDS = 100, 20_000, 3, 6
MEMORY = NODES * 90e6
"""For each node and its workers."""

WORK = """
@nbc.remote
def increment(number):
    return number + 1, os.getpid()

@nbc.remote
def occupy(seconds):
    time.sleep(seconds)
    return nbc.context().node
"""


def missing():
    return f"{MEMORY / 1e9:.0f} GB of free memory" if psutil.virtual_memory().available < MEMORY else ""


def _spent(head, act, *arguments):
    """The seconds that it takes, and the head's seconds of CPU meanwhile."""
    before, began = cpu_seconds(head), time.perf_counter()
    act(*arguments)
    return time.perf_counter() - began, cpu_seconds(head) - before


def _join(lab, kernel):
    nodes = [lab.start(*NBCLUSTER, "node", "lab", "--name", f"n{n}", "--cpus", "1") for n in range(NODES)]
    deadline = time.monotonic() + 300
    # Their own output is read, as asking the head would add to its work.
    for node in nodes:
        while "has joined" not in node.printed():
            if node.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"A node did not join: {node.printed()}")
            time.sleep(0.05)
    _check_all_are_there(kernel)


def _check_all_are_there(kernel):
    check(kernel.get("sum(node.alive for node in nbc.nodes())"), NODES)


def _burst(head, kernel):
    """Also counts the workers that took part."""
    code = f"results = nbc.get([increment.remote(number) for number in range({TASKS})])"
    seconds, cpu = _spent(head, kernel.run, code, 300)
    check(kernel.get("[result for result, _ in results]"), list(range(1, TASKS + 1)))
    return seconds, cpu, kernel.get("len({pid for _, pid in results})")


def measure():
    with new_lab() as lab:
        head = lab.head(on=lab.here)
        kernel = lab.notebook(connect=lab.file)
        seconds, cpu = _spent(head, _join, lab, kernel)
        yield Finding(f"Starting {NODES} nodes, until all have joined", f"{seconds:.1f} s")
        yield Finding("The head's CPU meanwhile", f"{cpu:.2f} s")

        kernel.run(WORK)
        kernel.wait(f"len(set(nbc.get([occupy.remote(2) for _ in range({NODES})]))) == {NODES}", 300)
        _burst(head, kernel)
        bursts = [_burst(head, kernel) for _ in range(ROUNDS)]
        seconds, cpu, workers = map(statistics.median, zip(*bursts, strict=True))
        yield Finding(f"{TASKS:,} trivial tasks", f"{TASKS / seconds:,.0f} a second, on {workers} workers")
        yield Finding(
            "The head's CPU under that load",
            f"{cpu / seconds:.0%} of a core, {1e6 * cpu / TASKS:.0f} µs a task",
        )

        time.sleep(2)
        seconds, cpu = _spent(head, time.sleep, IDLE_SECONDS)
        _check_all_are_there(kernel)
        yield Finding("The head's CPU when idle", f"{cpu / seconds:.1%} of a core")
