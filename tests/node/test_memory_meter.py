"""Counting the memory of real process trees."""

import subprocess
import sys
import threading

import pytest

from nbcluster import system
from nbcluster.node.memory_meter import MemoryMeter
from tests.support.waiting import until

MB = 10**6
FORKS = """
import os, sys
held = bytearray(b"x") * 100_000_000
for number in range(3):
    if not os.fork():
        if number == 0:
            held[::4096] = bytes(len(held[::4096]))
            print(flush=True)
        os._exit(len(sys.stdin.read()))
sys.stdin.read()
for _ in range(3):
    os.wait()
"""


@pytest.fixture
def tree():
    """Four processes with 100 MB each, of which one has made its own copy."""
    with subprocess.Popen(
        [sys.executable, "-c", FORKS], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as root:
        root.stdout.readline()
        until(lambda: len(system.descendants(root.pid)) == 3)
        yield [root.pid, *system.descendants(root.pid)]


@pytest.fixture
def meter():
    meter = MemoryMeter()
    yield meter
    meter.close()
    until(lambda: all(thread.name != "nbcluster-memory" for thread in threading.enumerate()))


@pytest.mark.parametrize("has_rollup", [True, False])
def test_the_count_rises_to_the_truth_and_never_passes_it(tree, meter, monkeypatch, has_rollup):
    if not has_rollup:
        figures = system._memory_figures
        monkeypatch.setattr(
            system,
            "_memory_figures",
            lambda pid, name, *names: figures(pid, name.replace("rollup", "no"), *names),
        )
    counts = []
    until(lambda: counts.append(meter.read(tree)) or counts[-1] > 200 * MB)
    assert min(counts) > 100 * MB and max(counts) < 230 * MB


def test_a_look_never_waits_for_a_walk_and_a_lone_process_needs_none(tree, meter, monkeypatch):
    walked, may_end = [], threading.Event()
    monkeypatch.setattr(
        system, "memory_charged_to_others", lambda pid: walked.append(pid) or may_end.wait() * 0
    )
    assert meter.read(tree[:1]) > 100 * MB and not walked
    meter.read(tree)
    until(lambda: walked)
    assert meter.read(tree) < 130 * MB
    may_end.set()
    until(lambda: meter.read(tree) > 400 * MB)
    assert tree[0] not in walked  # Its children shared nothing with it.
