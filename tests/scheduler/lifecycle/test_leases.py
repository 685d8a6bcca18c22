"""Work inside work: a task that waits lends its CPUs."""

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


def test_recursion_deeper_than_the_cpus_finishes():
    assert fib.remote(6).result(timeout=120) == 8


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


@pytest.mark.slow
def test_workers_started_for_nesting_are_reaped():
    def nest(depth):
        return call.remote(nest, depth - 1).result() if depth else len(nbc.workers())

    gc.collect()  # Earlier tests' exceptions hold actors.
    assert call.remote(nest, 4).result() >= 5
    until(lambda: len(nbc.workers()) <= 3)
