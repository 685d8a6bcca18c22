"""Work inside work: lent CPUs, and deadlocks."""

import asyncio
import gc
import os

import pytest

import nbcluster as nbc
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("shared_cluster")


@nbc.remote
def call(function, *args):
    return function(*args)


@nbc.remote
def fib(n):
    return n if n < 2 else sum(nbc.get([fib.remote(n - 1), fib.remote(n - 2)]))


def test_recursion_deeper_than_the_cpus_finishes():
    assert fib.remote(6).result(timeout=120) == 8


async def awaited(ref):
    return await ref


def in_a_group(_):
    with nbc.placement_group([{"cpus": 2}]):
        pass


WAYS_TO_WAIT = {
    "get": lambda child: child.remote(abs, 1).result(),
    "wait": lambda child: nbc.wait([child.remote(abs, 1)], timeout=600),
    "as_completed": lambda child: list(nbc.as_completed([child.remote(abs, 1)])),
    "map": lambda child: child.map([abs], [1]),
    "await": lambda child: asyncio.run(awaited(child.remote(abs, 1))),
    "group": in_a_group,
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_waiting_lends_cpus_and_the_lender_gets_its_own_cores_back(way):
    def parent(wait):
        before = nbc.context().cpu_ids
        wait(call.options(cpus=2))
        return before, nbc.context().cpu_ids

    before, after = call.options(cpus=1).remote(parent, WAYS_TO_WAIT[way]).result(timeout=60)
    assert before == after and len(before) == 1


def test_only_cpus_are_lent(gate):
    parent = call.options(cpus=2, gpus=1).remote(lambda: call.remote(gate.pause).result())
    gate.reached()
    assert (nbc.resources().free["cpus"], nbc.resources().free["gpus"]) == (1, 1)
    assert "has lent its CPUs" in nbc.why(parent)
    gate.open()


def test_the_whole_api_works_inside_a_task(capsys):
    def inside():
        nbc.init()
        call.remote(print, "from a grandchild").result()
        names = [task.name for task in nbc.tasks() if task.state == "running"]
        return nbc.get(nbc.put(1)), nbc.on_each_node(abs, -2), names, len(nbc.workers()) > 1

    assert call.options(name="outer").remote(inside).result() == (1, {"local": 2}, ["outer"], True)
    assert capsys.readouterr().out == "from a grandchild\n"
    with pytest.raises(nbc.ClusterError, match="cannot shut it down"):
        call.remote(nbc.shutdown).result()


def test_a_returned_ref_outlives_its_maker_while_still_pending(gate):
    pid, inner = call.remote(lambda: (os.getpid(), call.options(gpus=1).remote(gate.pause, "inner"))).result()
    os.kill(pid, 9)
    gate.open()
    assert inner.result(timeout=60) == "inner"


def test_waiting_for_what_needs_the_waiters_gpu_is_a_deadlock():
    child = call.options(gpus=1, name="child")
    parent = call.options(gpus=2, name="parent").remote(lambda: child.remote(abs, 1).result())
    cycle = "task 'parent' waits for task 'child', which needs 1 CPU and 1 GPU, held by task 'parent'"
    with pytest.raises(nbc.DeadlockError, match=cycle):
        parent.result(timeout=60)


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


@nbc.remote
class Caller:
    def ask(self, *others):
        return others[0].ask.remote(*others[1:]).result() if others else "answer"


def test_waiting_for_the_gpu_of_ones_own_actor_is_a_deadlock():
    def parent():
        caller = Caller.options(gpus=2).remote()
        caller.ask.remote().result()
        return call.options(gpus=1).remote(abs, 1).result()

    with pytest.raises(nbc.DeadlockError, match="1 GPU, held by task 'parent'"):
        call.options(name="parent").remote(parent).result(timeout=60)


def test_actors_that_wait_for_each_other_get_the_cycle_and_go_on():
    a, b = Caller.remote(), Caller.remote()
    with pytest.raises(
        nbc.DeadlockError, match=r"busy actor 'Caller' \(pid \d+\); call 'Caller.ask' .* waits"
    ):
        a.ask.remote(b, a).result(timeout=60)
    assert a.ask.remote(b).result() == "answer"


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


def test_workers_started_for_nesting_are_reaped():
    def nest(depth):
        return call.remote(nest, depth - 1).result() if depth else len(nbc.workers())

    gc.collect()  # Earlier tests' exceptions hold actors.
    assert call.remote(nest, 4).result() >= 5
    until(lambda: len(nbc.workers()) <= 3)
