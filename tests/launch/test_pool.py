"""A pool's options, and its decisions over hours, with the real scheduler and a pretend clock."""

import itertools
from dataclasses import replace

import pytest

import nbcluster as nbc
from nbcluster.api import machines, session
from nbcluster.launch.engine import Engine, Report
from nbcluster.launch.pool import Pool
from nbcluster.launch.pool_options import plan_pool
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request, as_flag, as_keyword
from nbcluster.scheduler.policies import autoscaling
from nbcluster.scheduler.scheduler import ClientJoined, PeerLeft, Scheduler


@pytest.mark.parametrize(
    ("kind", "options", "first", "least", "most", "idle"),
    [
        ("slurm", {}, 1, 0, 1, 0),
        ("slurm", {"nodes": 3}, 3, 0, 3, 0),
        ("slurm", {"nodes": 3, "idle": "1m"}, 3, 0, 3, 60),
        ("slurm", {"max_nodes": "4"}, 0, 0, 4, 300),
        ("Slurm", {"min_nodes": 2}, 2, 2, 2, 300),
        ("ssh", {"hosts": ["a,b", "me@c"]}, 3, 0, 3, 0),
        ("ssh", {"hosts": "a b c", "nodes": 2}, 2, 0, 2, 0),
        ("ssh", {"hosts": "a, b", "min_nodes": "0"}, 0, 0, 2, 300),
    ],
)
def test_sizes(kind, options, first, least, most, idle):
    plan = plan_pool(kind, options, as_keyword, "p")
    assert (plan.first, plan.least, plan.most, plan.idle) == (first, least, most, idle)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("pbs", {}, "There are kubernetes, ray, slurm and ssh"),
        ("ssh", {}, "needs hosts"),
        ("ssh", {"hosts": "-oProxyCommand=x"}, "is not HOST"),
        ("ssh", {"hosts": "a;b"}, "is not HOST"),
        ("ssh", {"host": "a"}, "Did you mean --hosts?"),
        ("ssh", {"hosts": "a", "nodes": "2"}, "2 nodes need as many hosts"),
        (
            "slurm",
            {"min_nodes": "3", "max_nodes": "2"},
            "--min-nodes is 3, which is more than --max-nodes, 2",
        ),
        ("slurm", {"nodes": ["1", "2"]}, "--nodes must be a whole number"),
        ("slurm", {"gpus": "0.5"}, "--gpus must be a whole number"),
        ("slurm", {"cpus": "0.5"}, "whole CPUs"),
        ("slurm", {"time": "30"}, "--time needs a unit"),
        ("slurm", {"sbatch_args": "--comment 'open"}, "cannot be split"),
        ("slurm", {"name": "../x"}, "--name must be"),
        ("slurm", {"label": "zone"}, "--label must be KEY=VALUE"),
    ],
)
def test_a_bad_option_is_named_and_starts_no_cluster(cluster, kind, options, words):
    with pytest.raises((ValueError, TypeError)) as error:
        machines.add(kind, options, as_flag)
    assert words in str(error.value)
    assert session.active is None


def test_waiting_for_and_removing_nodes_that_are_not_there(cluster):
    cluster(cpus=1)
    nbc.wait_for_nodes(1)
    with pytest.raises(TimeoutError, match=r"has 1 of 2 nodes\. No pool is adding any"):
        nbc.wait_for_nodes(2, timeout=0)
    with pytest.raises(ValueError, match=r"no pool or node called 'slurm'\. There are: 'local'"):
        nbc.remove_nodes("slurm")


class Queue(Engine):
    """Its jobs wait until the test lets them run or end."""

    GANGS = True

    def __init__(self, node):
        super().__init__(node, "")
        self.orders, self.ended, self.submitted = {}, set(), 0

    def start(self, order):
        self.orders[order.id] = order
        self.submitted += 1
        return Report("queued")

    def poll(self, jobs):
        return {job: Report(f"{job} crashed", ended=True) for job in self.ended.intersection(jobs)}

    def log(self, job):
        return "its last words"

    def stop(self, jobs):
        for job in jobs:
            del self.orders[job]


class World:
    def __init__(self, **options):
        plan = plan_pool("slurm", options, as_keyword, "p")
        self.engine, self.scheduler, self.now, self.heard = Queue(plan.engine.node), Scheduler(), 1.0, []
        self.pool = Pool(replace(plan, engine=self.engine), None, lambda it: self.send("pool", [it]))
        self.numbers = itertools.count()
        for process in ("pool", "user"):
            self.send(process, ClientJoined())
        self.pool.begin(self.now)
        self.send("pool", [self.pool.promise(self.now)])

    def send(self, sender, event):
        self.scheduler.handle(sender, event, self.now)
        for receiver, messages in self.scheduler.commands().items():
            for message in messages:
                if receiver == "user":
                    self.heard.append(message)
                elif isinstance(message, m.Join):
                    self.pool.joined(self.now, message.spec)
                elif isinstance(message, m.Drain):
                    self.pool.released(message)
                elif isinstance(message, m.Stop):
                    self.send(receiver, PeerLeft("it stopped"))

    def wait(self, seconds):
        for _ in range(seconds * 2):
            self.now += 0.5
            self.scheduler.tick(self.now)
            self.send("user", [])
            self.pool.poll()
            self.pool.step(self.now, autoscaling.demand(self.scheduler.state, "p"))
            self.send("pool", [self.pool.promise(self.now)])

    def submit(self, kind="task", **request):
        name = f"user-{next(self.numbers)}"
        task_spec = m.TaskSpec(f"{name}t", kind, "work", Request(**request), tag="user-0")
        self.send("user", [task_spec, m.Submit(name, task_spec.id, m.Value())])
        return name

    def join(self, job, name):
        self.send(name, [m.Join(m.NodeSpec(name, UNIT, (0,), 10**9, pool="p", job=job))])

    @property
    def outcomes(self):
        return [each.value for each in self.heard if isinstance(each, m.Settled)]

    @property
    def nodes(self):
        return list(self.scheduler.state.nodes_by_name)


def test_a_fixed_pool_is_one_job_and_is_kept_while_idle():
    world = World(nodes=2)
    world.wait(600)
    assert [order.count for order in world.engine.orders.values()] == [2]
    world.join("p-1", "a")
    world.join("p-1", "b")
    world.wait(3600)
    assert (world.nodes, world.engine.submitted) == (["a", "b"], 1)


def test_queued_jobs_are_withdrawn_when_their_work_is_cancelled():
    world = World(max_nodes=3)
    tasks = [world.submit() for _ in range(5)]
    world.wait(60)
    assert list(world.engine.orders) == ["p-1", "p-2", "p-3"]
    world.send("user", [m.Cancel(task) for task in tasks[1:]])
    world.wait(15)
    assert list(world.engine.orders) == ["p-1"]


def test_a_node_is_kept_while_the_rest_of_its_gang_queues():
    world = World(max_nodes=2, idle="5s")
    world.submit("group", bundles=(Request(cpus=UNIT),) * 2, strategy="strict_spread")
    world.wait(5)
    world.join("p-1", "a")
    world.wait(600)
    world.join("p-2", "b")
    assert (world.nodes, world.engine.submitted) == (["a", "b"], 2)
    assert [outcome.error for outcome in world.outcomes] == [""]


def test_a_pool_that_keeps_failing_stops_asking_until_work_needs_it():
    world = World(min_nodes=1)
    world.engine.ended = {f"p-{n}" for n in range(1, 5)}
    world.wait(3600)
    assert world.engine.submitted == 3
    world.submit()
    world.wait(10)
    (outcome,) = world.outcomes
    assert (
        outcome.error == "UnschedulableError" and "p-4 crashed. Its output:\nits last words" in outcome.note
    )


def test_work_outlives_a_node_that_dies_before_its_pool_has_looked():
    world = World(nodes=1)
    world.submit(retries=2)
    world.join("p-1", "a")
    world.send("a", PeerLeft("it died"))
    world.engine.ended.add("p-1")
    world.wait(10)
    assert (world.outcomes, list(world.engine.orders)) == ([], ["p-2"])


def test_a_job_is_kept_for_a_while_for_a_node_that_was_cut_off():
    world = World(nodes=1)
    for away, jobs in ((20, ["p-1"]), (40, [])):
        world.join("p-1", "a")
        world.wait(1)
        world.send("a", PeerLeft("it was silent", may_return=True))
        world.wait(away)
        assert list(world.engine.orders) == jobs


def test_a_job_that_has_ended_stays_so_when_its_engine_stops_answering():
    world = World(nodes=2)
    world.join("p-1", "a")
    world.engine.ended.add("p-1")
    world.wait(1)
    world.engine.poll = lambda jobs: dict.fromkeys(jobs, Report("the queue does not answer"))
    world.send("a", PeerLeft("it died"))
    world.wait(1)
    assert list(world.engine.orders) == []
    assert world.pool.failure.startswith("p-1 crashed")


def test_a_node_that_the_user_removes_is_not_replaced():
    world = World(min_nodes=2)
    world.join("p-1", "a")
    world.join("p-2", "b")
    world.send("user", [m.Drain("a", "it is not wanted", shrinks_pool=True)])
    world.wait(600)
    assert (world.nodes, list(world.engine.orders)) == (["b"], ["p-2"])


def test_a_node_that_drains_for_another_cause_is_replaced_whatever_the_reason_says():
    world = World(min_nodes=2)
    world.join("p-1", "a")
    world.join("p-2", "b")
    world.send("user", [m.Drain("a", "it was removed")])
    world.wait(10)
    assert list(world.engine.orders) == ["p-2", "p-3"]


def test_the_nodes_of_a_pool_whose_process_died_are_stopped():
    world = World(nodes=1)
    world.join("p-1", "a")
    world.send("pool", PeerLeft("its process ended"))
    for _ in range(2):
        world.now += 1
        world.scheduler.tick(world.now)
    world.send("user", [])
    assert world.nodes == []
