"""Task i runs on GPU i."""

import os

import pytest

import nbcluster as nbc


@pytest.fixture(autouse=True)
def four_gpus(_module_cluster):
    nbc.init(cpus=4, simulate_gpus=4, gpu_ids=[])


def visible():
    # Where a real card exists, a simulated one has a prefix, so that CUDA does not take it for that card.
    return os.environ["CUDA_VISIBLE_DEVICES"].replace("SIM-", "")


def test_task_i_runs_on_gpu_i_in_whatever_order_they_come(gate):
    look = nbc.remote(lambda: gate.pause(visible()))
    order = [2, 0, 3, 1, 1, 3, 3, 0, 2]
    refs = [look.options(gpu_ids=i).remote() for i in order]
    assert sorted(gate.reached(4)) == ["0", "1", "2", "3"]
    gate.open()
    assert nbc.get(refs) == [str(i) for i in order]


def test_a_named_gpu_is_waited_for_although_others_are_free(gate):
    holder = nbc.remote(gate.pause, gpu_ids=2).remote()
    gate.reached()
    look = nbc.remote(visible, gpus=1)
    waiter = look.options(gpu_ids="1-2").remote()
    assert look.remote().result() == "0"
    assert "GPU 2 is held by task 'pause'" in nbc.why(waiter) and not waiter.done()
    gate.open()
    assert nbc.get([holder, waiter])[1] == "1,2"


def test_named_actors_keep_their_gpus_and_are_found_from_a_task():
    @nbc.remote
    class Rank:
        def gpu(self):
            return visible()

    for i in (3, 1, 0, 2):
        Rank.options(name=f"rank_{i}", gpu_ids=i).remote()
    ask = nbc.remote(lambda i: (visible(), nbc.get_actor(f"rank_{i}").gpu.remote().result()))
    assert ask.map(range(4)) == [("", str(i)) for i in range(4)]
    assert {actor.name: actor.gpu_ids for actor in nbc.actors()} == {f"rank_{i}": [i] for i in range(4)}
    for i in range(4):
        nbc.kill(nbc.get_actor(f"rank_{i}"))
