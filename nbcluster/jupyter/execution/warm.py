"""Warm workers, which have stored values on their GPUs: sending cells there, and freeing them."""

from collections.abc import Collection
from typing import NamedTuple

from nbcluster.client.client import Client
from nbcluster.jupyter.execution.arrival import Arrival
from nbcluster.jupyter.execution.planning import Plan
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import versions_in
from nbcluster.protocol import messages as m


class _Held(NamedTuple):
    client: Client
    keys: set[str]
    names: set[str]


class WarmWorkers:
    """This is only a guess at what they have: a worker checks each tensor, and loads what it lacks."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._by_worker: dict[str, _Held] = {}
        """The one that ran a cell last comes first."""

    def best_for(self, plan: Plan, assigned: Collection[str]) -> str:
        """The one with most of the cell's inputs, or else one whose values the cell replaces."""
        scores = {
            worker: (sum(plan.on_gpu.get(key, 0) for key in held.keys), not held.names.isdisjoint(assigned))
            for worker, held in self._by_worker.items()
        }
        return max((worker for worker in scores if any(scores[worker])), key=scores.__getitem__, default="")

    def after_cell(self, client: Client, arrival: Arrival) -> None:
        if worker := arrival.outcome.warm_worker:
            values = [*arrival.plan.versions.items(), *versions_in(arrival.assigned)]
            on_gpu = [(name, it.location.key) for name, it in values if it.location and it.location.gpu]
            keys = {*arrival.plan.on_gpu, *(key for _, key in on_gpu)}
            others = {key: each for key, each in self._by_worker.items() if key != worker}
            self._by_worker = {worker: _Held(client, keys, {name for name, _ in on_gpu}), **others}

    def tidy(self) -> None:
        if not self._by_worker:
            return
        variables = self._variables
        with variables.lock:
            namespace = variables.namespace.copy()
            alive = variables.table.retained(None, namespace, namespace).keys
            for worker, held in list(self._by_worker.items()):
                if held.keys.isdisjoint(alive):
                    del self._by_worker[worker]
                    if not held.client.lost:
                        held.client.send(m.Cool(worker))
