"""A wait that can never end raises DeadlockError, and no other wait does."""

import pytest

import nbcluster as nbc
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request
from tests.scheduler.processes import Wait
from tests.scheduler.scene import GPU
from tests.scheduler.simulation import spec
from tests.support.waiting import until


@nbc.remote
def call(function, *args):
    return function(*args)


@nbc.remote
class Caller:
    def ask(self, *others):
        return others[0].ask.remote(*others[1:]).result() if others else "answer"


def test_a_pool_that_could_hold_only_part_of_a_group_does_not_hide_a_deadlock(scene):
    def parent(frame):
        (group,) = frame.submit("group", "mixed", Request(bundles=(Request(cpus=UNIT), GPU), strategy="pack"))
        yield Wait([group])
        return frame.process.outcomes[group]

    scene.add("a", 2, 1)
    scene.notebook.process.send(m.Promise("cpus only", spec("", 2), most=5))
    assert scene.outcome(scene.notebook.submit("task", "parent", GPU, parent)[0], 5).error == "DeadlockError"


@pytest.mark.usefixtures("shared_cluster")
def test_waiting_for_what_needs_the_waiters_gpu_is_a_deadlock():
    child = call.options(gpus=1, name="child")
    parent = call.options(gpus=2, name="parent").remote(lambda: child.remote(abs, 1).result())
    cycle = "task 'parent' waits for task 'child', which needs 1 CPU and 1 GPU, held by task 'parent'"
    with pytest.raises(nbc.DeadlockError, match=cycle):
        parent.result(timeout=60)


@pytest.mark.usefixtures("shared_cluster")
def test_a_wait_that_can_end_is_no_deadlock(gate):
    def parent():
        child = call.options(gpus=1).remote(abs, -1)
        nbc.wait([child], timeout=1.2)
        nbc.wait([child, call.remote(gate.pause)])
        return child

    ref = call.options(gpus=2).remote(parent)
    gate.reached()
    assert nbc.wait([ref], timeout=1.2)[0] == []
    gate.open()
    assert ref.result().result() == 1


@pytest.mark.usefixtures("shared_cluster")
def test_waiting_for_the_gpu_of_ones_own_actor_is_a_deadlock():
    def parent():
        caller = Caller.options(gpus=2).remote()
        caller.ask.remote().result()
        return call.options(gpus=1).remote(abs, 1).result()

    with pytest.raises(nbc.DeadlockError, match="1 GPU, held by task 'parent'"):
        call.options(name="parent").remote(parent).result(timeout=60)


@pytest.mark.usefixtures("shared_cluster")
def test_actors_that_wait_for_each_other_get_the_cycle_and_go_on():
    a, b = Caller.remote(), Caller.remote()
    with pytest.raises(
        nbc.DeadlockError, match=r"busy actor 'Caller' \(pid \d+\); call 'Caller.ask' .* waits"
    ):
        a.ask.remote(b, a).result(timeout=60)
    assert a.ask.remote(b).result() == "answer"


@pytest.mark.usefixtures("shared_cluster")
def test_an_async_actor_can_await_itself_only_with_concurrency():
    @nbc.remote
    class Selfish:
        async def ask(self, me=None):
            return await me.ask.remote() if me else "answer"

    alone, roomy = Selfish.remote(), Selfish.options(concurrency=2).remote()
    assert roomy.ask.remote(roomy).result(timeout=60) == "answer"
    alone.ask.remote(alone)
    until(lambda: "given concurrency=" in nbc.why(nbc.tasks()[-1]))
    nbc.kill(alone)
