"""One pod for each node. Kubernetes' client is slow to import, so only the pool's process does."""

from __future__ import annotations

import gzip
import re
import secrets
import shlex
import socket
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nbcluster.errors import ClusterError
from nbcluster.launch.engine import Engine, Order, Report, start_script
from nbcluster.launch.kubernetes import in_pod, litter, manifests, options
from nbcluster.launch.kubernetes.options import Json
from nbcluster.launch.left_running import Machine
from nbcluster.packages.bootstrap import PROGRESS
from nbcluster.protocol.settings import NodeSettings
from nbcluster.transport import cluster_file

if TYPE_CHECKING:
    from nbcluster.launch.kubernetes.job import PodJob

_POOL = "nbcluster/pool"
_DELETING_PATIENCE = 15.0


def _selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


class Kubernetes(Engine):
    OPTIONS = options.OPTIONS
    mailboxes = in_pod.MAILBOXES

    def __init__(
        self,
        node: NodeSettings,
        listen: str,
        image: str = "",
        namespace: str = "",
        context: str = "",
        node_selector: Json | None = None,
        tolerations: list[Json] | None = None,
        pod_template: Json | None = None,
        python: str = "",
        setup: str = "",
    ) -> None:
        options.need_client()
        self._template = pod_template or {}
        self._pod = manifests.with_options(self._template, image, node_selector or {}, tolerations or [])
        node = manifests.size_node(self._pod, node)
        super().__init__(replace(node, is_preemptible=True, shares_cores=True), listen)
        self.vague = manifests.has_other_devices(self._pod)
        self._namespace = namespace or self._pod.get("metadata", {}).get("namespace", "")
        self._context, self._python, self._setup = context, python, setup
        self._labels = {_POOL: secrets.token_hex(8)}
        self._jobs: dict[str, PodJob] = {}
        self._doomed: list[str] = []
        """Pods that are yet to be deleted, as the last try failed."""
        self._deleted_at = 0.0

    def open(self) -> str:
        from nbcluster.launch.kubernetes.api import Api
        from nbcluster.launch.kubernetes.job import delete_pod
        from nbcluster.launch.kubernetes.watcher import Watcher

        api = self._api = Api(self._context, self._namespace)
        pods = api.call("GET", "pods", labelSelector=_selector(litter.MANAGED))["items"]
        for pod in filter(litter.is_litter, pods):
            delete_pod(api, pod["metadata"]["name"])
        own_address = self._take_after_own_pod() if api.own_namespace else "127.0.0.1"
        self._rehearse()
        self._watcher = Watcher(api, _selector(self._labels))
        return f"[{own_address}]:0" if ":" in own_address else f"{own_address}:0"

    def _take_after_own_pod(self) -> str:
        """Returns its address."""
        from nbcluster.launch.kubernetes.api import Refused

        api = self._api
        try:
            own = api.own_pod()
        except Refused as error:
            if "image" in manifests.node_container(self._pod):
                return socket.gethostbyname(socket.gethostname())
            raise ClusterError(f"the notebook's own image is not known, so give image=. {error}") from None
        manifests.inherit(self._pod, own, is_neighbour=api.namespace == api.own_namespace)
        return str(own["status"]["podIP"])

    def _rehearse(self) -> None:
        """So that a mistake is raised now, and not when work first needs a node."""
        from nbcluster.launch.kubernetes.api import Refused

        name = self._new_name("rehearsal")
        bodies = {"pods": self._manifest(name), "secrets": {"metadata": {"name": name}}}
        for kind, body in bodies.items():
            try:
                self._api.call("POST", kind, body, dryRun="All", fieldValidation="Strict")
            except Refused as error:
                if not error.is_over_quota:
                    raise

    def _new_name(self, pool: str) -> str:
        return "-".join(["nbcluster", *re.findall("[a-z0-9]+", pool.lower()), secrets.token_hex(3)])

    def _manifest(self, name: str) -> Json:
        return manifests.node_pod(self._pod, name, litter.MANAGED | self._labels, litter.this_keeper())

    def _new_job(self, order: Order, name: str) -> PodJob:
        from nbcluster.launch.kubernetes.job import PodJob

        return PodJob(self._api, self._watcher, name, cluster_file.host_and_port(order.cluster.address))

    def start(self, order: Order) -> Report:
        job = self._new_job(order, self._new_name(order.settings.pool))
        named = Order(order.id, 1, replace(order.settings, name=job.name), order.cluster)
        script = start_script(self._setup, self._python, shlex.join(["-c", in_pod.BOOT, *named.arguments()]))
        if self._setup:
            script = f"echo '{PROGRESS}running setup='\n{script}"
        files = {manifests.SCRIPT: gzip.compress(script.encode(), 6), in_pod.KEYS: order.keys}
        job.create(self._manifest(job.name), files)
        self._jobs[order.id] = job
        return job.report(lacks_its_node=True)

    def poll(self, jobs: Collection[str]) -> dict[str, Report]:
        if self._doomed and time.monotonic() > self._deleted_at + _DELETING_PATIENCE:
            self._delete()
        self._watcher.keep_only({job.uid for job in self._jobs.values()})
        return {name: job.report(name in jobs) for name, job in self._jobs.items()}

    def log(self, job: str) -> str:
        return self._jobs[job].log() if job in self._jobs else ""

    def stop(self, jobs: Collection[str]) -> None:
        stopped = [self._jobs.pop(job) for job in jobs if job in self._jobs]
        for job in stopped:
            job.leave()
        self._doomed += (job.name for job in stopped if job.may_exist)
        self._delete()

    def _delete(self) -> None:
        from nbcluster.launch.kubernetes.job import delete_pod

        with ThreadPoolExecutor(4) as threads:
            are_gone = list(threads.map(lambda name: delete_pod(self._api, name), self._doomed))
        self._doomed = [name for name, is_gone in zip(self._doomed, are_gone, strict=True) if not is_gone]
        self._deleted_at = time.monotonic()

    def close(self) -> None:
        deadline = time.monotonic() + _DELETING_PATIENCE
        while self._doomed and time.monotonic() < deadline:
            time.sleep(1)
            self._delete()
        if self._doomed:
            command = f"kubectl delete pod -n {self._api.namespace} {' '.join(self._doomed)}"
            raise ClusterError(f"its pods could not be deleted, so run `{command}`")

    def ticket(self, job: str) -> tuple[str, dict[str, Any]]:
        with suppress(ClusterError):  # It is tried again at the next call.
            self._jobs[job].detach()
        place = {"namespace": self._api.namespace, "context": self._api.context}
        return self._jobs[job].name, {"pod_template": self._template, **{k: v for k, v in place.items() if v}}

    def resume(self, order: Order, machine: Machine) -> Report:
        from nbcluster.launch.kubernetes.api import Refused

        job = self._new_job(order, machine.ticket)
        try:
            job.invite(order.invitation, self._labels | {"nbcluster/invitation": secrets.token_hex(4)})
        except Refused as error:
            if error.status != 404:
                raise
            return Report(f"pod {job.name} has ended", ended=True)
        self._jobs[order.id] = job
        return Report(f"the node in pod {job.name} has been asked to join")

    def leave(self, jobs: Collection[str]) -> None:
        for job in jobs:
            self._jobs.pop(job).leave()
