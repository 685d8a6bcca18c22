"""A Ray head that has no CPUs, with nodes of one CPU, and Ray's defaults for faults."""

import logging
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

from tests.support.hosts import end


class Machines:
    get = staticmethod(ray.get)

    def __init__(self, cluster, folder):
        self._cluster, self.folder = cluster, Path(folder)

    def task(self, function):
        return ray.remote(num_cpus=1)(function).remote

    def add_node(self):
        return self._cluster.add_node(num_cpus=1)

    def wait_without_reading(self, ref):
        ray.wait([ref], fetch_local=False)

    def kill(self, node):
        parents = [psutil.Process(it.process.pid) for kind in node.all_processes.values() for it in kind]
        end([*parents, *(child for parent in parents for child in parent.children(recursive=True))])

    def count_nodes(self):
        return sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())


@contextmanager
def started():
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        try:
            ray.init(cluster.address, logging_level=logging.ERROR)
            yield Machines(cluster, folder)
        finally:
            ray.shutdown()
            cluster.shutdown()
