"""Use a cluster from a notebook.

    %load_ext nbcluster

    %%remote --gpus 1
    model = train(X, y)

Or, in any Python program:

    import nbcluster as nbc

    @nbc.remote(cpus=2)
    def fit(data): ...

    nbc.get(fit.remote(data))

The names in `__all__` and `nbcluster.engines` are the whole public API. Every other submodule is private.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("nbcluster does not run on Windows itself. Use it inside WSL.")

from nbcluster._imports import Around, finder, is_local, when_imported
from nbcluster.errors import (
    ActorDiedError,
    AuthenticationError,
    ClusterError,
    ClusterLostError,
    DeadlockError,
    MemoryLimitError,
    ObjectLostError,
    SerializationError,
    TimeLimitError,
    UnschedulableError,
    WorkerLostError,
)

if TYPE_CHECKING:
    from nbcluster.api.actor_pool import ActorPool
    from nbcluster.api.actors import ActorHandle, get_actor, kill
    from nbcluster.api.decorator import remote
    from nbcluster.api.each_node import on_each_node
    from nbcluster.api.eager_map import partial_results
    from nbcluster.api.executor import Executor
    from nbcluster.api.groups import PlacementGroup, placement_group
    from nbcluster.api.machines import add_nodes, remove_nodes, wait_for_nodes
    from nbcluster.api.notebook_cells import peek
    from nbcluster.api.own_state import add_state
    from nbcluster.api.reports import metrics, report
    from nbcluster.api.results import as_completed, get, put, wait
    from nbcluster.api.session import connect, init, shutdown
    from nbcluster.api.stacks import stack
    from nbcluster.api.state import actors, context, groups, nodes, resources, tasks, why, workers
    from nbcluster.api.studies import optimize
    from nbcluster.cells.stand_ins import Gathered, RemoteVariable
    from nbcluster.client.refs import Ref
    from nbcluster.client.streams import Stream
    from nbcluster.jupyter.panel import panel

__version__ = "0.1.0"
__all__ = [
    "ActorDiedError",
    "ActorHandle",
    "ActorPool",
    "AuthenticationError",
    "ClusterError",
    "ClusterLostError",
    "DeadlockError",
    "Executor",
    "Gathered",
    "MemoryLimitError",
    "ObjectLostError",
    "PlacementGroup",
    "Ref",
    "RemoteVariable",
    "SerializationError",
    "Stream",
    "TimeLimitError",
    "UnschedulableError",
    "WorkerLostError",
    "actors",
    "add_nodes",
    "add_state",
    "as_completed",
    "connect",
    "context",
    "get",
    "get_actor",
    "groups",
    "init",
    "kill",
    "metrics",
    "nodes",
    "on_each_node",
    "optimize",
    "panel",
    "partial_results",
    "peek",
    "placement_group",
    "put",
    "remote",
    "remove_nodes",
    "report",
    "resources",
    "shutdown",
    "stack",
    "tasks",
    "wait",
    "wait_for_nodes",
    "why",
    "workers",
]

_MODULES = {
    "api.actor_pool": ("ActorPool",),
    "api.actors": ("ActorHandle", "get_actor", "kill"),
    "api.decorator": ("remote",),
    "api.each_node": ("on_each_node",),
    "api.eager_map": ("partial_results",),
    "api.executor": ("Executor",),
    "api.groups": ("PlacementGroup", "placement_group"),
    "api.machines": ("add_nodes", "remove_nodes", "wait_for_nodes"),
    "api.notebook_cells": ("peek",),
    "api.own_state": ("add_state",),
    "api.reports": ("metrics", "report"),
    "api.results": ("as_completed", "get", "put", "wait"),
    "api.session": ("connect", "init", "shutdown"),
    "api.stacks": ("stack",),
    "api.state": ("actors", "context", "groups", "nodes", "resources", "tasks", "why", "workers"),
    "api.studies": ("optimize",),
    "cells.stand_ins": ("Gathered", "RemoteVariable"),
    "client.refs": ("Ref",),
    "client.streams": ("Stream",),
    "jupyter.panel": ("panel",),
}
_FROM_RAY = {
    "available_resources": "nbc.resources().free",
    "cancel": "ref.cancel()",
    "cluster_resources": "nbc.resources().total",
    "get_gpu_ids": "nbc.context().gpu_ids",
    "get_runtime_context": "nbc.context()",
    "is_initialized": "nbc.init(), which does nothing if the same cluster is running",
}


def _load(name: str) -> Any:
    """Import on first use, so that the head, nodes and workers pay only for what they run."""
    for module, names in _MODULES.items():
        if name in names:
            if "IPython" in sys.modules:
                # Output must reach the right cell even if the extension was never loaded.
                importlib.import_module("nbcluster.jupyter.frontend").attach()
            value = globals()[name] = getattr(importlib.import_module(f"nbcluster.{module}"), name)
            return value
    hint = f". Use {_FROM_RAY[name]}." if name in _FROM_RAY else ""
    raise AttributeError(f"module 'nbcluster' has no attribute {name!r}{hint}")


if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext nbcluster` calls. It registers the magics, and starts nothing."""
    importlib.import_module("nbcluster.jupyter.magics").register(shell)


def _joblib_backend(**options: Any) -> Any:
    _load("init")
    return importlib.import_module("nbcluster.api.joblib_backend").Backend(**options)


@contextmanager
def _noting_globals(module: Any) -> Iterator[None]:
    yield
    importlib.import_module("nbcluster.process_state.local_modules").track(module)


def _watch_local_modules(spec: Any) -> Around | None:
    return _noting_globals if is_local(spec.name, spec.origin) else None


finder.watchers.append(_watch_local_modules)
when_imported("joblib", lambda joblib: joblib.register_parallel_backend("nbcluster", _joblib_backend))
