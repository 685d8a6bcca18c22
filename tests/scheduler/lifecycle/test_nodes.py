"""Nodes joining, and being lost."""

import itertools

import pytest

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request
from nbcluster.scheduler.lifecycle.queues import RETURN_GRACE


def test_a_new_node_runs_on_join_functions_in_order_before_any_work(scene):
    scene.add("a", 1)
    for name in ("install", "copy"):
        task_spec = scene.notebook.define("task", name, Request(reserve_nothing=True))
        scene.notebook.process.send(m.OnJoin(task_spec, m.Value(), (), ("a",)))
    scene.submit("work", Request(), 100, count=3)
    late, running = scene.add("late", 2), []
    for _ in range(100):
        scene.world.run_for(0.01)
        running.append([lease.order.reason for lease in late.leases.values()])
    steps = [step for step, _ in itertools.groupby(filter(None, running))]
    assert steps == [["task 'install'"], ["task 'copy'"], ["task 'work'"] * 2]


def test_an_on_join_function_does_not_queue_behind_work_that_waits_for_it(scene):
    def add_on_join(name):
        task_spec = scene.notebook.define("task", name, Request(reserve_nothing=True))
        scene.notebook.process.send(m.OnJoin(task_spec, m.Value(), (), ()))

    scene.add("a", 1)
    add_on_join("install")
    (work,) = scene.submit("work", Request(node="a", reserve_nothing=True))
    add_on_join("copy")
    assert not scene.outcome(work, within=10).error


@pytest.mark.parametrize("returns", [True, False])
def test_work_waits_a_while_for_the_only_node_that_could_hold_it(scene, returns):
    node = scene.add("a", 1, 1)
    (task,) = scene.submit("fit", Request(gpus=UNIT, retries=1), 5)
    node.leave("its network broke", may_return=True)
    assert scene.outcome(task, within=RETURN_GRACE - 1) is None
    if returns:
        scene.add("a", 1, 1)
    outcome = scene.outcome(task, within=6)
    assert outcome.error == ("" if returns else "UnschedulableError")
    assert returns or "Node a was lost: its network broke" in outcome.note
