"""On a node: offering the notebook what work has changed in a mirror."""

import os
from collections.abc import Callable, Collection

from nbcluster.files import paths, transfer
from nbcluster.files.contents import Contents, Held
from nbcluster.files.job import Job
from nbcluster.files.outline import largest_beyond
from nbcluster.protocol import peers as p
from nbcluster.protocol.peers import FOLDER, Stamp

EVERYTHING = "*"


class Returner:
    def __init__(self, contents: Contents, mirror: str, node: str) -> None:
        self._contents, self._mirror, self._node = contents, mirror, node
        self.large: dict[str, int] = {}
        """The files that stay until they are asked for, with their sizes."""
        self._refused: dict[str, tuple[int, int] | None] = {}
        """Each is offered again once it has changed, or is asked for."""
        self._told: tuple[str, dict[str, int], set[str]] = ("", {}, set())
        """The client that last heard of the large files and the links, and what it heard."""
        self._was_open: set[str] = set()
        self._sending: tuple[Job, dict[str, int]] | None = None
        self._sent = self._total = 0

    def _due(self, patterns: Collection[str]) -> dict[str, Stamp | None]:
        changed = self._contents.changed
        self._refused = {
            path: it
            for path, it in self._refused.items()
            if path in changed and it == _version(changed[path])
        }
        self.large = {
            path: stamp[0]
            for path, size in self.large.items()
            if (stamp := changed.get(path)) and stamp[0] >= size
        }
        held_back = self.large.keys() | self._refused.keys()
        return {
            path: stamp
            for path, stamp in changed.items()
            if path not in held_back or paths.matches(path, patterns)
        }

    @property
    def is_behind(self) -> bool:
        """Whether there are changes that have not been offered."""
        return len(self._contents.changed) > len(self.large) + len(self._refused)

    def send(
        self, job: Job, being_written: Callable[[], set[str]], patterns: Collection[str] = (), cell: str = ""
    ) -> None:
        """`patterns` asks for files that would stay. `being_written` gives the places of unfinished files."""
        contents, due = self._contents, self._due(patterns)
        sizes = {path: stamp[0] for path, stamp in due.items() if stamp and stamp != FOLDER}
        unasked = {path: size for path, size in sizes.items() if not paths.matches(path, patterns)}
        self.large |= largest_beyond(unasked, job.origin.fetch_limit)
        for path in self.large.keys() & unasked.keys():
            del due[path], sizes[path]
        contents.mark_unreturned(bool(due or self.large))
        digests = {path: paths.digest_of(contents.place(path), size) for path, size in sizes.items()}
        unfinished = self._unfinished(sizes, being_written() if sizes else set())
        # A removal may be half of a renaming, or make way for a newer checkpoint.
        waiting = [
            size for path, size in (self.large | sizes).items() if path in unfinished or path not in due
        ]
        changes = [
            self._change(path, stamp, digests.get(path, b""))
            for path, stamp in due.items()
            if path not in unfinished
            if stamp or not waiting or contents.held[path].own[0] * 2 < min(waiting)
        ]
        staying = {path: size for path, size in self.large.items() if path not in due}
        client, told_of_files, told_of_links = self._told
        if changes or staying != (told_of_files if client == job.origin.client else {}):
            self._offer(job, changes, staying, cell)
        if links := contents.links - told_of_links:
            job.tell(f"The symbolic link {paths.shown(links)} stayed on {self._node}.")
        self._told = job.origin.client, staying, contents.links
        contents.mark_unreturned(self.is_behind or bool(self.large))

    def _unfinished(self, sizes: dict[str, int], open_places: set[str]) -> set[str]:
        """Half a checkpoint must not replace a whole one. A file that stays open is a log, and travels."""
        contents = self._contents
        is_open = {
            path for path in sizes if open_places and os.path.realpath(contents.place(path)) in open_places
        }
        found = is_open - self._was_open
        self._was_open = is_open | {
            it for it in self._was_open if os.path.realpath(contents.place(it)) in open_places
        }
        return found

    def _change(self, path: str, stamp: Stamp | None, digest: bytes) -> p.Change:
        held = self._contents.held.get(path)
        is_executable = bool(digest) and os.access(self._contents.place(path), os.X_OK)
        return p.Change(path, stamp, digest, is_executable, held.digest if held else b"")

    def _offer(self, job: Job, changes: list[p.Change], staying: dict[str, int], cell: str) -> None:
        contents = self._contents
        sizes = {each.path: each.stamp[0] for each in changes if each.stamp and each.stamp != FOLDER}
        self._sending, self._sent, self._total = (job, sizes), 0, sum(sizes.values())
        try:
            verdicts = job.ask(
                p.Offer(job.origin.root, self._mirror, self._node, changes, staying, job.tag, cell)
            )
        finally:
            self._sending = None
        refused = set(verdicts.refused)
        for change in changes:
            path = change.path
            if path in refused and change.stamp:
                self._refused[path] = _version(change.stamp)
                self.large.pop(path, None)
            elif path in verdicts.taken or path in refused:
                del contents.changed[path]
                self.large.pop(path, None)
                self._refused.pop(path, None)
                if change.stamp is None:
                    del contents.held[path]
                elif (source := verdicts.taken[path]) == p.OUTDATED:  # The notebook's is still not its base.
                    contents.held[path] = Held(source, change.base, change.stamp)
                else:
                    contents.held[path] = Held(source, change.digest, change.stamp)
        contents.save()

    def read(self, query: p.ReadFiles) -> list[bytes | None]:
        """Only what is on offer."""
        job, offered = self._sending or (None, {})
        found = transfer.read(
            query.pieces, lambda path: self._contents.place(path) if path in offered else None
        )
        self._sent += sum(len(data) for data in found if data)
        if job and not job.is_abandoned:
            job.report(f"its files to reach the notebook: {transfer.describe(self._sent, self._total)}")
        return found


def _version(stamp: Stamp | None) -> tuple[int, int] | None:
    return stamp[:2] if stamp else None
