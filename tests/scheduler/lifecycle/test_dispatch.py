"""Who goes first."""

import pytest

import nbcluster as nbc
from nbcluster.protocol.request import Request
from tests.scheduler.processes import Wait


@nbc.remote
def call(function, *args):
    return function(*args)


def test_urgent_work_goes_before_tasks_that_were_sent_ahead(scene):
    scene.add("a", 1)
    scene.submit("bulk", Request(retries=2), 0.001, count=300)
    assert scene.world.run_until(lambda: scene.world.seen["sent ahead"] > 5, 1)
    submitted = scene.world.now
    assert scene.outcome(scene.submit("urgent", Request(priority=1))[0], within=1)
    assert sum(submitted < time < scene.times("urgent")[0] for time in scene.times("bulk")) <= 6


def test_notebooks_take_turns(scene):
    scene.add("a", 1)
    scene.submit("first", Request(), 1, count=50)
    scene.submit("second", Request(), 1, count=5, by=scene.new_notebook())
    scene.submit("third", Request(), 1, count=5, by=scene.new_notebook())
    scene.world.run_for(15)
    assert [name for name, _ in scene.starts] == ["first", "second", "third"] * 5


def test_nested_work_goes_deepest_first(scene):
    def parent(frame):
        yield Wait(frame.submit("task", "child", Request(), lambda _: iter([0.1])))

    scene.add("a", 1)
    last = scene.notebook.submit("task", "parent", Request(), parent, count=50)[-1]
    most = 0
    while not scene.outcome(last, within=0.05):
        most = max(most, len(scene.world.state.leases))
    assert 2 <= most <= 6


@pytest.mark.usefixtures("shared_cluster")
def test_higher_priority_goes_first_and_equals_keep_their_order(gate):
    whole = call.options(cpus=2)
    whole.remote(gate.pause, "blocker")
    gate.reached()
    refs = [
        whole.options(priority=p).remote(gate.arrive, name)
        for name, p in zip("abcde", [0, 5, -1, 5, 9], strict=True)
    ]
    nbc.resources()
    gate.open()
    nbc.get(refs)
    assert "".join(gate.arrivals()[1:]) == "ebdac"
