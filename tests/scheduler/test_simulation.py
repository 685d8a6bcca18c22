"""The seeded simulation, and proof that it notices a scheduler that is wrong."""

from collections import Counter

import pytest

from nbcluster.scheduler.policies import placement, worker_limits
from nbcluster.scheduler.state.resources import Grant, ResourceSet
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from tests.scheduler.simulation import Simulation

pytestmark = pytest.mark.slow


def run(seeds):
    seen = Counter()
    for seed in seeds:
        print(f"seed {seed}")
        seen += Simulation(seed).run()
    return seen


def test_random_work_survives_random_faults():
    seen = run(range(80))
    features = ["sent ahead", "taken back", "CPUs lent", "a reservation against starvation", "a pool grew"]
    features += ["a value moved off a draining node", "group: strict_pack", "group: strict_spread"]
    features += [f"fault: {fault}" for fault in ("worker", "node", "drain", "busy GPU", "client")]
    features += ["a result", "UnschedulableError", "ActorDiedError", "WorkerLostError", "DeadlockError"]
    assert [feature for feature in features if not seen[feature]] == []


def test_the_worker_limit_stops_no_work(monkeypatch):
    monkeypatch.setattr(worker_limits, "WORKER_LIMIT", 1)
    monkeypatch.setattr(worker_limits, "_bound", lambda node: 1)
    assert run(range(20))["CPUs lent"]


def test_a_seed_replays_exactly():
    assert Simulation(1).run() == Simulation(1).run()


def test_more_seeds():
    assert run(range(80, 300))["a result"] > 1000


@pytest.mark.timeout(600)
def test_two_thousand_nodes():
    assert Simulation(2, nodes=2000, notebooks=40).run()["a result"] > 500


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
