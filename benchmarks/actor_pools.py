"""A pool of actors, for one system: `python -m benchmarks.actor_pools SYSTEM OUTPUT`."""

import importlib
import json
import random
import sys
import time

from benchmarks.sampling import check, repeat, timed
from benchmarks.workloads import WORKERS

ITEMS, UNEVEN_ITEMS = 4000, 400


class Worker:
    def increment(self, number):
        return number + 1

    def spin(self, seconds):
        began = time.perf_counter()
        while time.perf_counter() < began + seconds:
            pass
        return time.perf_counter() - began


def measure(map_over):
    """`map_over(method, items)` gives the results in order."""

    def rate(_):
        return ITEMS / timed(lambda: map_over("increment", range(ITEMS)), list(range(1, ITEMS + 1)))

    def busy(seed):
        generator = random.Random(seed)
        lengths = [generator.expovariate(1 / 0.02) for _ in range(UNEVEN_ITEMS)]
        began = time.perf_counter()
        spent = map_over("spin", lengths)
        seconds = time.perf_counter() - began
        check([took >= length for took, length in zip(spent, lengths, strict=True)], [True] * UNEVEN_ITEMS)
        return 100 * sum(lengths) / (WORKERS * seconds)

    map_over("spin", [0.05] * 20)
    return {"rate": repeat(rate), "busy": [busy(seed) for seed in range(2)]}


if __name__ == "__main__":
    system = importlib.import_module(f"benchmarks.systems.{sys.argv[1]}")
    system.start(WORKERS)
    try:
        samples = measure(system.actor_pool(Worker, WORKERS))
    finally:
        system.stop()
    with open(sys.argv[2], "w") as output:
        json.dump(samples, output)
