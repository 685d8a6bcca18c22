"""How cost grows with size. Each measurement yields findings, and compares nbcluster only with itself."""

import gc
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

import psutil

import nbcluster as nbc
from benchmarks import simulated
from benchmarks.sampling import check, timed
from tests.support.kernel import Kernel
from tests.support.waiting import until


class Finding(NamedTuple):
    what: str
    figure: str
    target: str = ""
    holds: bool | None = None


def process_of(parent, module):
    return next(child for child in psutil.Process(parent).children() if module in " ".join(child.cmdline()))


@contextmanager
def cluster(**options):
    nbc.init(cpus=2, **options)
    try:
        yield
    finally:
        nbc.shutdown()


def _through_a_queue(count):
    """Seconds and bytes of the head's memory a task. None runs until all are queued."""
    with cluster():
        increment = nbc.remote(lambda number: number + 1)
        nbc.get([increment.remote(number) for number in range(1000)])
        head = process_of(None, "nbcluster.head")
        every_cpu = nbc.placement_group([{"cpus": 2}])
        every_cpu.wait()
        before, began = head.memory_info().rss, time.perf_counter()
        refs = [increment.remote(number) for number in range(count)]
        nbc.resources()  # The head answers in order, so it has them all now.
        memory = head.memory_info().rss - before
        check(refs[0].done(), False)
        every_cpu.remove()
        results = nbc.get(refs)
        seconds = time.perf_counter() - began
        check(results, list(range(1, count + 1)))
    return seconds / count, memory / count


def queue():
    small = statistics.median(_through_a_queue(100_000)[0] for _ in range(3))
    large, memory = _through_a_queue(1_000_000)
    yield Finding(
        "Time a task, 1,000,000 queued against 100,000",
        f"{large * 1e6:.1f} µs against {small * 1e6:.1f} µs: {large / small:.2f}x",
        "at most 1.5x",
        large <= 1.5 * small,
    )
    yield Finding("Head memory a queued task", f"{memory:.0f} bytes", "under 1,000", memory < 1000)


def scheduler():
    small = statistics.median(simulated.seconds_an_event(20) for _ in range(5))
    gc.collect()
    large = simulated.seconds_an_event(2000)
    yield Finding(
        "Scheduler time an event, 2,000 nodes and 40,000 actors against 20 and 400",
        f"{large * 1e6:.1f} µs against {small * 1e6:.1f} µs: {large / small:.2f}x",
        "at most 3x",
        large <= 3 * small,
    )


def large_value():
    import numpy

    what, count = "One 5 GB array: put, sum in a task, get back", 625_000_000
    if psutil.virtual_memory().available < 12e9:
        yield Finding(what, "not run, as it needs 12 GB of free memory")
        return
    array = numpy.arange(count)

    def travel():
        stored = nbc.put(array)
        return nbc.remote(lambda it: int(it.sum())).remote(stored).result(), int(stored.result()[-1])

    with cluster(store_memory="6GB"):
        seconds = timed(travel, (count * (count - 1) // 2, count - 1))
    yield Finding(what, f"{seconds:.1f} s", "right result", True)


_TASKS = """
for start in range(0, {}, 10_000):
    numbers = range(start, start + 10_000)
    assert nbc.get([increment.remote(n) for n in numbers]) == [n + 1 for n in numbers]
"""


def _growth(what, kernel, work):
    """`work(tenths)` does that part of the job. Two tenths come first, to fill every bounded cache."""
    processes = {
        "kernel": psutil.Process(kernel.pid),
        "head": process_of(kernel.pid, "nbcluster.head"),
        "node": process_of(kernel.pid, "nbcluster.node"),
    }

    def footprints():
        until(lambda: kernel.value("nbc.resources().free == nbc.resources().total") == "True")
        time.sleep(3)  # Surplus workers leave, and take their descriptors with them.
        return [(it.memory_info().rss / 1e6, it.num_fds(), it.num_threads()) for it in processes.values()]

    work(2)
    before = footprints()
    work(10)
    for name, old, new in zip(processes, before, footprints(), strict=True):
        memory, descriptors, threads = (after - first for first, after in zip(old, new, strict=True))
        yield Finding(
            f"Growth of the {name} over {what}",
            f"{memory:+.1f} MB on {old[0]:.0f}, {descriptors:+} descriptors, {threads:+} threads",
            "under 10 MB, none, none",
            memory < 10 and descriptors <= 0 and threads <= 0,
        )


def flat():
    with tempfile.TemporaryDirectory() as folder, closing(Kernel(folder)) as kernel:

        def tasks(tenths):
            kernel.run(_TASKS.format(100_000 * tenths), timeout=900)

        def cells(tenths):
            kernel.run("count = 0")
            for number in range(200 * tenths):
                printed = kernel.run(f"%%remote\ncount += 1\nblock = bytes(300_000)\nprint({number})").stdout
                check(printed, f"{number}\n")
            check(kernel.value("count"), str(200 * tenths))

        kernel.run("%load_ext nbcluster\nimport nbcluster as nbc\nnbc.init(cpus=2)")
        kernel.run("increment = nbc.remote(lambda number: number + 1)")
        yield from _growth("1,000,000 tasks", kernel, tasks)
        yield from _growth("2,000 cells", kernel, cells)


MEASUREMENTS = {each.__name__: each for each in (queue, scheduler, large_value, flat)}
