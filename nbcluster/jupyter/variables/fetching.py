"""Bringing values from the cluster into this process. Nothing here binds a name."""

import time
from collections.abc import Callable
from itertools import chain
from typing import Any

from nbcluster import system
from nbcluster.api import session
from nbcluster.cells import pickled_variables
from nbcluster.cells.analysis.mentions import Mentions
from nbcluster.cells.inputs import quoted
from nbcluster.cells.messages import LARGE, SMALL, Export, is_variable
from nbcluster.cells.pickled_variables import LoadedVariables
from nbcluster.cells.pickler import Borrowed, Namespace
from nbcluster.client import shipping
from nbcluster.client.refs import Ref, client_of, value_of
from nbcluster.errors import ClusterError, SerializationError
from nbcluster.jupyter.output.status_line import StatusLine
from nbcluster.jupyter.variables.copies import Copy
from nbcluster.jupyter.variables.events import Fetched
from nbcluster.jupyter.variables.locations import InWorkspace, Stored
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_size
from nbcluster.values import pickling
from nbcluster.values.pickling import Pickled


def download(ref: Ref[Any], names: list[str], line: StatusLine, limited: bool = False) -> Any:
    """The Ref's value, with progress. `limited` applies `fetch_limit`."""
    client, what = client_of(ref), quoted(names) or "the cell's changes"
    while not client.wait([ref], 1, 1):
        if story := client.glance(ref.id):
            line.say(f"Fetching {what}. {client.frontend.tell(story)}")
    value = value_of(ref)
    assert value
    if value.error or not value.segment:
        return ref.result()
    place = client.ask(m.Locate(value.segment))
    far = place.sources and all(source.machine != system.machine_id() for source in place.sources)
    if limited and far and place.size > (limit := session.current().config.fetch_limit):
        raise ClusterError(
            f"{what} is {show_size(place.size)}, on another machine, and fetch_limit is {show_size(limit)}. "
            f"Put %%remote above this cell, or fetch it anyway with `%cluster fetch {names[0]}`."
        )
    return pickling.loads(shipping.unpack(client, value, _progress(line, what, place.size)))


def _progress(line: StatusLine, what: str, size: int) -> Callable[..., None]:
    due = 0.0

    def show(done: int, *_: object) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 0.2
            line.say(f"Fetching {what}: {show_size(done)} of {show_size(size)}", done / size)

    return show


def _load(pickled: Pickled, names: list[str], namespace: Namespace, borrowed: Borrowed) -> LoadedVariables:
    try:
        return pickled_variables.load(pickled, namespace, borrowed)
    except Exception as error:
        raise SerializationError(
            f"{quoted(names)} cannot be loaded in the notebook ({type(error).__name__}: {error}). "
            "Remote cells can still use it."
        ) from None


def from_store(
    location: Stored, names: list[str], namespace: Namespace, line: StatusLine, limited: bool
) -> Fetched:
    pickled = download(location.ref, names, line, limited)
    values, listing, classes = _load(pickled, names, namespace, location.borrowed)
    # The stored pickle can serve as an input again, unless it needs other objects in order to load.
    serves_again = not location.borrowed and all(map(is_variable, values))
    if not (location.gpu or (serves_again and pickled.size > SMALL)):
        return Fetched(location, values)
    replica = pickled_variables.replica_of(values, listing, namespace, borrowed=location.borrowed.values())
    copy = Copy(location.key, values, replica, location.mentions, classes)
    if location.gpu:
        copy.gpu, copy.origin = True, location
    else:
        copy.payload = location.ref
    return Fetched(location, values, copy)


def from_workspace(
    location: InWorkspace,
    names: list[str],
    copies: list[Copy],
    namespace: Namespace,
    line: StatusLine,
    limited: bool,
) -> Fetched:
    """`copies` are the workspace's. The fetched values hold the notebook's own objects of those."""
    ref = location.process.call("share", "fetching variables", names, [each.key for each in copies])
    export: Export = download(ref, names, line, limited)
    lent = list(chain.from_iterable(each.replica.objects for each in copies))
    loaded = _load(export.pickled, names, namespace, lent)
    joined = [each for each in copies if each.key in export.replica.replaces]
    lenders = [each for each in copies if each.key in export.lenders]
    values = {name: value for each in joined for name, value in each.values.items()} | loaded.values
    listing = export.replica.objects.pick(lent + loaded.listing.objects)
    copy = Copy(
        export.replica.key,
        values,
        pickled_variables.replica_of(values, listing, namespace),
        Mentions.union([export.mentions, *(each.mentions for each in lenders)]),
        [*loaded.classes, *(cls for each in lenders for cls in each.classes)],
        gpu=location.gpu,
        origin=location if location.gpu and not joined else None,
        has_drifted=not all(each.is_current() for each in joined),
    )
    copy.take_over(joined)
    if location.gpu or export.pickled.size > LARGE:
        copy.stay.update(loaded.values)
    return Fetched(location, loaded.values, copy, export.replica.replaces)
