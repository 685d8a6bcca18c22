"""`@nbc.remote`."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

from nbcluster.api.actors import ActorClass
from nbcluster.api.functions import RemoteFunction, without
from nbcluster.protocol.request import ACTOR_OPTIONS, parse_options
from nbcluster.values import super_calls

T = TypeVar("T")


class Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> ActorClass[T]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, target: Callable[..., T], /) -> RemoteFunction[T]: ...


@overload
def remote(target: type[T], /, **options: Any) -> ActorClass[T]: ...


@overload
def remote(target: Callable[..., T], /, **options: Any) -> RemoteFunction[T]: ...


@overload
def remote(**options: Any) -> Decorator: ...


def remote(target: Any = None, /, **options: Any) -> Any:
    """Make a function run as tasks, or a class as actors.

        @nbc.remote(gpus=1)
        def fit(data): ...

        ref = fit.remote(data)

    Options: cpus, gpus, gpu_ids, gpu_memory, memory, resources, node, labels, group, bundle, env, files,
    packages, time_limit, retries, priority and name. For a function also num_returns, and for a class
    restarts, concurrency, detached and if_exists.
    """
    if target is None:
        parse_options(without(options, "num_returns"), ACTOR_OPTIONS)
        return lambda target: remote(target, **options)
    if isinstance(target, RemoteFunction | ActorClass):
        return target.options(**options)
    if isinstance(target, type) and target.__module__ != "builtins":
        super_calls.bind(target)
        return ActorClass(target, options)
    if not callable(target):
        raise TypeError(
            f"remote takes a function or a class, not {target!r}. Options are keywords: remote(gpus=1)."
        )
    return RemoteFunction(target, options)
