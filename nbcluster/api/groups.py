"""Placement groups."""

import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from nbcluster.api import actors, calls, session
from nbcluster.api.results import seconds
from nbcluster.client import refs, shipping
from nbcluster.client.refs import Ref, client_of, value_of
from nbcluster.errors import ClusterError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import a_kind, plural
from nbcluster.protocol.request import (
    GROUP_OPTIONS,
    STRATEGIES,
    Request,
    parse_bundle,
    parse_choice,
    parse_request,
)
from nbcluster.protocol.states import Status
from nbcluster.protocol.views import GroupInfo
from nbcluster.values.pickling import Pickled

MOST_BUNDLES = 10_000
_UNWANTED = "it was no longer wanted"


class _WatchedExit:
    """Makes `__exit__` a method whose bound form `__enter__` can watch.

    An interrupt can land before `__exit__`'s first line, where no `try` helps. But a `with` statement looks
    the method up before it calls `__enter__`, and lets go of it however the block ends. The bound form is a
    `partial`, which has no frame of its own, so no traceback keeps it alive.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, group: "PlacementGroup | None", owner: type | None = None) -> Callable[..., None]:
        if group is None:
            return self._method
        bound = partial(self._method, group)
        group._bound_exit = weakref.ref(bound)
        return bound


class PlacementGroup:
    """Resources that are reserved together. `nbc.placement_group()` makes one."""

    def __init__(self, ready: Ref[Any], summary: str) -> None:
        self._ready = ready
        self._summary = summary
        self._group_id = ready.id
        self._bound_exit: weakref.ref[Callable[..., None]] | None = None
        self._removal: weakref.finalize[Any, Any] | None = None
        """Removes the group if its `with` statement ends and `__exit__` has not done so."""

    @property
    def id(self) -> str:
        return self._group_id

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until every bundle is reserved. Raises TimeoutError, which says why, if time runs out."""
        client, limit = client_of(self._ready), seconds(timeout)
        deadline = math.inf if limit is None else time.monotonic() + limit
        client.wait([self._ready], 1, limit)
        # Its Ref settles only once, but a group that has lost a node waits again.
        while (story := client.why(self.id)).state is Status.WAITING:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"The group was not ready in time. {client.frontend.tell(story)}")
            with client.lending([self._ready.id], 1, False):
                time.sleep(0.1)
        if story.state is not Status.READY:
            if (value := value_of(self._ready)) and value.error:
                self._ready.result()
            raise ClusterError(f"This group cannot be waited for. {story.text}")
        return True

    def remove(self) -> None:
        """Give the resources back, cancelling its tasks and ending its actors. Safe to call at any time."""
        actors.end(self._ready, _UNWANTED)
        if self._removal:
            self._removal.detach()  # Python would swallow an interrupt that landed in it.

    def _info(self) -> GroupInfo:
        return client_of(self._ready).ask(m.DescribeGroup(self.id))

    def _tie_to_with_statement(self) -> None:
        """`ExitStack` has no bound `__exit__` at this point, and neither has code that enters by hand."""
        if self._bound_exit and (bound_exit := self._bound_exit()):
            send = client_of(self._ready).send
            self._removal = weakref.finalize(bound_exit, send, m.End(self.id, _UNWANTED))

    def __enter__(self) -> "PlacementGroup":
        try:
            self._tie_to_with_statement()
            self.wait()
        except BaseException:
            self.remove()
            raise
        return self

    @_WatchedExit
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        client = client_of(self._ready)
        try:
            while kind is None and not client.ended and (work := client.ask(m.ListGroupWork(self.id))):
                unfinished = [refs.restore(task, "a task in the group") for task in work]
                client.wait(unfinished, len(unfinished), None)
        finally:
            self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return PlacementGroup, (self._ready, self._summary)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<placement group {self._summary}>"


def placement_group(
    bundles: Sequence[Mapping[str, Any]], strategy: str = "pack", **options: Any
) -> PlacementGroup:
    """Reserve several bundles of resources, all together or not at all.

        with nbc.placement_group([{"cpus": 1, "gpus": 1}] * 2, strategy="strict_spread") as group:
            fit.options(group=group, bundle=0).remote(data)

    `pack` and `spread` prefer few or many nodes; `strict_pack` needs one node, and `strict_spread` a node
    for each bundle. `name=`, `priority=`, `node=` and `labels=` are as for a task. A group lasts until it
    is removed, or until the task, actor or notebook that made it ends.
    """
    if not isinstance(bundles, list | tuple):
        raise TypeError(f"bundles must be a list of dicts, such as [{{'cpus': 1}}], not {a_kind(bundles)}.")
    if not 0 < len(bundles) <= MOST_BUNDLES:
        raise ValueError(f"A group needs 1 to {MOST_BUNDLES:,} bundles, not {len(bundles):,}.")
    request = parse_request(options, GROUP_OPTIONS)
    strategy = parse_choice("strategy", strategy, STRATEGIES)
    return reserve(replace(request, bundles=tuple(map(parse_bundle, bundles)), strategy=strategy))


def reserve(request: Request) -> PlacementGroup:
    client = session.client()
    summary = f"{plural(len(request.bundles), 'bundle')}, {request.strategy}"
    name = request.name or f"group of {len(request.bundles)}"
    task_spec = calls.define(client, "group", name, request, client.frontend.origin(client.id), None)
    no_arguments = shipping.pack(client, Pickled(b""))
    # Not `client.submit`: an interrupt in there could lose the id of a group that has been asked for.
    group = PlacementGroup(client.new_ref(name), summary)
    try:
        client.send(m.Submit(group.id, task_spec.id, no_arguments, ()))
        return group
    except BaseException:
        client.send(m.End(group.id, _UNWANTED))
        raise
