"""Random users and random faults, replayed by seed. Once faults stop, all must end and leave nothing.

python -m tests.scheduler.simulation 0 5000    # runs those seeds, and prints each one that fails
"""

import logging
import sys
import traceback
from contextlib import contextmanager
from unittest import mock

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.ids import maker_of
from nbcluster.scheduler.lifecycle import recipes, small_values
from nbcluster.scheduler.views.why import Explainer
from tests.scheduler.faults import Faults
from tests.scheduler.nodes import Node
from tests.scheduler.processes import Client, Frame
from tests.scheduler.stores import SEGMENT_SIZE
from tests.scheduler.users import ANCHOR, COUNTED, GB, Users
from tests.scheduler.world import World

STORM = 8.0
HEALING = 900.0
POOL_NODES = 2


def spec(name, cpus, gpus=0, **fields):
    cards = tuple(m.Gpu(n, f"GPU-{n}", "card", 16 * GB) for n in range(gpus))
    return m.NodeSpec(name, cpus * UNIT, tuple(range(cpus)), 8 * GB, cards, **{"machine": name, **fields})


@contextmanager
def budgets(seed):
    """So small that a few values pass them."""
    with (
        mock.patch.multiple(small_values, HEAD_BUDGET=4 * COUNTED, PROCESS_BUDGET=3 * COUNTED),
        mock.patch.object(recipes, "BUDGET", recipes.BUDGET if seed % 3 else 15_000),
    ):
        yield


class Simulation:
    def __init__(self, seed, nodes=None, notebooks=None):
        self.world = world = World(seed)
        self.seed, self.rng = seed, world.rng
        world.check_every = nodes or 1
        self.submitted, self.nodes = {}, []
        self.tame = seed % 2 == 0
        """Work that waits holds only CPUs, so there is never a deadlock to report."""
        self.preempted = seed % 5 >= 3
        """Most work is on nodes that are lost and replaced all the time."""
        self.faults = Faults(self)
        self.users = Users(world, self.tame, self.preempted)
        limit = 0 if self.tame else self.rng.choice([0, 0, 5])
        # It never fails, so whatever fits on it must never be called impossible.
        self.anchor = self.add(spec(ANCHOR, 4, 2, resources=(("licence", 2 * UNIT),), max_workers=limit))
        for number in range(nodes or self.rng.randint(2 * self.preempted, 3)):
            self.add(
                spec(
                    f"n{number}",
                    self.rng.choice([1, 2, 4]),
                    self.rng.choice([0, 1, 2]),
                    labels=(("zone", "b"),),
                )
            )
        self.pool = self._client(self._run_pool)
        world.run_for(0.05)
        self.clients = [self._client(self.users.notebook) for _ in range(notebooks or self.rng.randint(1, 3))]

    def add(self, offer):
        self.nodes.append(Node(self.world, offer, self.submitted, self._judge))
        return self.nodes[-1]

    def _client(self, program):
        client = Client(self.world, self.submitted, self._judge)
        client.start(Frame(client), program)
        return client

    def _judge(self, task, value):
        self.world.seen[value.error or "a result"] += 1
        if value.error == "UnschedulableError":
            assert "'feasible' asks for" not in value.note, f"feasible work was refused: {value.note}"
        if self.tame and not self.world.seen["work waited in its worker for a lost input"]:
            assert value.error != "DeadlockError", f"no deadlock: {value.note}"
        known = self.submitted.get(task)
        if known and value.error == m.CANCELLED and not known.was_large:
            known.has_failed = True
            if known.fed and task in self.world.cancelled and known.fed[1] not in self.world.cancelled:
                assert known.fed[0] not in self.world.state.nodes, "a task ran, though an input was cancelled"
        if known and not value.error:
            inputs = filter(None, map(self.submitted.get, known.deps))
            assert not any(each.has_failed for each in inputs), (
                "it has a result, though an input was cancelled"
            )
        if value.data and not value.error and known and not (known.request.restarts or known.was_large):
            assert value.data.strip() == known.latest_start, "a stale attempt's result was taken"

    def _run_pool(self, frame):
        def offer(name):
            return spec(name, 2, resources=(("pooled", UNIT),), pool="pool", job=name)

        frame.process.send(m.Promise("pool", offer(""), POOL_NODES))
        while True:
            yield 0.7
            demand = yield from frame.ask(m.GetDemand("pool"))
            if demand.wanted:
                self.world.seen["a pool grew"] += 1
                yield self.rng.uniform(0, 1.5)
                self.add(offer(self.world.name("pooled")))
            for name, idle in (pair for job in demand.jobs.values() for pair in job.items()):
                if idle > 1:
                    frame.process.send(m.Drain(name, "it was idle", only_if_idle=True))

    def _kill_abandoned_actors(self, frame):
        while True:
            yield 1
            for actor in self.world.state.names.values():
                if not actor.definition.owner.alive:
                    frame.process.send(m.End(actor.id, "was killed."))

    def run(self):
        with budgets(self.seed):
            self._storm()
            self._heal()
        self._check_nothing_is_left()
        return self.world.seen

    def _storm(self):
        world = self.world
        world.faults = True
        while world.now < STORM:
            world.run_for(self.rng.uniform(0, 0.6))
            self.faults.strike()
            lost = [segment.lost for segment in world.state.segments.values() if not segment.stores]
            assert self.faults.nodes_crash or not lost, f"draining lost a value: {lost}"
        world.faults = False

    def _heal(self):
        world = self.world
        self._client(self._kill_abandoned_actors)
        finished = world.run_until(lambda: not any(client.frames for client in self.clients), HEALING)
        assert finished, f"work never finished: {self._stuck()}"
        for client in self.clients:
            client.leave()
        world.run_for(3)
        assert world.run_until(lambda: not world.state.tasks and not world.state.leases, HEALING), (
            self._stuck()
        )
        world.run_for(7)

    def _stuck(self):
        state = self.world.state
        explainer = Explainer(state, state.processes[self.pool.id])
        return "".join(f"\n{task.id}: {explainer.task(task)}" for task in list(state.tasks.values())[:12])

    def _check_nothing_is_left(self):
        state = self.world.state
        tables = """
            entries segments definitions tasks actors names groups groups_by_creator leases sched_classes
            waiting sent_ahead blocked on_join preparations reservation in_memory in_memory_size recipes
            pins recipes_size copying draining forwarded parked put_off_cancels
        """
        left = [name for name in tables.split() if getattr(state, name)]
        assert not left, f"left behind: {left}"
        # A client that ends while there is no head may never announce what it has stored.
        unheard = self.faults.killed_clients if self.world.seen["fault: head"] else set()
        files = self.world.head.disk.files
        assert all(len(files[name]) == SEGMENT_SIZE and maker_of(name) in unheard for name in files), files
        assert not any(each.pushed or each.owner.backed_up for each in state.processes.values())
        for node in state.nodes.values():
            stored = self.world.peers[node.id].store.segments
            assert not node.segments and set(map(maker_of, stored)) <= unheard, "segments are left"
            assert (
                node.capacity.free == node.capacity.total
                and node.capacity.gpu_free == node.capacity.gpu_total
            )
            assert not self.world.peers[node.id].task_specs and not self.world.peers[node.id].leases


if __name__ == "__main__":
    logging.getLogger("nbcluster").setLevel(logging.ERROR)
    failed = 0
    for seed in range(*map(int, sys.argv[1:])):
        try:
            Simulation(seed).run()
        except Exception:
            failed += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-2)}", flush=True)
    sys.exit(bool(failed))
