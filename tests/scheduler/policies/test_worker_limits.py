"""Tasks that CPUs do not bound do not start a process each."""

import pytest

import nbcluster as nbc
from nbcluster.protocol.request import Request
from nbcluster.scheduler.policies.worker_limits import WORKER_LIMIT
from tests.scheduler.processes import Wait
from tests.support.waiting import until


@nbc.remote
def call(function, *args):
    return function(*args)


@pytest.mark.parametrize(("seconds", "factor"), [(0.2, 1), (3, 4)])
def test_tasks_that_wait_for_a_slow_actor_do_not_start_a_process_each(scene, seconds, factor):
    def caller(frame):
        yield Wait(frame.submit("call", "step", Request(), lambda _: iter([seconds]), actor=actor))

    scene.world.check_every = 50
    node = scene.add("a", 2)
    (actor,) = scene.notebook.submit("actor", "server", Request(), lambda _: iter(()))
    last = scene.notebook.submit("task", "caller", Request(), caller, count=200)[-1]
    assert scene.outcome(last, within=210 * seconds)
    assert WORKER_LIMIT <= len(node.workers) <= factor * WORKER_LIMIT + 3


def test_more_tasks_than_the_worker_limit_can_wait_for_each_other(scene):
    def attend(_):
        arrived.append(None)
        while len(arrived) < 3 * WORKER_LIMIT:
            yield 0.5

    def caller(frame):
        yield Wait(frame.submit("call", "attend", Request(), attend, actor=actor))

    scene.world.check_every, arrived = 50, []
    scene.add("a", 2)
    (actor,) = scene.notebook.submit("actor", "barrier", Request(concurrency=1000), lambda _: iter(()))
    assert scene.outcome(
        scene.notebook.submit("task", "caller", Request(), caller, count=3 * WORKER_LIMIT)[0], 10
    )


@pytest.mark.usefixtures("shared_cluster")
@pytest.mark.slow
def test_tasks_that_reserve_no_cpu_do_not_start_a_process_each(gate):
    refs = [call.options(cpus=0).remote(gate.pause) for _ in range(WORKER_LIMIT + 20)]
    assert "have a process but no CPU" in nbc.why(refs[-1])
    gate.reached(WORKER_LIMIT)
    gate.open()
    assert len(nbc.get(refs)) == len(gate.arrivals()) and len(set(gate.arrivals())) <= WORKER_LIMIT
    until(lambda: len(nbc.workers()) <= 3)
