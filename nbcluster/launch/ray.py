"""Nodes inside Ray actors that hold their resources, so that Ray's autoscaler provides the machines.

The pool's process is Ray's driver. The notebook never imports Ray, and the actors end with the driver.
"""

import contextlib
import importlib.util
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection
from typing import Any, ClassVar

from msgspec.structs import replace

from nbcluster.errors import ClusterError
from nbcluster.launch.engine import LOG_TAIL, Engine, Order, Report, tail
from nbcluster.protocol import amounts
from nbcluster.protocol.amounts import UNIT, listed, show_resource
from nbcluster.protocol.request import Parser
from nbcluster.protocol.settings import NodeSettings
from nbcluster.transport import cluster_file


class NodeActor:
    """Runs a node as a child, which ends when this process does, as its standard input then closes."""

    def __init__(self) -> None:
        self._node: subprocess.Popen[bytes] | None = None

    def run(self, arguments: list[str], cluster: bytes) -> tuple[int, str]:
        with tempfile.TemporaryFile() as output:
            # In a session of its own, so that it can clear up when Ray kills this process's group.
            node = self._node = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                start_new_session=True,
            )
            assert node.stdin
            with contextlib.suppress(BrokenPipeError):
                node.stdin.write(cluster)
            return node.wait(), tail(output.fileno())

    def stop(self) -> None:
        if self._node:
            self._node.terminate()


class Ray(Engine):
    OPTIONS: ClassVar[dict[str, Parser]] = {"address": amounts.parse_text}

    def __init__(self, node: NodeSettings, listen: str, address: str = "auto") -> None:
        if not importlib.util.find_spec("ray"):
            raise ClusterError("A ray pool needs Ray. Install it with: pip install 'nbcluster[ray]'")
        super().__init__(replace(node, cpus=node.cpus or UNIT, gpu_ids=None if node.gpus else ()), listen)
        self._address = address
        self._jobs: dict[str, tuple[Any, Any]] = {}
        self._logs: dict[str, str] = {}

    def open(self) -> str:
        import ray

        try:
            # Ray itself tries a closed port for many minutes.
            with contextlib.suppress(ValueError):
                address = cluster_file.tcp_address(self._address.removeprefix("ray://"))
                socket.create_connection(cluster_file.host_and_port(address), timeout=10).close()
            ray.init(self._address, log_to_driver=False, logging_level="error")
        except Exception as error:
            raise ClusterError(f"Ray cannot be reached at {self._address}: {error}") from None
        return super().open() if "://" in self._address else f"{ray.util.get_node_ip_address()}:0"

    def start(self, order: Order) -> Report:
        import ray

        node = order.settings
        wanted = {"num_cpus": node.cpus / UNIT, "num_gpus": node.gpus, "memory": node.memory or None}
        try:
            maker = ray.remote(NodeActor).options(**wanted, max_concurrency=2, scheduling_strategy="SPREAD")
            actor = maker.remote()
        except (ValueError, ray.exceptions.RayError) as error:
            raise ClusterError(f"Ray refused the actor: {error}") from None
        self._jobs[order.id] = actor, actor.run.remote(order.arguments(), order.keys)
        held = {"cpus": node.cpus, "gpus": node.gpus * UNIT, "memory": node.memory}
        what = listed(show_resource(name, amount) for name, amount in held.items() if amount)
        return Report(f"Ray has been asked for an actor with {what}")

    def poll(self, jobs: Collection[str]) -> dict[str, Report]:
        import ray

        reports = {}
        for job in jobs:
            try:
                code, self._logs[job] = ray.get(self._jobs[job][1], timeout=0)
                reports[job] = Report(f"the node in a Ray actor ended with code {code}", ended=True)
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.RayError as error:
                self._logs[job] = str(error)[-LOG_TAIL:]
                reports[job] = Report("a node's Ray actor died", ended=True)
        return reports

    def log(self, job: str) -> str:
        return self._logs.get(job, "")

    def stop(self, jobs: Collection[str]) -> None:
        import ray

        stopping = [self._jobs.pop(job) for job in jobs]
        for job in jobs:
            self._logs.pop(job, None)
        for actor, _ in stopping:
            actor.stop.remote()
        if stopping:
            # Ray must not give the resources to others while the node's work still uses them.
            ray.wait([ending for _, ending in stopping], num_returns=len(stopping), timeout=4)
        for actor, _ in stopping:
            ray.kill(actor)

    def close(self) -> None:
        import ray

        ray.shutdown()
