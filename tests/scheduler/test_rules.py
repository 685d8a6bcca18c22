"""Scheduling rules that depend on time, each in a scene on the simulated clock."""

import itertools

import pytest

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request
from nbcluster.scheduler.lifecycle.queues import RETURN_GRACE
from nbcluster.scheduler.policies.worker_limits import WORKER_LIMIT
from tests.scheduler.nodes import Node
from tests.scheduler.processes import Client, Frame, Wait
from tests.scheduler.simulation import spec
from tests.scheduler.world import World

GPU, TWO_GPUS = Request(gpus=UNIT), Request(gpus=2 * UNIT)


class Scene:
    def __init__(self):
        self.world, self.jobs, self.starts = World(0), {}, []
        self.notebook = self.new_notebook()

    def new_notebook(self):
        return Frame(Client(self.world, self.jobs))

    def add(self, *args, **fields):
        node = Node(self.world, spec(*args, **fields), self.jobs)
        self.world.run_for(0.01)
        return node

    def submit(self, name, request, seconds=0.01, count=1, by=None):
        def program(_):
            self.starts.append((name, self.world.now))
            yield seconds

        made = (by or self.notebook).submit("task", name, request, program, count=count)
        self.world.run_for(0.03)
        return made

    def times(self, name):
        return [time for started, time in self.starts if started == name]

    def outcome(self, task, within):
        outcomes = self.notebook.process.outcomes
        return outcomes[task] if self.world.run_until(lambda: task in outcomes, within) else None


@pytest.fixture
def scene():
    return Scene()


def stagger(scene, seconds):
    """Fill two GPUs so that tasks of that length never end together."""
    scene.submit("small", GPU, seconds / 2)
    scene.submit("small", GPU, seconds)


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


def test_a_large_request_does_not_wait_for_another_notebooks_whole_backlog(scene):
    scene.add("a", 8, 2)
    other = scene.new_notebook()
    scene.submit("small", GPU, 0.5, by=other)
    scene.submit("small", GPU, 1, count=500, by=other)
    assert scene.outcome(scene.submit("large", TWO_GPUS)[0], within=5)


def test_nested_work_goes_deepest_first(scene):
    def parent(frame):
        yield Wait(frame.submit("task", "child", Request(), lambda _: iter([0.1])))

    scene.add("a", 1)
    last = scene.notebook.submit("task", "parent", Request(), parent, count=50)[-1]
    most = 0
    while not scene.outcome(last, within=0.05):
        most = max(most, len(scene.world.state.leases))
    assert 2 <= most <= 6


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


def test_a_group_that_loses_a_node_starts_nothing_in_its_other_bundles(scene):
    _, doomed = scene.add("a", 2), scene.add("b", 2)
    bundles = (Request(cpus=2 * UNIT),) * 2
    (group,) = scene.notebook.submit("group", "pair", Request(bundles=bundles, strategy="strict_spread"))
    tasks = scene.submit("member", Request(group=group, bundle=0, retries=1), 1, count=4)
    doomed.leave("it crashed", may_return=True)
    scene.world.run_for(5)
    assert len(scene.starts) == 2 and not scene.world.state.leases
    scene.add("c", 2)
    assert [scene.outcome(task, within=5).error for task in tasks] == [""] * 4


def test_a_pool_that_could_hold_only_part_of_a_group_does_not_hide_a_deadlock(scene):
    def parent(frame):
        (group,) = frame.submit("group", "mixed", Request(bundles=(Request(cpus=UNIT), GPU), strategy="pack"))
        yield Wait([group])
        return frame.process.outcomes[group]

    scene.add("a", 2, 1)
    scene.notebook.process.send(m.Promise("cpus only", spec("", 2), most=5))
    assert scene.outcome(scene.notebook.submit("task", "parent", GPU, parent)[0], 5).error == "DeadlockError"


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
