"""Random users and random faults, replayed by seed. Once faults stop, all must end and leave nothing.

python -m tests.scheduler.simulation 0 5000    # runs those seeds, and prints each one that fails
"""

import sys
import traceback

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.scheduler.views.why import Explainer
from tests.scheduler.nodes import Node
from tests.scheduler.processes import Client, Frame
from tests.scheduler.users import ANCHOR, GB, Users
from tests.scheduler.world import World

STORM = 8.0
HEALING = 900.0
POOL_NODES = 2


def spec(name, cpus, gpus=0, **fields):
    cards = tuple(m.Gpu(n, f"GPU-{n}", "card", 16 * GB) for n in range(gpus))
    return m.NodeSpec(name, cpus * UNIT, tuple(range(cpus)), 8 * GB, cards, **fields)


class Simulation:
    def __init__(self, seed, nodes=None, notebooks=None):
        self.world = world = World(seed)
        self.rng = world.rng
        world.check_every = nodes or 1
        self.submitted, self.nodes = {}, []
        self.tame = seed % 2 == 0
        """Work that waits holds only CPUs, so there is never a deadlock to report."""
        self.nodes_crash = world.chance(0.7)
        self.users = Users(world, self.tame)
        limit = 0 if self.tame else self.rng.choice([0, 0, 5])
        # It never fails, so whatever fits on it must never be called impossible.
        self.anchor = self._add(spec(ANCHOR, 4, 2, resources=(("licence", 2 * UNIT),), max_workers=limit))
        for number in range(nodes or self.rng.randint(0, 3)):
            self._add(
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

    def _add(self, offer):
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
        assert not (self.tame and value.error == "DeadlockError"), f"no deadlock: {value.note}"
        if (
            value.data
            and not value.error
            and (known := self.submitted.get(task))
            and not known.request.restarts
        ):
            assert value.data == known.latest_start, "a stale attempt's result was taken"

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
                self._add(offer(self.world.name("pooled")))
            for name, idle in (pair for job in demand.jobs.values() for pair in job.items()):
                if idle > 1:
                    frame.process.send(m.Drain(name, "it was idle", only_if_idle=True))

    def _kill_abandoned_actors(self, frame):
        while True:
            yield 1
            for actor in self.world.state.names.values():
                if not actor.definition.owner.alive:
                    frame.process.send(m.End(actor.id, "was killed."))

    def _fault(self):
        world, rng = self.world, self.rng
        node = rng.choice([node for node in self.nodes if node.id in world.peers])
        fault = rng.choice(["worker"] * 4 + ["node", "node", "drain", "busy GPU", "client"])
        if fault == "worker" and node.leases:
            node.kill(
                rng.choice(list(node.leases.values())),
                rng.choice(["WorkerLostError"] * 3 + ["MemoryLimitError"]),
            )
        elif fault == "node" and node is not self.anchor and self.nodes_crash:
            returns = world.chance(0.5) and not node.spec.pool
            node.leave("it crashed", returns, lingering=rng.choice([0, 2]))
            if returns and world.chance(0.7):
                world.after(rng.uniform(1, 4), lambda: self._add(node.spec))
        elif fault == "drain" and node is not self.anchor:
            self.pool.send(
                m.Drain(node.spec.name, "it was removed", rng.choice([0, 0, 2]) * self.nodes_crash)
            )
        elif fault == "busy GPU" and node.spec.gpus:
            node.send(m.Usage(gpus=(m.GpuUsage(0, 14 * GB, 14 * GB, 90),)))
            world.after(rng.uniform(0, 3), lambda: node.send(m.Usage(gpus=(m.GpuUsage(0, 0, 0, 0),))))
        elif fault == "client" and world.chance(0.4):
            rng.choice(self.clients).leave()
        else:
            return
        world.seen[f"fault: {fault}"] += 1

    def run(self):
        world, state = self.world, self.world.state
        world.faults = True
        while world.now < STORM:
            world.run_for(self.rng.uniform(0, 0.7))
            self._fault()
            lost = [segment.lost for segment in state.segments.values() if not segment.stores]
            assert self.nodes_crash or not lost, f"draining lost a value: {lost}"
        world.faults = False
        self._client(self._kill_abandoned_actors)
        finished = world.run_until(lambda: not any(client.frames for client in self.clients), HEALING)
        assert finished, f"work never finished: {self._stuck()}"
        for client in self.clients:
            client.leave()
        world.run_for(3)
        assert world.run_until(lambda: not state.tasks and not state.leases, HEALING), self._stuck()
        world.run_for(7)
        self._check_nothing_is_left()
        return world.seen

    def _stuck(self):
        state = self.world.state
        explainer = Explainer(state, state.processes[self.pool.id])
        return "".join(f"\n{task.id}: {explainer.task(task)}" for task in list(state.tasks.values())[:12])

    def _check_nothing_is_left(self):
        state = self.world.state
        tables = """
            entries segments definitions tasks actors names groups groups_by_creator leases sched_classes
            waiting sent_ahead blocked on_join preparations reservation
        """
        left = [name for name in tables.split() if getattr(state, name)]
        assert not left, f"left behind: {left}"
        for node in state.nodes.values():
            assert (
                node.capacity.free == node.capacity.total
                and node.capacity.gpu_free == node.capacity.gpu_total
            )
            assert not self.world.peers[node.id].task_specs and not self.world.peers[node.id].leases


if __name__ == "__main__":
    failed = 0
    for seed in range(*map(int, sys.argv[1:])):
        try:
            Simulation(seed).run()
        except Exception:
            failed += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-2)}", flush=True)
    sys.exit(bool(failed))
