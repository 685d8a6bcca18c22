"""Running something exactly once on each node."""

import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from nbcluster.api import calls, session
from nbcluster.api.eager_map import outcomes
from nbcluster.api.functions import RemoteFunction
from nbcluster.client import shipping
from nbcluster.client.client import Client
from nbcluster.client.refs import cancel_all
from nbcluster.errors import ClusterError, UnschedulableError, with_results
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT, listed
from nbcluster.protocol.request import Request, parse_request, parse_switch
from nbcluster.protocol.states import NodeState
from nbcluster.protocol.views import NodeInfo
from nbcluster.values import pickling

T = TypeVar("T")


def matching_nodes(client: Client, request: Request) -> list[NodeInfo]:
    return [
        node
        for node in client.ask(m.ListNodes())
        if node.alive and node.state != NodeState.DRAINING and request.node in ("", node.name)
        if all(node.labels.get(key) == value for key, value in request.labels)
    ]


def places(client: Client, request: Request, each: str) -> dict[str, Request]:
    """The request for each matching `node` or `gpu`, by the node's name or by `node:gpu`."""
    found: dict[str, Request] = {}
    for node in matching_nodes(client, request):
        gpus = [gpu.index for gpu in node.gpus if gpu.index in request.gpu_ids or not request.gpu_ids]
        if each == "gpu":
            share = request.gpus % UNIT
            found |= {
                f"{node.name}:{n}": replace(request, node=node.name, gpu_ids=(n,), gpus=share) for n in gpus
            }
        elif len(gpus) >= request.gpu_count:
            found[node.name] = replace(request, node=node.name, reserve_nothing=True)
    return found


def capacity(client: Client, request: Request) -> int:
    """How many such tasks the nodes that are here could run at once, and at least 1."""
    count = 0
    for node in matching_nodes(client, request):
        fits = [node.cpus * UNIT // (request.cpus or UNIT), node.memory // (request.memory or 1)]
        if request.wants_gpu:
            gpus = len(request.gpu_ids or node.gpus) * UNIT * bool(node.gpus)
            fits.append(gpus // (request.gpus or request.gpu_count * UNIT))
        fits += (node.resources.get(name, 0) * UNIT // amount for name, amount in request.resources)
        count += int(min(fits))
    return max(1, count)


def on_each_node(
    function: Callable[..., T],
    /,
    *args: Any,
    labels: Mapping[str, str] | None = None,
    on_join: bool = False,
    **kwargs: Any,
) -> dict[str, T]:
    """Run a function exactly once on every node, and return `{node name: result}`.

        nbc.on_each_node(copy_data, "a.csv")

    It reserves nothing, so it also runs on a full cluster, and it is never retried. `labels=` narrows it to
    some nodes. `on_join=True` also runs it on each later node, before that node's first work.

    If it fails anywhere, the first error is raised once all have finished. The error names the nodes,
    and has every node's outcome in `.results`.
    """
    if isinstance(function, RemoteFunction):
        function = function._function
    if not callable(function):
        raise TypeError(f"on_each_node takes a function, not {function!r}.")
    parse_switch("on_join", on_join)
    client, name = session.client(), calls.name_of(function)
    request = parse_request({"labels": labels}, reserve_nothing=True)
    nodes = [node.name for node in matching_nodes(client, request)]
    if not nodes and not on_join:
        raise UnschedulableError(
            f"{name} has nowhere to run: no live node{' has those labels' * bool(labels)}."
        )
    call, deps = calls.arguments(name, args, kwargs, function)
    value = shipping.pack(client, call)  # Once, however many nodes there are.
    origin, runtime_env = client.frontend.origin(client.id), client.runtime_env()
    refs = []
    for node in nodes:
        task_spec = calls.define(client, "task", name, replace(request, node=node), origin, runtime_env)
        refs.append(client.new_ref(name))
        client.send(m.Submit(refs[-1].id, task_spec.id, value, deps))
    if on_join:
        task_spec = calls.define(client, "task", name, request, origin, runtime_env)
        client.send(
            m.OnJoin(task_spec.id, value, deps, tuple(nodes), _key(function, (args, kwargs, request.labels)))
        )
    try:
        client.wait(refs, len(refs), None)
    except BaseException:
        cancel_all(client, refs)
        raise
    results, errors = outcomes(refs)
    by_node = dict(zip(nodes, results, strict=True))
    if errors:
        failed = [node for node, result in by_node.items() if any(result is error for error in errors)]
        raise with_results(_naming(errors[0], f"{name} failed on {listed(failed, most=20)}"), by_node)
    return by_node


def _key(function: Any, details: object) -> str:
    """The same for a call that is made again, also after its function was edited."""
    if not isinstance(function, types.FunctionType) or "<" in function.__qualname__:
        return ""
    digest = pickling.dumps(details).digest().hex()
    return f"{function.__module__}.{function.__qualname__} {digest}"


def _naming(error: Exception, where: str) -> Exception:
    """The error itself if its message can carry the nodes' names; else one that has it as its cause."""
    if _extend_message(error, where):
        return error
    wrapper = ClusterError(f"{where}: {error!r}")
    wrapper.__cause__ = error
    return wrapper


def _extend_message(error: Exception, where: str) -> bool:
    """False, with the error as it was, if it has no attribute that its message is made from."""
    args = error.args
    if isinstance(error, OSError) and error.strerror:
        return _set_if_shown(error, "strerror", f"{error.strerror} ({where})")
    if len(args) > 1 or isinstance(error, KeyError) or not all(isinstance(arg, str) for arg in args):
        return False
    return _set_if_shown(error, "args", (f"{args[0]} ({where})" if args else where,))


def _set_if_shown(error: Exception, attribute: str, value: object) -> bool:
    """A class with its own `__str__` may or may not show an attribute, and only trying it tells which."""
    old_value, old_message = getattr(error, attribute), str(error)
    setattr(error, attribute, value)
    if str(error) != old_message:
        return True
    setattr(error, attribute, old_value)
    return False
