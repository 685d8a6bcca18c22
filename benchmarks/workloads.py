"""The rows that need no notebook, for one system, in a process that has imported no other.

Run as `python -m benchmarks.workloads SYSTEM OUTPUT ROW...`. The remote code is thus in `__main__`
and travels by value, as a notebook's does.
"""

import importlib
import json
import sys
import time

from benchmarks.sampling import check, cpu_seconds, repeat, timed

WORKERS = 2
CALLS = 4000
STEPS = 500
ITEMS = 10_000
FLOATS = 50_000_000
WARM_PUTS = 10
"""Untimed rounds of `put`. Ray's store grows in the first few, and then mostly reuses its pages."""
IDLE_SECONDS = 6


def increment(number):
    return number + 1


def count_to(end):
    for number in range(end):  # noqa: UP028 (Ray calls `send`, which a range lacks)
        yield number


def total(array):
    return float(array.sum())


def occupy(seconds):
    import os
    import time

    time.sleep(seconds)
    return os.getpid()


class Counter:
    count = 0

    def add(self, number):
        self.count += number
        return self.count


def start_every_worker(system):
    submit, deadline = system.task(occupy), time.monotonic() + 60
    while len(set(system.get([submit(0.3) for _ in range(WORKERS)]))) < WORKERS:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{WORKERS} workers never ran at once")


def tasks(system):
    submit = system.task(increment)
    system.get([submit(number) for number in range(200)])
    expected = list(range(1, CALLS + 1))
    return repeat(lambda _: CALLS / timed(lambda: system.get([submit(n) for n in range(CALLS)]), expected))


def round_trip(system):
    submit = system.task(increment)
    return repeat(lambda n: 1000 * timed(lambda: system.get([submit(n)]), [n + 1]), 100, 1000)


def chain(system):
    submit = system.task(increment)

    def climb():
        step = 0
        for _ in range(STEPS):
            step = submit(step)
        return system.get([step])

    return repeat(lambda _: STEPS / timed(climb, [STEPS]))


def actor_calls(system):
    add = system.method(Counter, "add")
    check(system.get([add(0)]), [0])

    def sample(number):
        # Sorted, because Dask does not promise to keep an actor's calls in order.
        expected = list(range(number * CALLS + 1, (number + 1) * CALLS + 1))
        return CALLS / timed(lambda: sorted(system.get([add(1) for _ in range(CALLS)])), expected)

    return repeat(sample)


def actor_round_trip(system):
    add = system.method(Counter, "add")
    check(system.get([add(0)]), [0])
    return repeat(lambda n: 1000 * timed(lambda: system.get([add(1)]), [n + 1]), 100, 1000)


def stream(system):
    start = system.task(count_to)

    def read(count):
        return [system.get(ref) for ref in start(count)]

    check(read(200), list(range(200)))
    return repeat(lambda _: ITEMS / timed(lambda: read(ITEMS), list(range(ITEMS))))


def put(system):
    import numpy

    submit = system.task(total)

    def share(array):
        stored = system.put(array)
        return system.get([submit(stored) for _ in range(4)])

    def sample(number):
        array = numpy.full(FLOATS, number + 1.0)
        return 1000 * timed(lambda: share(array), [FLOATS * (number + 1.0)] * 4)

    for number in range(WARM_PUTS):
        sample(number)
    return repeat(lambda number: sample(WARM_PUTS + number), least=5)


def idle():
    """This process counts too: Dask's scheduler lives in it."""
    import psutil

    time.sleep(2)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    processes = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    before = cpu_seconds(*processes)
    time.sleep(IDLE_SECONDS)
    return {
        "idle_cpu": [100 * (cpu_seconds(*processes) - before) / IDLE_SECONDS],
        "idle_memory": [sum(process.memory_full_info().pss for process in processes) / 1e6],
    }


BUSY = {row.__name__: row for row in (round_trip, tasks, chain, actor_round_trip, actor_calls, stream, put)}


def measure(name, rows):
    began = time.perf_counter()
    system = importlib.import_module(f"benchmarks.systems.{name}")
    system.start(WORKERS)
    try:
        check(system.get([system.task(increment)(1)]), [2])
        samples = {"start": [1000 * (time.perf_counter() - began)]}
        if rows - {"start"}:
            start_every_worker(system)
        if rows & {"idle_memory", "idle_cpu"}:
            samples |= idle()
        samples |= {key: row(system) for key, row in BUSY.items() if key in rows}
    finally:
        system.stop()
    return {key: figures for key, figures in samples.items() if key in rows}


if __name__ == "__main__":
    with open(sys.argv[2], "w") as output:
        json.dump(measure(sys.argv[1], set(sys.argv[3:])), output)
