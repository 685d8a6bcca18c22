"""What the card of an actor, a group, a Ref or a remote variable says.

A view remembers an id or a weak reference, never the handle: a card must not keep anything alive.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from nbcluster.api.actors import ActorHandle
from nbcluster.api.groups import PlacementGroup
from nbcluster.cells.stand_ins import Facts, RemoteVariable
from nbcluster.client import loading
from nbcluster.client.client import Client
from nbcluster.client.refs import Ref, client_of, name_of, value_of
from nbcluster.errors import ClusterLostError, ObjectLostError
from nbcluster.jupyter.panel.failures import error_line, traceback
from nbcluster.jupyter.panel.markup import Html, badge, dotted, join, printable, sentences, style, tag
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_ids
from nbcluster.protocol.states import ActorState, GroupState, Status

_PATIENCE = 1.0
_MOST_METHODS, _MOST_BUNDLES = 24, 8
_UNFINISHED = (Status.WAITING, Status.RUNNING, Status.RESTARTING)


@dataclass(frozen=True)
class Look:
    state: str = ""
    text: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    failure: str = ""
    final: bool = False


@dataclass(frozen=True)
class CardView:
    key: str
    kind: str
    name: str
    look: Callable[[], Look]
    """Raises TimeoutError or ClusterLostError if the head does not answer."""
    client: Client | None = None
    methods: dict[str, str] = field(default_factory=dict)


def draw(view: CardView, look: Look) -> Html:
    title = tag(".title", tag("b", view.name), tag("span.dim", view.kind), look.state and badge(look.state))
    facts = [tag("", tag(".label", label), text) for label, text in look.facts.items() if text]
    methods = [tag("code", name, title=doc) for name, doc in list(view.methods.items())[:_MOST_METHODS]]
    if len(view.methods) > _MOST_METHODS:
        methods.append(tag("span.dim", f"and {len(view.methods) - _MOST_METHODS:,} more"))
    card = tag(
        ".root.card",
        title,
        tag(".facts", facts) if facts else None,
        look.text and tag(".story", sentences(look.text)),
        traceback(look.failure),
        tag(".methods", tag("span.label", "Methods"), methods) if methods else None,
    )
    return join([style("theme", "card"), card])


def describe(view: CardView, look: Look) -> str:
    """For the saved notebook. It leaves out the story of unfinished work, whose times never stand still."""
    lines = [f"{view.name} ({view.kind})" + f": {look.state}" * bool(look.state)]
    lines += (f"  {label}: {text}" for label, text in look.facts.items() if text)
    if look.failure:
        lines.append(f"  {error_line(look.failure)}")
    elif look.text and look.state not in _UNFINISHED:
        lines.append(f"  {look.text}")
    return printable("\n".join(lines))


def _why(client: Client, subject: str) -> tuple[str, str]:
    story = client.ask(m.Why(subject), _PATIENCE)
    if story.state is Status.UNKNOWN:
        return "gone", "The cluster no longer remembers it."
    return story.state, client.frontend.tell(story)


def _gpus(ids: list[int], simulated: bool) -> str:
    return f"{'simulated ' * simulated}GPU {show_ids(ids)}" if ids else ""


def actor(handle: ActorHandle) -> CardView:
    held = handle._actor
    look = partial(_actor, client_of(held), held.id)
    return CardView(held.id, "actor", handle._label, look, client_of(held), handle._methods)


def _actor(client: Client, actor_id: str) -> Look:
    try:
        info = client.ask(m.DescribeActor(actor_id), _PATIENCE)
    except LookupError:
        info = None
    if info is None or info.state == ActorState.DEAD:
        return Look(*_why(client, actor_id), final=True)
    cores = f"core{'s' * (len(info.cpu_ids) > 1)} {show_ids(info.cpu_ids)}" * bool(info.cpu_ids)
    facts = {
        "Place": dotted(
            info.node, _gpus(info.gpu_ids, info.simulated), cores, f"pid {info.pid}" * bool(info.pid)
        ),
        "Resources": info.request,
        "Queued calls": f"{info.queued:,}",
        "Restarts": f"{info.restarts:,}",
    }
    return Look(info.state, "" if info.node else _why(client, actor_id)[1], facts)


def group(handle: PlacementGroup) -> CardView:
    ready = handle._ready
    look = partial(_group, client_of(ready), ready.id)
    return CardView(ready.id, "placement group", name_of(ready), look, client_of(ready))


def _group(client: Client, group_id: str) -> Look:
    try:
        info = client.ask(m.DescribeGroup(group_id), _PATIENCE)
    except LookupError:
        info = None
    if info is None or info.state == GroupState.REMOVED:
        return Look(*_why(client, group_id), final=True)
    facts = {"Strategy": info.strategy}
    for number, asked in enumerate(info.bundles[:_MOST_BUNDLES]):
        place = dotted(info.nodes[number], _gpus(info.gpu_ids[number], info.simulated)) if info.nodes else ""
        facts[f"Bundle {number}"] = f"{asked} on {place}" if place else asked
    if len(info.bundles) > _MOST_BUNDLES:
        facts["More bundles"] = f"{len(info.bundles) - _MOST_BUNDLES:,}"
    return Look(info.state, "" if info.nodes else _why(client, group_id)[1], facts)


def ref(handle: Ref[Any]) -> CardView:
    return CardView(
        handle.id, type(handle).__name__, name_of(handle), _RefWatch(handle).look, client_of(handle)
    )


class _RefWatch:
    """A large value stays on a node, so its card goes on looking after the task has ended."""

    def __init__(self, handle: Ref[Any]) -> None:
        self._client, self._id, self._handle = client_of(handle), handle.id, weakref.ref(handle)
        self._done: Look | None = None

    def look(self) -> Look:
        look = self._done or Look(*_why(self._client, self._id))
        # The head answers in order, so an outcome that it has just spoken of is here by now.
        value = value_of(held) if (held := self._handle()) else None
        if look.state == Status.FAILED and value and value.error == m.RAISED:
            return Look(look.state, failure=value.note, final=True)
        if look.state == Status.DONE and held and value and value.segment:
            self._done = look
            return self._stored(look, held, value.segment)
        return replace(look, final=look.state not in _UNFINISHED)

    def _stored(self, done: Look, handle: Ref[Any], segment: str) -> Look:
        if self._client.ended:
            return Look(Status.LOST, "Its value lived in a cluster that has ended.", final=True)
        if not (loss := self._client.ask(m.Locate(segment), _PATIENCE).lost):
            return done
        latest = loading.refresh(self._client, handle, _PATIENCE)
        if latest and (latest.error or latest.segment == segment):
            return Look(Status.LOST, latest.note or loss, final=True)
        self._done = None
        return Look(*_why(self._client, self._id))


def variable(stand_in: RemoteVariable) -> CardView:
    return CardView(
        "", "remote variable", stand_in._facts()["Name"], partial(_variable, weakref.ref(stand_in))
    )


def _variable(stand_in: Callable[[], RemoteVariable | None]) -> Look:
    held = stand_in()
    loss = "" if held is None else _loss(held._version)
    # Checked after the loss, as closing a workspace fetches its variables and then ends it.
    if held is None or held._version.has_successor:
        return Look(text="The notebook has since fetched, replaced or deleted it.", final=True)
    if loss:
        return Look(Status.LOST, loss, {"Value": held._version.about})
    facts = held._facts()
    del facts["Name"]
    return Look(text=facts.pop("Note", ""), facts=facts)


def _loss(version: Facts) -> str:
    """The notebook learns of a loss only when it needs the value, so the head is asked."""
    problem, holder = version.problem(), version.subject
    if isinstance(problem, ObjectLostError | ClusterLostError):
        return str(problem)
    if holder is None:
        return ""
    state, text = _why(client_of(holder), holder.id)
    return text if state in (Status.LOST, Status.DEAD) else ""
