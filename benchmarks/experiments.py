"""A pool of actors beside Ray's, and what a report costs."""

import statistics
import time

import nbcluster as nbc
from benchmarks import actor_pools
from benchmarks.runtime import beside_ray, by_turns
from benchmarks.sampling import check
from benchmarks.scale import Finding, cluster
from benchmarks.table import SYSTEMS, US

REPORTS = 200_000


def pool(systems):
    found = by_turns(systems, "actor_pools")
    what = f"Items a second through a pool of 2 actors, of {actor_pools.ITEMS:,}"
    yield beside_ray(what, found["rate"], "{:,.0f}", "at least 3x", lambda ratio: ratio >= 3)
    yield Finding(
        "How busy they are on items of 20 ms on average, exponentially distributed",
        ", ".join(f"{SYSTEMS[system]}: {share:.1f}%" for system, share in found["busy"].items()),
        "at least 95%",
        found["busy"][US] >= 95 if US in found["busy"] else None,
    )


def _microseconds_a_report():
    began = time.perf_counter()
    for step in range(REPORTS):
        nbc.report(step=step, loss=0.5, accuracy=0.9)
    return 1e6 * (time.perf_counter() - began) / REPORTS


def reports(systems):
    with cluster():
        task = nbc.remote(_microseconds_a_report)
        for where, run in (
            ("in a task", lambda: task.remote().result()),
            ("locally", _microseconds_a_report),
        ):
            cost = statistics.median(run() for _ in range(3))
            check(nbc.metrics()[-1]["step"], REPORTS - 1)
            yield Finding(f"`nbc.report` of two numbers, {where}", f"{cost:.1f} µs", "under 20 µs", cost < 20)


MEASUREMENTS = {each.__name__: each for each in (pool, reports)}
BESIDE_RAY = {"pool"}
