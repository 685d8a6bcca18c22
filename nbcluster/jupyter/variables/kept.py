"""A plain worker that holds what its cell could not pickle. To the variables it is like a workspace."""

from typing import Any

from msgspec.structs import replace

from nbcluster.api import calls
from nbcluster.cells.messages import KeptWorker
from nbcluster.client.client import Client
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref
from nbcluster.jupyter.variables.locations import WorkspaceProcess
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import plural, show_ids
from nbcluster.protocol.request import Request
from nbcluster.worker import cell


def resources_of(request: Request) -> Request:
    return replace(request, time_limit=0.0, retries=0, priority=0, name="")


class KeptProcess(WorkspaceProcess):
    """`%cluster keep` gives it an actor, and from then on it is an ordinary workspace's."""

    def __init__(self, client: Client, node: str, worker: KeptWorker, request: Request, label: str) -> None:
        super().__init__("")
        self.title, self.its_cells = f"the worker of {label}", "a plain `%%remote` cell"
        self.client, self.node, self.worker = client, node, worker
        self.request = resources_of(request)
        """What a cell that asks for nothing gets here."""

    @property
    def is_kept(self) -> bool:
        return self.actor is None

    def note_cell(self, worker: KeptWorker, request: Request) -> None:
        if worker.gpus != self.worker.gpus:
            self.request = replace(resources_of(request), node=self.request.node, worker="")
        self.worker = worker

    def misfit(self, asked: Request) -> str:
        """Why a cell with this request cannot run here, if it cannot."""
        gpus = self.worker.gpus
        if asked.node not in ("", self.node):
            return f"is on node {self.node}"
        if asked.env not in ((), self.request.env):
            return "was started with another --env"
        if asked.packages not in ((), self.request.packages):
            return "was started with other --packages"
        if asked.wants_gpu and not gpus and self.worker.has_loaded_cuda:
            return "has loaded CUDA without a GPU"
        if asked.wants_gpu and gpus and (asked.gpu_count != len(gpus) or set(asked.gpu_ids) - set(gpus)):
            return f"has {plural(len(gpus), 'GPU')} ({show_ids(gpus)})"
        return ""

    def request_for(self, asked: Request) -> Request:
        own, gpus = self.request, self.worker.gpus
        if resources_of(asked) == Request():
            asked = replace(own, time_limit=asked.time_limit, retries=asked.retries, priority=asked.priority)
        if gpus and not asked.wants_gpu:
            asked = replace(asked, gpus=own.gpus, gpu_memory=own.gpu_memory)
        return replace(asked, node=self.node, worker=self.worker.id, gpu_ids=gpus or asked.gpu_ids)

    def has_ended(self) -> bool:
        if not self.is_kept:
            return super().has_ended()
        if self.client.ended:
            self.ending = self.ending or "Its cluster has been shut down or lost."
        elif not self.ending:
            self.client.ask(m.Ping())  # The news of its end would come before the answer.
        return bool(self.ending)

    def call(self, method: str, name: str, *args: Any) -> Ref[Any]:
        if not self.is_kept:
            return super().call(method, name, *args)
        return self._run(name, cell.call_kept, method, *args)

    def release(self) -> None:
        self.ending = "That worker was let go, as no variable needed it."
        if not self.client.lost:
            self._run("freeing variables", cell.release_kept)

    def _run(self, name: str, function: Any, *args: Any) -> Ref[Any]:
        client = self.client
        request = Request(cpus=0, node=self.node, worker=self.worker.id, reserve_nothing=True)
        origin = Origin(client.frontend.origin(client.id).tag, self.title)
        task_spec = calls.define(client, "task", name, request, origin, None)
        return client.submit(task_spec, name, *calls.arguments(name, args, {}, function))
