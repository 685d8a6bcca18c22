"""Groups keep being created after the first round."""

import pytest

import nbcluster as nbc


@pytest.mark.parametrize("rounds", [15, pytest.param(100, marks=pytest.mark.slow)])
def test_tasks_that_each_make_use_and_remove_a_group_all_finish(cluster, gate, rounds):
    @nbc.remote(cpus=1, gpus=1, resources={"custom": 0.01})
    def step(n, event):
        gate.arrive(f"{event} {n}")
        return n

    @nbc.remote
    def experiment(n):
        group = nbc.placement_group([{"CPU": 1, "GPU": 1, "custom": 0.01}], strategy="strict_pack")
        group.wait()
        inside = step.options(group=group)
        result = inside.remote(inside.remote(n, "first"), "second").result()
        group.remove()
        return result

    cluster(cpus=12, simulate_gpus=1, gpu_ids=[], resources={"custom": 1})
    assert nbc.get([experiment.remote(n) for n in range(rounds)], timeout=170) == list(range(rounds))
    lines = gate.arrivals()
    assert len(lines) == 2 * rounds
    assert [line.replace("first", "second") for line in lines[::2]] == lines[1::2], "two groups had the GPU"
    assert nbc.resources().free == nbc.resources().total
    assert [group.state for group in nbc.groups()] == ["removed"] * rounds
