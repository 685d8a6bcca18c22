"""What an open panel costs: `python -m benchmarks.panel_cost`. It fails if a limit is passed.

A real kernel runs the same work with the panel open and closed by turns, so that drift in the machine
falls on both alike. The browser's own drawing is not counted: it is usually on another machine.
"""

import argparse
import os
import statistics
import tempfile
import time

import psutil

from nbcluster.jupyter.panel import board
from tests.jupyter.panel import scenes
from tests.support.kernel import Kernel
from tests.support.waiting import cluster_processes

_SETUP = """
import time
import nbcluster as nbc
nbc.init(cpus=4, simulate_gpus=2, gpu_ids=[])
nothing, nap = nbc.remote(lambda: None), nbc.remote(time.sleep)

def rate(seconds):
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        count += len(nbc.get([nothing.remote() for _ in range(5000)]))
    return count / (time.perf_counter() - began)

rate(2)
"""
_SWITCH = {True: "display(nbc.panel())", False: "nbc.panel().close()"}


def _seconds(processes):
    """From the scheduler's own count, as `cpu_times` moves in steps of 10 ms."""
    paths = [
        f"/proc/{each.pid}/task/{thread.id}/schedstat" for each in processes for thread in each.threads()
    ]
    if not os.path.exists(paths[0]):
        return sum(sum(each.cpu_times()[:2]) for each in processes)
    total = 0
    for path in paths:
        with open(path) as file:
            total += int(file.read().split()[0])
    return total / 1e9


def _by_turns(kernel, rounds, measure):
    """Pairs of results, open then closed. Which is measured first alternates."""
    pairs = []
    for number in range(rounds):
        results = {}
        for is_open in (True, False) if number % 2 else (False, True):
            kernel.run(_SWITCH[is_open])
            results[is_open] = measure()
        pairs.append((results[True], results[False]))
    return pairs


def _on_a_real_cluster(rounds, seconds):
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(folder)
        try:
            kernel.run(_SETUP)
            rates = _by_turns(kernel, 3 * rounds, lambda: float(kernel.value(f"rate({seconds})")))
            daemons = [each for each in cluster_processes(kernel.pid) if each.ppid() == kernel.pid]
            processes = [psutil.Process(kernel.pid), *daemons]

            def share_of_a_core():
                kernel.run("time.sleep(0.3)")  # A closed panel's thread is gone by then.
                began, before = time.monotonic(), _seconds(processes)
                kernel.run(f"time.sleep({seconds})")
                return (_seconds(processes) - before) / (time.monotonic() - began)

            kernel.run("naps = [nap.options(gpus=0.5).remote(0.5) for _ in range(10_000)]; time.sleep(20)")
            shares = _by_turns(kernel, rounds, share_of_a_core)
        finally:
            kernel.close()
    return [opened - closed for opened, closed in shares], [1 - opened / closed for opened, closed in rates]


def _at_200_nodes(rounds):
    """CPU seconds for one refresh, which happens once a second: the head's part and the drawing together."""
    costs = []
    with scenes.large().adopted() as cluster:
        drawn = board.Board()
        for _ in range(rounds):
            cluster.advance(1)
            began = time.process_time()
            drawn.refresh()
            costs.append(time.process_time() - began)
        drawn.close()
    return costs


def measure(rounds=6, seconds=4.0):
    """Each figure's samples and its limit, as fractions."""
    shares, slowdowns = _on_a_real_cluster(rounds, seconds)
    return {
        "Of a core: kernel, head and node, while tasks run": (shares, 0.03),
        "Of a core: 200 scripted nodes, 100,000 tasks": (_at_200_nodes(5 * rounds), 0.03),
        "Of the no-op tasks done in a second": (slowdowns, 0.05),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6, choices=range(2, 100), metavar="N")
    parser.add_argument("--seconds", type=float, default=4.0, help="the length of one measurement")
    figures = measure(**vars(parser.parse_args()))
    print(f"{'An open panel costs':50} {'median':>7} {'quartiles':>16} {'samples':>8} {'limit':>6}")
    for name, (samples, limit) in figures.items():
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        print(f"{name:50} {median:7.1%} {f'{low:.1%} to {high:.1%}':>16} {len(samples):8} {limit:6.0%}")
    return int(any(statistics.median(samples) > limit for samples, limit in figures.values()))


if __name__ == "__main__":
    raise SystemExit(main())
