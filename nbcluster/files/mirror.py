"""On a node: keeping a mirror in step with the notebook's folder."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Protocol

from nbcluster.errors import ClusterError
from nbcluster.files import outline, paths, rules, staying, transfer
from nbcluster.files.contents import Contents
from nbcluster.files.job import Job
from nbcluster.files.listing import MOST_SCANNED, digest_of_listing
from nbcluster.files.outline import Outline, Selection
from nbcluster.files.returning import Returner
from nbcluster.protocol import peers as p
from nbcluster.protocol.amounts import listed, show_size
from nbcluster.protocol.peers import FOLDER, Kind

_WORTH_COMPARING = 64 * 1024
"""A smaller file is sent without asking whether the mirror has its content under another name."""
_TRIES = 3
"""How often a file is sent that changes while it is being read."""
Patterns = tuple[str, ...] | None


class Users(Protocol):
    """The workers that use a mirror. Each method leaves out the one that it is given."""

    def are_busy(self, except_for: str) -> bool: ...

    def open_files(self, except_for: str) -> set[str]:
        """The places of the files that they are writing."""


class Mirror:
    """Each public method may wait for the notebook, and for the other methods."""

    def __init__(self, directory: Path, root: str, node: str, users: Users) -> None:
        self.id, self._node, self._users = directory.name, node, users
        self.contents = Contents(directory, root)
        self.returner = Returner(self.contents, self.id, node)
        self._outline = Outline()
        self._lock = threading.Lock()
        self._arriving = ""
        self._listed: dict[tuple[str, Patterns], p.Listing] = {}
        """By client and choice of files, the last listing, without its directories."""
        self._complete: set[Patterns] = set()
        """The choices for which nothing is missing, as far as the outline tells."""

    @property
    def is_at_rest(self) -> bool:
        """Whether `send_back` would find nothing to do. It is quick, and never waits."""
        return not (self._lock.locked() or self.contents.may_have_changed or self.returner.is_behind)

    @contextlib.contextmanager
    def _turn(self, job: Job) -> Iterator[None]:
        while not self._lock.acquire(timeout=0.1):
            job.report(self._arriving or "other work's files to be copied")
        try:
            yield
        finally:
            self._arriving = ""
            self._lock.release()

    def _look(self, has_worked: bool, thoroughly: bool = False) -> None:
        count = len(self.contents.held)
        self.contents.look(has_worked, thoroughly)
        if len(self.contents.held) != count:
            self._complete.clear()

    def _send(self, job: Job, patterns: Collection[str] = (), cell: str = "", done: str = "") -> None:
        """`done` is a worker whose files are finished, even if it still has them open."""
        if self.contents.changed:
            self._complete.clear()
            self._listed.clear()
        self.returner.send(job, lambda: self._users.open_files(done), patterns, cell)

    def send_back(
        self, job: Job, has_worked: bool, thoroughly: bool, patterns: Collection[str] = (), cell: str = ""
    ) -> None:
        with self._turn(job):
            self._look(has_worked or self._users.are_busy(""), thoroughly)
            self._send(job, patterns, cell, job.worker)

    def _list(self, job: Job, known: dict[str, bytes], trees: list[str], patterns: Patterns) -> p.Listing:
        listing = job.ask(p.ListFolder(job.origin.root, known, trees, list(patterns or ())))
        if listing.directories:
            self._outline.take(listing.directories)
            self._complete.clear()
        return p.Listing({}, listing.matches, listing.submitted)

    def update(self, job: Job, patterns: Patterns, submitted: int | None, digest: bytes) -> int:
        with self._turn(job):
            others_are_busy = self._users.are_busy(job.worker)
            self._look(others_are_busy)
            if not others_are_busy:
                self._send(job, done=job.worker)  # What an earlier worker, or an earlier session, left.
            listing = self._listed.get((job.origin.client, patterns))
            if listing and digest and digest == digest_of_listing(self._outline.versions(), listing.matches):
                submitted = listing.submitted
            for _ in range(_TRIES):
                if listing is None or submitted is None or listing.submitted < submitted:
                    known = self._outline.versions() or {paths.split(it)[0]: b"" for it in self.contents.held}
                    listing = self._list(job, {"": b""} | known, [], patterns)
                    self._listed[job.origin.client, patterns] = listing
                if patterns in self._complete or self._follow(job, self._select(job, patterns, listing)):
                    self._complete.add(patterns)
                    break
                submitted = None
            assert listing
            return listing.submitted

    def _select(self, job: Job, patterns: Patterns, listing: p.Listing) -> Selection:
        if patterns is None:
            selection = self._outline.below("", (Kind.PLAIN,))
            if crowded := [path for path, item in selection.items() if item[2] is Kind.UNSCANNED]:
                self._tell_of_crowd(job, crowded)
            selection, problem = self._within_limit(selection, job.origin.files_limit)
            if problem:
                job.tell(problem)
            return selection
        if unmatched := [pattern for pattern, found in listing.matches.items() if not found]:
            job.tell(
                f"{paths.shown(unmatched)} matches no file in {job.origin.root}, so nothing is sent for it."
            )
        return self._outline.chosen(path for found in listing.matches.values() for path in found)

    def _within_limit(self, selection: Selection, limit: int) -> tuple[Selection, str]:
        """Also says what is left out, if the mirror does not have that anyway."""
        large, left_out = outline.too_large(selection, limit)
        rest = {path: item for path, item in selection.items() if path not in left_out}
        if all(self._has(path, selection[path]) or path in self.contents.changed for path in left_out):
            return rest, ""
        sizes = listed(f"`{path}` ({show_size(size)})" for path, size in large.items())
        return rest, (
            f"{sizes} was not sent to {self._node}, as more than files_limit ({show_size(limit)}) would "
            f"have been. Choose the files that the work needs, as in `--files {next(iter(large))}`, "
            "or with files=."
        )

    def _has(self, path: str, item: p.Item | None) -> bool:
        held = self.contents.held.get(path)
        return bool(held and item and held.source == item[0] and item[2] is not Kind.ELSEWHERE)

    def _find(self, job: Job, wanted: list[str], depth: int) -> None:
        """Complete the outline down to these paths, and below them."""
        known = self._outline
        if unknown := {paths.split(path)[0]: b"" for path in wanted if known.is_unknown(path)}:
            self._list(job, unknown, [], None)
        folders = [path for path in wanted if (item := known.item(path)) and item[0] == FOLDER]
        if depth == 1 and (unknown := {path: b"" for path in folders if path not in known.directories}):
            self._list(job, unknown, [], None)
        elif depth > 1 and (trees := [each for path in folders for each in known.unlisted(path)]):
            self._list(job, {}, trees, None)

    def need(self, job: Job, query: p.Need) -> None:
        with self._turn(job):
            known, depth = self._outline, query.depth * query.fetch
            # A word such as "env" must not send a whole environment, nor ".." all that is around the folder.
            self._find(job, query.paths, 0)
            wanted = [it for it in query.paths if not (depth > 1 and self._is_too_broad(it))]
            self._find(job, wanted, depth)
            if depth > 1 and (crowded := [path for path in wanted if known.unlisted(path)]):
                self._tell_of_crowd(job, crowded)
                wanted = [path for path in wanted if path not in crowded]
                for path in crowded:
                    known.forget_below(path)
            if query.fetch:
                selection, problem = self._within_limit(known.chosen(wanted, depth), job.origin.files_limit)
                if problem and depth == 1 and wanted != [""]:  # Half a data set must not pass for the whole.
                    raise ClusterError(f"{paths.shown(wanted)} cannot be listed: {problem}")
                if problem:
                    job.tell(problem, under_each_cell=True)
            else:
                selection = {path: it for each in wanted for path, it in known.folders_of(each).items()}
            # What the mirror holds may be newer than the outline, and is left to `update`.
            if absent := {path: it for path, it in selection.items() if path not in self.contents.held}:
                self._look(has_worked=True)
                self._bring(job, absent, set())

    def _tell_of_crowd(self, job: Job, folders: list[str]) -> None:
        job.tell(
            f"{paths.shown(folders)} was not sent to {self._node} ahead, as it is past the first "
            f"{MOST_SCANNED:,} files, or cannot be read. Python gets each file that it opens. "
            "For other programs and C libraries, use --files."
        )

    def _is_too_broad(self, path: str) -> bool:
        item = self._outline.item(path)
        return paths.split(path)[1] in ("", "..") or bool(item and item[2] is Kind.ENVIRONMENT)

    def why_missing(self, job: Job, wanted: list[str]) -> str:
        with self._turn(job):
            self._find(job, wanted, 0)
            for path in wanted:
                item, held = self._outline.item(path), self.contents.held
                if not item or path in self.contents.changed or (path in held and item[0] != FOLDER):
                    continue
                if item[2] is Kind.ELSEWHERE:
                    return staying.advice(path, "another node")
                below = self._outline.directories.get(path)
                if path in held and below and all(paths.join(path, name) in held for name in below.items):
                    continue
                kind = next((it for it in self._outline.kinds_of(path) if it is not Kind.PLAIN), Kind.PLAIN)
                why = (
                    f"it is {show_size(item[0][0])}"
                    if item[0][0] > job.origin.files_limit
                    else rules.reason(kind)
                )
                return (
                    f"The notebook has `{path}`, but it was not sent to {self._node}, as {why}. "
                    f"Send it with `--files {path}`, or with files=."
                )
            return ""

    def _follow(self, job: Job, selection: Selection) -> bool:
        """Get the selected files. Of the others that are outdated, none may stay to be read."""
        contents, large = self.contents, self.returner.large
        if replaced := [it for it in large.keys() & selection.keys() if not self._has(it, selection[it])]:
            self._send(job, replaced)  # The user has put another file there, so both must be kept.
        stale = {
            path
            for path, held in contents.held.items()
            if held.source and not self._has(path, self._outline.item(path)) and path not in contents.changed
        }
        return self._bring(job, selection, stale)

    def _bring(self, job: Job, selection: Selection, stale: set[str]) -> bool:
        """False if a file was no longer as it had been listed."""
        contents = self.contents
        missing = {
            path: item
            for path, item in selection.items()
            if not self._has(path, item) and path not in contents.changed and path not in contents.links
            if path not in contents.held or contents.held[path].source
        }
        if not (missing or stale):
            return True
        try:
            contents.clear_staging()
            copies = self._reuse(job, missing, stale)
            for path in sorted(stale, reverse=True):
                if path not in missing or (missing[path][0] == FOLDER) != (contents.held[path].own == FOLDER):
                    contents.remove(path)
            for path in sorted(path for path, item in missing.items() if item[0] == FOLDER):
                contents.make_folder(path)
            for each in copies:
                contents.install(each.path, each.temporary, missing.pop(each.path), each.digest)
            return self._pull(job, {path: item for path, item in missing.items() if item[0] != FOLDER})
        except OSError as error:
            raise ClusterError(
                f"Node {self._node} cannot keep a mirror of the notebook's folder: {error}. Choose fewer "
                "files with --files, or set XDG_CACHE_HOME there to a folder with room."
            ) from None
        finally:
            with contextlib.suppress(OSError):
                contents.clear_staging()
                contents.save()

    def _reuse(self, job: Job, missing: Selection, stale: set[str]) -> list[transfer.Arrived]:
        """Drop from both what was only touched, and copy what the mirror has under another name."""
        contents = self.contents
        intact = {it.digest: path for path, it in contents.held.items() if path not in contents.changed}
        sizes = {contents.held[path].own[0] for path in intact.values()}
        items = {path: self._outline.item(path) for path in stale} | missing
        doubtful = {
            path: item
            for path, item in items.items()
            if item and item[2] is not Kind.ELSEWHERE and item[0] != FOLDER and item[0][0] in sizes
            if path in stale or item[0][0] >= _WORTH_COMPARING
        }
        digests = job.ask(p.GetDigests(job.origin.root, list(doubtful))) if doubtful else []
        copies: list[transfer.Arrived] = []
        for (path, item), digest in zip(doubtful.items(), digests, strict=True):
            held = contents.held.get(path)
            if digest and held and held.source != p.OUTDATED and held.digest == digest:
                held.source = item[0]
                stale.discard(path)
                missing.pop(path, None)
            elif digest and path in missing and digest in intact:
                temporary = shutil.copyfile(
                    contents.place(intact[digest]), f"{contents.staging}/c{len(copies)}"
                )
                if paths.digest_of(temporary) == digest:
                    copies.append(transfer.Arrived(path, temporary, digest))
        return copies

    def _pull(self, job: Job, files: Selection) -> bool:
        def ask(pieces: list[transfer.Piece]) -> Callable[[float | None], list[bytes | None]]:
            return job.start(p.ReadFiles(job.origin.root, pieces))

        def progress(done: int, total: int) -> None:
            self._arriving = f"the notebook's files to arrive: {transfer.describe(done, total)}"
            job.report(self._arriving)

        contents, unread = self.contents, set(files)
        sizes = {path: item[0][0] for path, item in files.items()}
        for path, temporary, digest in transfer.pull(ask, sizes, contents.staging, progress, exactly=False):
            contents.install(path, temporary, files[path], digest)
            unread.remove(path)
        for path in unread & contents.held.keys():
            contents.remove(path)
        return all(contents.held[path].own[0] == sizes[path] for path in sizes.keys() - unread)
