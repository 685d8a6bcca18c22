"""Taking repeated timings of work whose result is checked."""

import time

PATIENCE = 3.0
"""Seconds after which a row stops repeating, once it has its least number of samples."""
LIMIT = 7.0
"""Seconds after which it stops even if it has not."""


class WrongResult(Exception):
    pass


def check(got, expected):
    if got != expected:
        raise WrongResult(f"got {got!r:.200}, expected {expected!r:.200}")


def timed(work, expected):
    began = time.perf_counter()
    got = work()
    seconds = time.perf_counter() - began
    check(got, expected)
    return seconds


def cpu_seconds(*processes):
    # Each process's own clock, as `clock_getcpuclockid` numbers it. `cpu_times` moves in steps of 10 ms.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def repeat(sample, least=3, most=15):
    """`sample(number)` gives one figure. A fast system gets more samples in the same time."""
    samples, began = [], time.monotonic()
    while len(samples) < most and time.monotonic() - began < (LIMIT if len(samples) < least else PATIENCE):
        samples.append(sample(len(samples)))
    return samples
