"""A large request is not overtaken for ever, and what is kept back for it is bounded."""

import time

import pytest

import nbcluster as nbc
from nbcluster.api import session
from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from tests.scheduler.scene import GPU, TWO_GPUS


def stagger(scene, seconds):
    """Fill two GPUs so that tasks of that length never end together."""
    scene.submit("small", GPU, seconds / 2)
    scene.submit("small", GPU, seconds)


@nbc.remote
def call(function, *args):
    return function(*args)


@pytest.mark.parametrize("seconds", [0.3, 4, 60])
@pytest.mark.parametrize("kind", ["task", "group"])
def test_a_large_request_is_not_starved_however_long_the_small_ones_take(scene, seconds, kind):
    scene.add("a", 8, 2)
    stagger(scene, seconds)
    if kind == "task":
        (large,) = scene.submit("large", TWO_GPUS)
    else:
        (large,) = scene.notebook.submit("group", "large", Request(bundles=(GPU, GPU), strategy="pack"))
    scene.submit("small", GPU, seconds, count=100)
    assert scene.outcome(large, within=30 * seconds).error == ""


@pytest.mark.parametrize("strategy", ["strict_spread", "spread", "pack"])
def test_a_group_over_several_nodes_is_not_starved(scene, strategy):
    for name in "abc":
        scene.add(name, 8, 2)
    for seconds in range(1, 7):
        scene.submit("small", GPU, seconds / 3)
    (large,) = scene.notebook.submit("group", "large", Request(bundles=(TWO_GPUS,) * 3, strategy=strategy))
    scene.submit("small", GPU, 2, count=600)
    assert scene.outcome(large, within=20).error == ""


def test_a_reservation_keeps_back_only_what_the_starved_request_needs(scene):
    scene.add("a", 8, 3)
    scene.submit("long", Request(gpu_ids=(1,)), 1000)
    scene.submit("large", Request(gpu_ids=(0, 1)))
    scene.submit("small", GPU, 0.1, count=200)
    assert scene.world.run_until(lambda: scene.world.state.reservation, 3)
    before = len(scene.times("small"))
    scene.world.run_for(2)
    assert scene.world.state.reservation and 15 <= len(scene.times("small")) - before <= 21


def test_a_reservation_lapses_so_that_one_long_task_does_not_idle_a_node(scene):
    scene.add("a", 8, 2)
    scene.submit("long", GPU, 10_000)
    scene.submit("large", TWO_GPUS)
    assert scene.outcome(scene.submit("small", GPU, 0.5, count=60)[-1], within=60)


def test_nothing_is_held_back_for_what_an_actor_blocks(scene):
    scene.add("a", 8, 2)
    scene.notebook.submit("actor", "resident", GPU, lambda _: iter(()))
    scene.submit("large", TWO_GPUS)
    assert scene.outcome(scene.submit("small", GPU, 0.5, count=20)[-1], within=11)


def test_a_large_request_does_not_wait_for_another_notebooks_whole_backlog(scene):
    scene.add("a", 8, 2)
    other = scene.new_notebook()
    scene.submit("small", GPU, 0.5, by=other)
    scene.submit("small", GPU, 1, count=500, by=other)
    assert scene.outcome(scene.submit("large", TWO_GPUS)[0], within=5)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_cluster")
@pytest.mark.parametrize("stream", ["newer", "older and less urgent"])
def test_a_two_gpu_request_is_not_starved_by_one_gpu_tasks(gate, stream):
    """The small tasks end one at a time, so both GPUs are never free together by chance."""

    @nbc.remote(gpus=1)
    def small():
        gate.arrive()
        number, patience = len(gate.arrivals()), time.monotonic() + 1
        while len(gate.arrivals()) == number and time.monotonic() < patience:
            time.sleep(0.01)
        time.sleep(0.1)

    refs = [small.remote() for _ in range(2 if stream == "newer" else 2000)]
    gate.reached(2)
    large = call.options(gpus=2, priority=int(stream != "newer")).remote(abs, -1)
    refs += [small.remote() for _ in range(2000)]
    try:
        assert large.result(timeout=60) == 1
    finally:
        session.client().ask(m.CancelMatching("small"))
