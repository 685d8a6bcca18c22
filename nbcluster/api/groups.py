"""Placement groups."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from nbcluster.api import actors, calls, session
from nbcluster.api.results import seconds
from nbcluster.client import refs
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


class PlacementGroup:
    """Resources that are reserved together. `nbc.placement_group()` makes one."""

    def __init__(self, ready: Ref[Any], summary: str) -> None:
        self._ready = ready
        self._summary = summary
        self._group_id = ready.id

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
        actors.end(self._ready, "it was no longer wanted")

    def _info(self) -> GroupInfo:
        return client_of(self._ready).ask(m.DescribeGroup(self.id))

    def __enter__(self) -> "PlacementGroup":
        try:
            self.wait()
        except BaseException:
            self.remove()
            raise
        return self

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
    return PlacementGroup(client.submit(task_spec, name, Pickled(b"")), summary)
