"""What goes wrong in a simulation."""

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from tests.scheduler.users import GB


class Faults:
    def __init__(self, simulation):
        self._simulation, self._world, self._rng = simulation, simulation.world, simulation.rng
        self.nodes_crash = simulation.preempted or self._world.chance(0.7)
        self.killed_clients = set()
        self._kinds = ["worker"] * 4 + ["drain", "busy GPU", "client", "full store", "full disk"]
        self._kinds += ["node", "node", "job", "job", "freeze", "freeze"] * self.nodes_crash
        self._kinds += ["preemption"] * 12 * simulation.preempted
        if self._world.chance(0.5):
            self._kinds += ["head", "head", "snapshot", "snapshot"]
            self._world.head.save()

    def strike(self):
        simulation, world, rng = self._simulation, self._world, self._rng
        node = rng.choice([node for node in simulation.nodes if node.id in world.peers])
        fault, may_fail = rng.choice(self._kinds), node is not simulation.anchor
        if fault == "worker" and node.leases:
            error = rng.choice(["WorkerLostError"] * 3 + ["MemoryLimitError"])
            node.kill(rng.choice(list(node.leases.values())), error)
        elif fault == "node" and may_fail:
            returns = world.chance(0.5) and not node.spec.pool
            node.leave("it crashed", returns, lingering=rng.choice([0, 2]))
            if returns and world.chance(0.7):
                world.after(rng.uniform(1, 4), lambda: simulation.add(node.spec))
        elif fault == "job" and (
            pooled := [it for it in simulation.nodes if it.spec.job and it.id in world.peers]
        ):
            node = rng.choice(pooled)
            node.freeze(rng.uniform(0.5, 3))
            simulation.pool.send(m.JobEnded("pool", node.spec.job, "its job has ended"))
        elif fault == "freeze" and may_fail:
            node.freeze(rng.uniform(0.5, 3))
        elif fault == "preemption" and node.spec.labels and not world.connections[node.id].is_mute:
            node.freeze(rng.choice([0, 0.3, 1.5]))
            simulation.add(replace(node.spec, name=(name := world.name("spot")), machine=name))
        elif fault == "drain" and may_fail:
            deadline = rng.choice([0, 0, 2]) * self.nodes_crash
            simulation.pool.send(m.Drain(node.spec.name, "it was removed", deadline))
        elif fault == "busy GPU" and node.spec.gpus:
            node.send(m.Usage(gpus=(m.GpuUsage(0, 14 * GB, 14 * GB, 90),)))
            world.after(rng.uniform(0, 3), lambda: node.send(m.Usage(gpus=(m.GpuUsage(0, 0, 0, 0),))))
        elif fault == "client" and world.chance(0.4):
            (client := rng.choice(simulation.clients)).leave()
            self.killed_clients.add(client.id)
        elif fault in ("full store", "full disk"):
            store = node.store if fault == "full store" else world.head.disk
            store.is_full = True
            world.after(rng.uniform(0, 3), lambda: setattr(store, "is_full", False))
        elif fault == "head":
            world.kill_head(rng.uniform(0.1, 1.5), in_a_chore=world.chance(0.5))
        elif fault == "snapshot" and world.head.is_up:
            world.head.save()
        else:
            return
        world.seen[f"fault: {fault}"] += 1
