"""The seeded simulation, and proof that it notices a scheduler that is wrong."""

import os
import pickle
import subprocess
import sys
from collections import Counter

import pytest

from nbcluster.scheduler.lifecycle import actors, leases, tasks
from nbcluster.scheduler.policies import placement, worker_limits
from nbcluster.scheduler.state.resources import Grant, ResourceSet
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from tests.scheduler.simulation import Simulation

pytestmark = pytest.mark.slow
KINDS = ("task", "streaming task", "actor", "call", "streaming call", "cell", "workspace")
REPLAY = """
import pickle, sys
from tests.scheduler.head import replay
from tests.scheduler.simulation import budgets
for seed, records in enumerate(pickle.load(sys.stdin.buffer)):
    with budgets(seed):
        print(replay(records).connections.checksum)
"""


def run(seeds):
    seen = Counter()
    for seed in seeds:
        print(f"seed {seed}")
        seen += Simulation(seed).run()
    return seen


@pytest.mark.timeout(600)
def test_random_work_survives_random_faults():
    seen = run(range(200 * int(os.environ.get("FUZZ", 1))))
    features = ["sent ahead", "taken back", "CPUs lent", "a reservation against starvation", "a pool grew"]
    features += ["a value was copied", "a copy failed", "group: strict_pack", "group: strict_spread"]
    features += [f"fault: {fault}" for fault in ("worker", "node", "drain", "busy GPU", "client")]
    features += [f"fault: {fault}" for fault in ("freeze", "head", "snapshot", "full store", "full disk")]
    features += [
        "a stream paused",
        "a stream resumed",
        "an open stream was dropped",
        "an item was made again",
    ]
    features += ["a task went back for a lost input", "a value was read after it was computed again"]
    features += ["a withheld value was fetched", "a chore was done twice", "ObjectLostError"]
    features += [f"ran unheard, and must not run again: {kind}" for kind in KINDS]
    features += ["a result was handed on", "a result was not handed on", "a lease was parked", "fault: job"]
    features += ["a result", "UnschedulableError", "ActorDiedError", "WorkerLostError", "DeadlockError"]
    assert [feature for feature in features if not seen[feature]] == []


def test_the_worker_limit_stops_no_work(monkeypatch):
    monkeypatch.setattr(worker_limits, "WORKER_LIMIT", 1)
    monkeypatch.setattr(worker_limits, "_bound", lambda sched_class, node: 1)
    assert run(range(20))["CPUs lent"]


def test_a_seed_replays_exactly():
    assert Simulation(1).run() == Simulation(1).run()


def test_a_head_that_hashes_strings_differently_replays_the_same_messages():
    heads = []
    for seed in range(20):
        simulation = Simulation(seed)
        simulation.world.head.save()
        simulation.run()
        heads.append(simulation.world.head)
    records, env = pickle.dumps([head.records for head in heads]), {**os.environ, "PYTHONHASHSEED": "1"}
    other = subprocess.run([sys.executable, "-c", REPLAY], input=records, env=env, capture_output=True)
    assert list(map(int, other.stdout.split())) == [head.checksum for head in heads], other.stderr


@pytest.mark.timeout(600)
def test_two_thousand_nodes():
    assert Simulation(2, nodes=2000, notebooks=10).run()["a result"] > 100


def test_it_fails_if_feasibility_is_judged_against_what_is_free(monkeypatch):
    against_totals = placement.is_feasible

    def against_free(state, sched_class):
        wholes = {node: node.whole for node in state.nodes.values()}
        for node in wholes:
            node.whole = node.capacity
        feasible = against_totals(state, sched_class)
        for node, whole in wholes.items():
            node.whole = whole
        return feasible

    monkeypatch.setattr(placement, "is_feasible", against_free)
    with pytest.raises(AssertionError, match="feasible work was refused"):
        run(range(10))


def test_it_fails_if_a_release_does_not_look_again_at_what_waits(monkeypatch):
    monkeypatch.setattr(SchedulerState, "wake", lambda *_: None)
    with pytest.raises(AssertionError, match="waits, and"):
        run(range(10))


def test_it_fails_if_gpus_are_not_counted(monkeypatch):
    adjust = ResourceSet.adjust
    monkeypatch.setattr(
        ResourceSet,
        "adjust",
        lambda self, grant, sign: adjust(self, Grant(grant.amounts, grant.slots), sign),
    )
    with pytest.raises(AssertionError, match="granted twice"):
        run(range(10))


@pytest.mark.parametrize(("module", "kind"), [(actors, "(call|cell)"), (tasks, "(task|cell)")])
def test_it_fails_if_a_lost_nodes_work_is_taken_not_to_have_started(monkeypatch, module, kind):
    lost = module.lost
    monkeypatch.setattr(module, "lost", lambda *args: lost(*args[:-1], []))
    with pytest.raises(AssertionError, match=rf"{kind} ran \d times, too often"):
        run(range(300))


def test_it_fails_if_a_retried_stream_does_not_resume(monkeypatch):
    monkeypatch.setattr(leases.m, "Resume", lambda *_, resume=leases.m.Resume: resume(10**9))
    with pytest.raises(AssertionError, match="ended without all its items"):
        run(range(300))


def test_it_fails_if_a_chain_goes_on_past_a_cancelled_task(monkeypatch):
    monkeypatch.setattr(tasks, "_is_followed", lambda *_: False)
    with pytest.raises(AssertionError, match="a task ran, though an input was cancelled"):
        run(range(300))
