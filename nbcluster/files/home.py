"""On the notebook's side: answering the nodes that mirror its folder."""

import contextlib
import functools
import os
import tempfile
import threading
import uuid
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_state_path

from nbcluster.files import paths, rules, transfer
from nbcluster.files.listing import Lister, digest_of_listing
from nbcluster.files.receiving import Receiver
from nbcluster.files.staying import Staying
from nbcluster.protocol import peers as p


@functools.cache
def identity() -> str:
    """It is kept in a file, as a laptop's host name changes with its network."""
    path, new = user_state_path("nbcluster") / "identity-1", uuid.uuid4().hex
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
                file.write(new)
            os.replace(file.name, path)
        return path.read_text()
    except OSError:
        return new


class Home:
    """One folder of the notebook's. Any thread may call it."""

    def __init__(self, root: str, named: rules.Names, staying: Staying, submitted: Callable[[], int]) -> None:
        self._root, self._named, self._submitted = root, named, submitted
        self._lister = Lister(root, staying.amend)
        self._listing = threading.RLock()
        self._versions: dict[str, bytes] = {}
        """Those of the directories that the last node to ask has."""
        self.receiver = Receiver(root, named)

    def probe(self, query: p.Probe) -> bool:
        with contextlib.suppress(OSError):
            path = Path(self._root, paths.probe_name(query.token))
            path.touch() if query.exists else path.unlink()
            return True
        return False

    def list_folder(self, query: p.ListFolder) -> p.Listing:
        if not all(map(paths.is_normal, (*query.known, *query.trees))):
            raise LookupError("a path is malformed")
        with self._listing:
            submitted = self._submitted()
            matches = {each: list(filter(self._locate, self._lister.match(each))) for each in query.patterns}
            chosen = [path for found in matches.values() for path in found]
            changes = self._lister.changes(query, chosen)
            known = query.known if "" in query.known else self._versions
            known = known | {path: it.version if it else b"" for path, it in changes.items()}
            self._versions = {path: version for path, version in known.items() if version}
            return p.Listing(changes, matches, submitted)

    def digest_now(self, patterns: tuple[str, ...] | None) -> bytes:
        """Of the listing that the last node would get, which it can compare without asking."""
        with self._listing:
            known = {"": b""} | self._versions
            listing = self.list_folder(p.ListFolder(self._root, known, [], list(patterns or ())))
            return digest_of_listing(self._versions, listing.matches)

    def _locate(self, path: str) -> str | None:
        """None if a node may not read it."""
        if paths.is_normal(path) and all(part in self._named for part in rules.guarded_parts(path)):
            return f"{self._root}/{path}"
        return None

    def read(self, query: p.ReadFiles) -> list[bytes | None]:
        return transfer.read(query.pieces, self._locate)

    def digests(self, query: p.GetDigests) -> list[bytes]:
        return [paths.digest_of(place) if place else b"" for place in map(self._locate, query.paths)]
