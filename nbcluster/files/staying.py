"""On the notebook's side: the files that were too large to come back unasked."""

import contextlib
import os
import sys
import threading
from collections.abc import Collection
from typing import Any, NamedTuple

from nbcluster.errors import ClusterError
from nbcluster.files import paths
from nbcluster.protocol.amounts import listed, show_size
from nbcluster.protocol.peers import OUTDATED, Item, Kind, Offer


class _File(NamedTuple):
    root: str
    path: str
    node: str
    process: str
    size: int
    here: tuple[int, int] | None
    """What the notebook had in its place. If the user replaces that, theirs counts again."""


def _look_at(place: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(place)
        return status.st_size, status.st_mtime_ns
    return None


def advice(path: str, where: str) -> str:
    return f"The latest `{path}` is on {where}. `%cluster fetch {path}` brings it."


class Staying:
    def __init__(self) -> None:
        self.files: dict[str, _File] = {}
        """By absolute path. It is replaced, never changed, so that any thread can read it."""
        self._is_guarding = False

    def update(self, process: str, offer: Offer, failed: Collection[str]) -> list[str]:
        """Those that `failed` to arrive stay too. Returns what to tell the user."""
        before = self.files
        now = {place: it for place, it in before.items() if (it.root, it.node) != (offer.root, offer.node)}
        undelivered = {
            it.path: it.stamp[0] for it in offer.changes if it.stamp and it.digest and it.path in failed
        }
        for path, size in (offer.staying | undelivered).items():
            place = os.path.normpath(os.path.join(offer.root, path))
            here = before[place].here if place in before else _look_at(place)
            now[place] = _File(offer.root, path, offer.node, process, size, here)
        self.files = now
        if now and not self._is_guarding:
            self._is_guarding = True
            sys.addaudithook(self._guard)
        if not (new := [it for place, it in now.items() if place not in before and it.path in offer.staying]):
            return []
        new.sort(key=lambda it: -it.size)
        return [
            f"{listed((f'`{it.path}`' for it in new), most=4)} ({show_size(sum(it.size for it in new))}) "
            f"stayed on {offer.node}, being more than fetch_limit. Work there can use it. "
            "`%cluster fetch` brings it here, and so does `%cluster stop`."
        ]

    def forget(self, process: str) -> list[str]:
        """Returns the paths that only the node with this id had."""
        lost = [it.path for it in self.files.values() if it.process == process]
        self.files = {place: it for place, it in self.files.items() if it.process != process}
        return lost

    def amend(self, directory: str, items: dict[str, Item]) -> None:
        """No other node may be given the older file that is here."""
        for place, it in self.files.items():
            if place.rpartition("/")[0] == directory and _look_at(place) == it.here:
                name = paths.split(it.path)[1]
                items[name] = (items[name][0] if name in items else OUTDATED, False, Kind.ELSEWHERE)

    def _guard(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Nor may a local cell read it."""
        if event != "open" or not self.files or not isinstance(arguments[0], str | os.PathLike):
            return
        place = os.path.abspath(arguments[0])
        if (it := self.files.get(place)) and not arguments[2] & os.O_TRUNC and _look_at(place) == it.here:
            if not threading.current_thread().name.startswith("nbcluster"):
                raise ClusterError(advice(it.path, f"node {it.node}"))
