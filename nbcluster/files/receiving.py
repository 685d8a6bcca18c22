"""On the notebook's side: taking what work has changed in a mirror, without losing what changed here."""

import contextlib
import glob
import itertools
import os
import re
import shutil
import stat
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import psutil

from nbcluster import system
from nbcluster.files import paths, rules, transfer
from nbcluster.protocol.amounts import listed
from nbcluster.protocol.peers import FOLDER, OUTDATED, Change, Offer, Stamp, Verdicts

_STAGING = ".nbcluster-incoming-"
_NOTES = {
    "hidden": "{paths} stayed on {node}: hidden files come back only if your code names them. "
    "`%cluster fetch {first}` brings one.",
    "outside": "{paths} would be outside the notebook's folder, where a node may not write. See {copies}.",
    "not removed outside": "{paths} was removed on {node}, but is kept here, being outside the notebook's "
    "folder.",
    "both": "{paths} changed both here and on {node}. Yours is untouched, and the node's is {copies}.",
    "not sent": "{paths} was written on {node}, which had not been sent the one that is here. "
    "Yours is untouched, and the node's is {copies}.",
    "open": "{paths} changed on {node}, but is open in the notebook, so it is untouched. "
    "The node's is {copies}.",
    "copies": "Several copies of this cell wrote {paths}. That of {node} is {copies}.",
    "not removed": "{paths} was removed on {node}, but has changed or is open here, and is kept.",
    "failed": "{paths} could not be brought from {node}, and stayed there: {copies}. "
    "`%cluster fetch` tries again.",
}


class Receiver:
    def __init__(self, root: str, named: rules.Names) -> None:
        self.root, self.named = root, named
        self.lock = threading.Lock()
        self.writers: dict[str, tuple[str, str]] = {}
        """By path, the node and the cell that last wrote it."""
        self.copies: dict[tuple[str, str], tuple[str, bytes]] = {}
        """By node and path, where its version was last put aside, and that file's digest."""

    def take(
        self, offer: Offer, ask: transfer.Ask, progress: transfer.Progress
    ) -> tuple[Verdicts, list[str]]:
        """Also gives what the user must be told."""
        delivery = _Delivery(self, offer)
        changes = [change for change in offer.changes if delivery.admits(change)]
        files = {each.path: each for each in changes if each.stamp not in (None, FOLDER)}
        sizes = {path: it.stamp[0] for path, it in files.items() if it.stamp and not delivery.has(it)}
        try:
            with self._staging(bool(sizes)) as staging:
                pulled = transfer.pull(ask, sizes, staging, progress, exactly=True)
                arrived = {it.path: it.temporary for it in pulled if it.digest == files[it.path].digest}
                with self.lock:
                    delivery.apply(changes, arrived, is_whole=len(arrived) == len(sizes))
        except OSError as error:
            for change in changes:
                delivery.fail(change, error)
        return delivery.verdicts, delivery.notes()

    @contextlib.contextmanager
    def _staging(self, is_needed: bool) -> Iterator[str]:
        if not is_needed:
            yield ""
            return
        for name in glob.glob(f"{_STAGING}*", root_dir=self.root):
            if (owner := re.fullmatch(r".*-(\d+)-\w+", name)) and not psutil.pid_exists(int(owner[1])):
                shutil.rmtree(os.path.join(self.root, name), ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{_STAGING}{os.getpid()}-", dir=self.root) as staging:
            yield staging


class _Delivery:
    """One offer's way into the folder."""

    def __init__(self, receiver: Receiver, offer: Offer) -> None:
        self._receiver, self._offer, self._root = receiver, offer, receiver.root
        self._node = re.sub(r"[^\w.-]", "_", offer.node)
        self.verdicts = Verdicts()
        self._notes: defaultdict[str, dict[str, str]] = defaultdict(dict)

    @cached_property
    def _open_here(self) -> set[str]:
        """If one of these were replaced, all that the notebook writes to it afterwards would be lost."""
        return system.files_being_written(os.getpid())

    def _place(self, path: str) -> str | None:
        """With its links followed. None if that is outside the folder, or somewhere hidden."""
        place = os.path.realpath(os.path.join(self._root, path))
        inside = os.path.relpath(place, self._root)
        return None if paths.is_outside(inside) or inside == "." or self._unnamed(inside) else place

    def _unnamed(self, path: str) -> str:
        """The path up to its first hidden part that the user has not named."""
        parts = path.split("/")
        found = (n for n, it in enumerate(parts, 1) if rules.is_hidden(it) and it not in self._receiver.named)
        return "/".join(parts[: next(found, 0)])

    def admits(self, change: Change) -> bool:
        if not change.path or not paths.is_normal(change.path):
            self.verdicts.refused.append(change.path)
        elif hidden := self._unnamed(change.path):
            self.verdicts.refused.append(change.path)
            self._notes["hidden"][hidden] = ""
        else:
            return True
        return False

    def fail(self, change: Change, error: OSError) -> None:
        if change.path not in self.verdicts.taken:
            self.verdicts.failed.append(change.path)
            self._notes["failed"][change.path] = error.strerror or str(error)

    def has(self, change: Change) -> bool:
        """Whether the folder has this very file already, in which case it is taken."""
        with contextlib.suppress(OSError):
            if (place := self._place(change.path)) and change.stamp:
                stamp = paths.stamp_of(os.stat(place))
                if stamp[0] == change.stamp[0] and paths.digest_of(place) == change.digest:
                    self.verdicts.taken[change.path] = stamp
                    self._receiver.writers[change.path] = self._offer.node, self._offer.cell
                    return True
        return False

    def apply(self, changes: list[Change], arrived: dict[str, str], is_whole: bool) -> None:
        """A removal may be half of a renaming, so it waits until every new file is here."""
        removals = sorted((each for each in changes if each.stamp is None), key=lambda it: it.path)
        others = sorted((each for each in changes if each.stamp is not None), key=lambda it: it.path)
        for change in [*reversed(removals if is_whole else []), *others]:
            try:
                if change.stamp is None:
                    self._remove(change)
                elif change.stamp == FOLDER:
                    self._make_folder(change)
                elif change.path in arrived:
                    self._write(change, arrived[change.path])
            except OSError as error:
                self.fail(change, error)

    def _remove(self, change: Change) -> None:
        directory, name = paths.split(change.path)
        parent = self._place(directory) if directory else self._root
        place = os.path.join(parent, name) if parent else None
        if place is None:
            self._notes["not removed outside"][change.path] = ""
        elif os.path.isdir(place):
            with contextlib.suppress(OSError):  # It has files that the node never saw.
                os.rmdir(place)
        elif os.path.lexists(place) and (paths.digest_of(place) != change.base or place in self._open_here):
            self._notes["not removed"][change.path] = ""
        elif os.path.lexists(place):
            os.unlink(place)
        self.verdicts.taken[change.path] = None

    def _make_folder(self, change: Change) -> None:
        if place := self._place(change.path):
            if change.base and paths.digest_of(place) == change.base:
                os.unlink(place)
            os.makedirs(place, exist_ok=True)
        self.verdicts.taken[change.path] = FOLDER if place else None

    def _write(self, change: Change, temporary: str) -> None:
        path, offer, writers = change.path, self._offer, self._receiver.writers
        place = self._place(path)
        stamp: Stamp | None = OUTDATED
        node, cell = writers.get(path, ("", ""))
        with contextlib.suppress(OSError):
            os.rmdir(place or "")  # The file may take the place of a folder that has just been emptied.
        if place is None:
            inside = "/".join(part for part in path.split("/") if part != "..")
            self._put_aside(change, temporary, f"from-{self._node}/{inside}", "outside")
            stamp = None
        elif not os.path.lexists(place):
            stamp = _install(temporary, place, change.is_executable)
        elif (here := paths.digest_of(place)) == change.digest:
            stamp = paths.stamp_of(os.stat(place))
        elif cell and cell == offer.cell and node != offer.node:
            self._put_aside(change, temporary, self._beside(path), "copies")
        elif not here or here != change.base:
            self._put_aside(change, temporary, self._beside(path), "both" if change.base else "not sent")
        elif place not in self._open_here:
            stamp = _install(temporary, place, change.is_executable)
        elif paths.digest_of(temporary, size := os.path.getsize(place)) == here:
            stamp = _append(temporary, size, place)
        else:
            self._put_aside(change, temporary, self._beside(path), "open")
        if stamp not in (None, OUTDATED):
            writers[path] = offer.node, offer.cell
        self.verdicts.taken[path] = stamp

    def _beside(self, path: str) -> str:
        stem, extension = os.path.splitext(path)
        return f"{stem}.from-{self._node}{extension}"

    def _put_aside(self, change: Change, temporary: str, wanted: str, note: str) -> None:
        """A file that goes on changing, such as a log, keeps replacing its own copy."""
        key = self._offer.node, change.path
        copy, digest = self._receiver.copies.get(key, ("", b""))
        if not copy or paths.digest_of(os.path.join(self._root, copy)) != digest:
            stem, extension = os.path.splitext(wanted)
            names = (f"{stem}{f'-{n}' * (n > 1)}{extension}" for n in itertools.count(1))
            copy = next(name for name in names if not os.path.lexists(os.path.join(self._root, name)))
        directory, name = paths.split(copy)
        parent = self._place(directory) if directory else self._root
        if parent is None:
            raise PermissionError(f"{directory} leads out of the notebook's folder")
        _install(temporary, os.path.join(parent, name), change.is_executable)
        self._receiver.copies[key] = copy, change.digest
        self._notes[note][change.path] = f"`{copy}`"

    def notes(self) -> list[str]:
        return [
            _NOTES[note].format(
                paths=paths.shown(details),
                first=min(details),
                node=self._offer.node,
                copies=listed(sorted(set(details.values()))),
            )
            for note, details in self._notes.items()
        ]


def _append(temporary: str, start: int, place: str) -> Stamp:
    with open(temporary, "rb") as source, open(place, "ab") as file:
        source.seek(start)
        shutil.copyfileobj(source, file)
    return paths.stamp_of(os.stat(place))


def _install(temporary: str, place: str, is_executable: bool) -> Stamp:
    """In one step. A file that it replaces passes on its permissions."""
    directory = os.path.dirname(place)
    os.makedirs(directory, exist_ok=True)
    mode = stat.S_IMODE(os.stat(place if os.path.exists(place) else temporary).st_mode)
    os.chmod(temporary, mode | (mode & 0o444) >> 2 if is_executable else mode & ~0o111)
    if os.stat(directory).st_dev != os.stat(temporary).st_dev:
        temporary = shutil.move(temporary, os.path.join(directory, f"{_STAGING}{os.getpid()}"))
    os.replace(temporary, place)
    return paths.stamp_of(os.stat(place))
