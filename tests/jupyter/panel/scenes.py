"""Scripted clusters to look at and to test with. Their nodes, work and measurements are made up."""

import math
import random
from functools import partial

from nbcluster.protocol import messages as m
from tests.jupyter.panel.scripted import GB, ScriptedCluster

TRACEBACK = """Traceback (most recent call last):
  File "In[4]", line 7, in featurize
    return tokenize(read(shard))
  File "In[4]", line 3, in read
    raise ValueError(f"shard {shard} has no column 'text'")
ValueError: shard 41 has no column 'text'
"""


def empty():
    cluster = ScriptedCluster()
    cluster.join("local", cpus=8, gpus=2, model="simulated GPU", simulated=True, memory=32 * GB)
    spare = m.Process(41200, "spare", "kept ready for the next piece of work", 0, 31_000_000)
    cluster.report("local", memory=spare.memory, store_budget=10 * GB, processes=(spare,))
    return cluster


def busy():
    """Two GPU servers a minute into an afternoon's work."""
    cluster, chance = ScriptedCluster(), random.Random(3)
    for name in ("gpu-a", "gpu-b"):
        cluster.join(name, cpus=16, gpus=4, memory=256 * GB)
    cluster.log = "".join(f"2025-03-04 14:02:{n:02} started worker {41200 + n * 7}\n" for n in range(40))

    def lasting(least, most):
        return lambda _: chance.uniform(least, most)

    def serve():
        actor = on_a("Embedder", kind="actor", origin="In[6]", seconds=5, gpu_ids=2, gpus=0.5)
        cluster.submit("Embedder.encode", 8, "call", "In[6]", lasting(3, 5), actor=actor)

    def one_bad_shard(number):
        return TRACEBACK if number == 41 else ""

    on_a, on_b = (partial(cluster.submit, node=name) for name in ("gpu-a", "gpu-b"))
    steps = {
        0: partial(on_b, "sweep", 24, "task", "In[3]", lasting(11, 19), gpus=1, cpus=1),
        2: partial(on_b, "featurize", 160, "task", "In[4]", lasting(1.2, 3.6), cpus=3, fails=one_bad_shard),
        8: partial(on_a, "pretrain", kind="cell", origin="In[5]", cpus=8, gpu_ids="0,1"),
        12: serve,
        38: partial(on_a, "score", origin="In[7]", gpu_ids=2, gpus=0.25, cpus=2),
        55: partial(on_a, "evaluate", kind="cell", origin="In[8]", gpu_ids=0),
    }
    for second in range(60):
        for node in list(cluster.scheduler.state.nodes.values()):
            _measure(cluster, node, chance, others={3: 52 * GB} if node.name == "gpu-a" else {})
        steps.get(second, lambda: None)()
        cluster.advance(1)
    return cluster


def large(nodes=200, queued=100_000, cpus=32):
    cluster, chance = ScriptedCluster(), random.Random(5)
    for number in range(nodes):
        labels = (("rack", "abcd"[number * 4 // nodes]),)
        cluster.join(f"node-{number}", cpus, gpus=8 * (number % 25 == 0), memory=512 * GB, labels=labels)
    group = cluster.submit(
        "ddp", kind="group", origin="In[2]", bundles=[{"cpus": 8, "gpus": 4}] * (nodes // 25)
    )
    cluster.submit("train", nodes // 25, origin="In[2]", group=group, gpus=4)
    cluster.submit("Indexer", nodes // 3, "actor", by="colleague", cpus=6, labels={"rack": "c"})
    cluster.submit(
        "simulate", queued, origin="In[3]", seconds=lambda _: chance.uniform(2, 9), labels={"rack": "a"}
    )
    cluster.submit("render", nodes * 5, origin="In[4]", labels={"rack": "b"})
    cluster.lose(f"node-{nodes - 1}")
    for _ in range(12):
        for node in list(cluster.scheduler.state.nodes.values()):
            _measure(cluster, node, chance, {})
        cluster.advance(1)
    return cluster


def _measure(cluster, node, chance, others):
    """Report a use that goes with what the node has been given."""
    cpus = (node.spec.cpus - node.capacity.free["cpus"]) / 10_000
    gpus = []
    for index, free in node.capacity.gpu_free.items():
        share, foreign = 1 - free / 10_000, others.get(index, 0)
        load = share * chance.uniform(72, 99) + bool(foreign) * chance.uniform(30, 45)
        used = int(share * (58 + 9 * math.sin(index * 2 + len(node.leases))) * GB)
        gpus.append(m.GpuUsage(index, used + foreign, foreign, round(load)))
    processes = []
    for lease in node.leases:
        work = (lease.actor or lease.current).definition.task_spec
        reason = f"{work.kind} {work.name!r}, from {work.origin}"
        processes.append(m.Process(lease.pid, "busy", reason, lease.grant.cpus / 12_000, 9 * GB))
    cluster.report(
        node.name,
        cpu=cpus * chance.uniform(0.68, 0.9),
        memory=int(cpus * 5.3 * GB),
        stored=int(cpus * 1.4 * GB),
        store_budget=node.spec.memory * 3 // 10,
        gpus=tuple(gpus),
        processes=tuple(processes),
    )
