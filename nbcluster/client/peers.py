"""A client's side of files and packages: answering nodes and workers, and collecting files from them."""

import contextlib
import glob
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nbcluster import system
from nbcluster.client import services
from nbcluster.client.client import Client
from nbcluster.errors import ClusterError
from nbcluster.protocol import messages as m
from nbcluster.protocol import peers as p
from nbcluster.protocol.amounts import listed
from nbcluster.protocol.ids import maker_of
from nbcluster.values.runtime_env import Watcher

if TYPE_CHECKING:
    from nbcluster.files.home import Home
    from nbcluster.files.rules import Names
    from nbcluster.files.staying import Staying


class Peers:
    """A cluster on the notebook's own machine asks nothing, so what answers is imported only when needed."""

    def __init__(self, client: Client, watcher: Watcher) -> None:
        self._client, self._watcher = client, watcher
        self.files_limit = self.fetch_limit = 0
        self.mirrors = True
        self._origins: dict[str, p.Origin] = {}
        self._root = ""
        self._homes: dict[str, Home] = {}
        self._users: set[tuple[str, str]] = set()
        """Each node that has a mirror, by its process id, with the folder."""
        self._told: set[tuple[str, str]] = set()
        self._lock = threading.RLock()
        self._show_progress: Callable[[int, int], None] | None = None
        """Given while the user fetches files. Otherwise it is the node that says how far they are."""
        self._interrupts = 0

    def origin(self) -> p.Origin:
        """The notebook's folder is where its first work was submitted, until it leaves that folder."""
        with contextlib.suppress(OSError):
            directory = os.getcwd()
            if not (self._root and (directory + "/").startswith(self._root.rstrip("/") + "/")):
                self._root = directory
        return self.origin_at(self._root if self.mirrors else "")

    def origin_at(self, root: str) -> p.Origin:
        """From now on, nodes may ask for this folder's files."""
        inode = (0, 0)
        with contextlib.suppress(OSError):
            status = os.stat(root)
            inode = (status.st_dev, status.st_ino)
        is_usable = inode != (0, 0) and root.isprintable()
        client = self._client
        origin = p.Origin(
            client.id, system.machine_id(), root if is_usable else "", inode, self.files_limit,
            self.fetch_limit, sys.prefix, client.installations,
        )  # fmt: skip
        self._origins[origin.root] = origin
        return origin

    @cached_property
    def named(self) -> "Names":
        from nbcluster.files.rules import Names

        return Names(self._users_code)

    @cached_property
    def staying(self) -> "Staying":
        from nbcluster.files.staying import Staying

        return Staying()

    def _users_code(self) -> Iterator[str]:
        yield from self._client.frontend.users_code()
        for _, source in self._watcher.sources.values():
            with contextlib.suppress(SyntaxError, UnicodeError):
                yield importlib.util.decode_source(source)

    # Answering.

    def answer(self, message: m.Forward) -> None:
        """On the connection's thread, which must not wait for a disk."""
        threading.Thread(target=self._answer, args=(message,), name="nbcluster-peers", daemon=True).start()

    def _answer(self, message: m.Forward) -> None:
        try:
            answer = m.Answer(
                message.id, m.encode(self._serve(maker_of(message.id), p.decode(message.query)))
            )
        except Exception as error:
            answer = m.Answer(message.id, error=f"The notebook could not answer: {error!r}")
        self._client.send(answer)

    def _serve(self, asker: str, query: Any) -> object:
        if isinstance(query, p.Tell):
            self._tell(query.tag, query.text, query.under_each_cell)
            return None
        if isinstance(query, p.Call):
            return services.serve(query)
        if isinstance(query, p.ListInstalled):
            from nbcluster.packages import installed

            return installed.describe(self._client.installations)
        if isinstance(query, p.Identify):
            from nbcluster.files import home

            return home.identity()
        folder = self._home(query.root)
        if isinstance(query, p.Probe):
            return folder.probe(query)
        self._users.add((asker, query.root))
        if isinstance(query, p.ListFolder):
            return folder.list_folder(query)
        if isinstance(query, p.Offer):
            return self._take(asker, folder, query)
        return folder.digests(query) if isinstance(query, p.GetDigests) else folder.read(query)

    def digest_of_folder(self, patterns: tuple[str, ...] | None) -> bytes:
        """Empty unless a node mirrors the notebook's folder."""
        is_mirrored = any(root == self._root for _, root in list(self._users))
        return self._home(self._root).digest_now(patterns) if is_mirrored else b""

    def _home(self, root: str) -> "Home":
        from nbcluster.files.home import Home

        with self._lock:
            if not root or root not in self._origins:
                raise PermissionError(f"{root} is not its folder")
            if root not in self._homes:
                self._homes[root] = Home(root, self.named, self.staying, self._client.next_number)
            return self._homes[root]

    def _tell(self, tag: str, text: str, under_each_cell: bool) -> None:
        with self._lock:
            if (tag if under_each_cell else "", text) in self._told:
                return
            self._told |= {(tag, text), ("", text)}
        self._client.receive([m.Output(tag, "stderr", f"nbcluster: {text}\n")])

    def _take(self, node: str, folder: "Home", offer: p.Offer) -> p.Verdicts:
        def ask(pieces: list[tuple[str, int, int]]) -> Callable[[float | None], list[bytes | None]]:
            return self._client.replies.ask_peer(node, p.ReadFiles(offer.root, pieces, offer.mirror))

        def progress(done: int, total: int) -> None:
            if self._interrupts != interrupts:
                raise InterruptedError("the fetch was interrupted")
            if show := self._show_progress:
                show(done, total)

        interrupts = self._interrupts
        verdicts, notes = folder.receiver.take(offer, ask, progress)
        with self._lock:
            notes += self.staying.update(node, offer, set(verdicts.failed))
        for text in notes:  # A log that goes on growing is one conflict, and the next cell's is another.
            self._tell(offer.tag, text, under_each_cell=True)
        return verdicts

    def close(self) -> None:
        if self.has_mirrors:
            self.staying.files = {}

    # Collecting.

    @property
    def has_mirrors(self) -> bool:
        return bool(self._users)

    def collect(self, patterns: list[str], places: list[tuple[str, str]] | None = None) -> list[str]:
        """Bring what has changed on nodes, and those of the staying files that match.

        `places` are nodes with folders. Returns the staying files whose nodes have gone.
        """
        lost: list[str] = []
        client = self._client
        with self._showing_progress() if patterns else contextlib.nullcontext():
            for node, root in sorted(self._users) if places is None else places:
                query = p.Collect(self.origin_at(root), patterns, client.frontend.origin(client.id).tag)
                try:
                    client.replies.ask_peer(node, query)(None)
                except LookupError as error:
                    if str(error) != m.PEER_GONE:
                        raise ClusterError(f"Files could not be fetched: {error}") from None
                    self._users.discard((node, root))
                    with self._lock:
                        lost += self.staying.forget(node)
        return lost

    def fetch(self, patterns: list[str]) -> list[str]:
        """The files that match, or with no pattern all large ones. Returns the patterns that matched none."""
        self.named.add_patterns(patterns)
        from_here = [os.path.relpath(each, self._root) for each in patterns]
        wanted = [*patterns, *from_here] or sorted({it.path for it in self.staying.files.values()})
        for path in self.collect(wanted):
            self._client.frontend.notice(f"`{path}` is still in the cache of a node that has gone.")
        places = ["", *(os.path.join(glob.escape(root), "") for _, root in self._users)]
        forms = ((it, form) for it in patterns for form in (it, glob.escape(it)))
        found = {it for it, form in forms if any(glob.glob(place + form, recursive=True) for place in places)}
        return [pattern for pattern in patterns if pattern not in found]

    def collect_all(self) -> None:
        """Raises ClusterError if a file would be left behind."""
        if not self.has_mirrors:
            return
        self.fetch([])
        if left := [f"`{it.path}`" for it in self.staying.files.values()]:
            raise ClusterError(
                f"The cluster was not stopped, as {listed(left)} could not be fetched. "
                "`%cluster stop --discard` or nbc.shutdown(discard=True) stops it anyway."
            )

    @contextlib.contextmanager
    def _showing_progress(self) -> Iterator[None]:
        from nbcluster.files import transfer

        due = time.monotonic() + 0.5

        def show(done: int, total: int) -> None:
            nonlocal due
            if time.monotonic() > due:
                due = time.monotonic() + 0.5
                say(f"Fetching files: {transfer.describe(done, total)}")

        with self._client.frontend.waiting_line() as say:
            self._show_progress = show
            try:
                yield
            except KeyboardInterrupt:
                self._interrupts += 1
                raise
            finally:
                self._show_progress = None
