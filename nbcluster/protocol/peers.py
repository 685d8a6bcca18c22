"""What workers, nodes and clients ask each other about files, packages and stacks. The head passes it on.

Paths are relative to the notebook's folder, with `/` between their parts. The folder itself is `""`.
"""

from enum import Enum
from typing import Union

import msgspec

from nbcluster.protocol.messages import Query, Record
from nbcluster.protocol.stacks import WorkerStacks

OWN_NODE = ""
"""As the receiver of a worker's `Forward`."""

Stamp = tuple[int, int, int]
"""A file's size, and the times at which its content and its inode last changed."""
FOLDER: Stamp = (-1, 0, 0)
OUTDATED: Stamp = (-2, 0, 0)
"""No file has it."""


class Kind(Enum):
    """Whether a file or folder is sent unasked, and if not, why."""

    PLAIN = 0
    IGNORED = 1
    LINKED = 2
    UNSCANNED = 3
    ENVIRONMENT = 4
    HIDDEN = 5
    KEY = 6
    OUTSIDE = 7
    ELSEWHERE = 8


Item = tuple[Stamp, bool, Kind]
"""The second part says whether it is executable."""


class Origin(Record):
    """The folder and the installation that a client's work is meant to see."""

    client: str
    machine: str
    root: str
    """The notebook's folder. Empty if it is not to be mirrored."""
    inode: tuple[int, int]
    files_limit: int
    fetch_limit: int
    prefix: str
    """Its `sys.prefix`."""
    installations: int
    """How often its packages have changed since it started."""


class Directory(Record):
    version: bytes
    items: dict[str, Item]


class Listing(Record):
    directories: dict[str, Directory | None]
    """Those that differ from what the asker knows. None stands for one that has gone."""
    matches: dict[str, list[str]]
    """For each pattern."""
    submitted: int
    """It is at least as new as the client's work up to this number."""


class Change(Record):
    """What work has done to one path of a mirror."""

    path: str
    stamp: Stamp | None
    """None if it was removed."""
    digest: bytes
    is_executable: bool
    base: bytes
    """The digest of what the mirror got from the notebook. Empty if it got nothing."""


class Verdicts(Record):
    taken: dict[str, Stamp | None] = {}  # noqa: RUF012
    """The stamp of the notebook's file. `OUTDATED` after a conflict, and None if there is no such file."""
    refused: list[str] = []  # noqa: RUF012
    failed: list[str] = []  # noqa: RUF012
    """These, and any that have no verdict, are offered again."""


class Package(Record):
    name: str
    version: str
    source: str = ""
    """The URL that it was installed from, unless that was an index."""


class Installed(Record):
    packages: list[Package]
    modules: dict[str, list[str]]
    """For each top-level module, the names of the packages that provide it."""


# Either end of a mirror asks the other.


class ReadFiles(Query[list[bytes | None]]):
    """Each piece is a path, an offset and a length. None stands for one that cannot be had."""

    root: str
    pieces: list[tuple[str, int, int]]
    mirror: str = ""


# A node or a worker asks a client.


class Identify(Query[str]):
    """What tells this user on this machine from others, also in later sessions."""


class Probe(Query[bool]):
    """Make or remove an empty file, which a node that sees the folder will see. False if it cannot."""

    root: str
    token: str
    exists: bool


class ListFolder(Query[Listing]):
    root: str
    known: dict[str, bytes]
    """Directories to look at, each with the version that the asker has."""
    trees: list[str]
    """Also look at these, and below them."""
    patterns: list[str]


class GetDigests(Query[list[bytes]]):
    root: str
    paths: list[str]


class Offer(Query[Verdicts]):
    """The client takes what it will of these changes, and reads their contents from the asker."""

    root: str
    mirror: str
    node: str
    changes: list[Change]
    staying: dict[str, int]
    """The sizes of all the files that are too large to come unasked."""
    tag: str
    cell: str
    """The id that the copies of one cell share, if one of them made the changes."""


class Tell(Query[None]):
    """Show this text, unless it has been shown before."""

    tag: str
    text: str
    under_each_cell: bool = False


class ListInstalled(Query[Installed]):
    """The packages in the client's environment."""


# A worker asks its own node.


class OpenMirror(Query[str]):
    """The folder that stands for `/` of the client's machine. Empty if the node sees the client's folder."""

    origin: Origin


class Update(Query[int]):
    """Bring the mirror up to date. The answer is the `submitted` of the listing that it then matches."""

    origin: Origin
    patterns: tuple[str, ...] | None
    submitted: int | None
    """A listing that is as new as this will do."""
    tag: str
    listing: bytes = b""
    """So will one with this digest."""


class Need(Query[bool]):
    """The work names or opens these paths. With `fetch`, get them. False if the notebook has gone."""

    origin: Origin
    paths: list[str]
    depth: int
    """How many levels below a folder are wanted."""
    fetch: bool
    tag: str


class WhyMissing(Query[str]):
    """Why the first of these that the notebook has is not in the mirror."""

    origin: Origin
    paths: list[str]


class SendBack(Query[None]):
    """The work has ended."""

    origin: Origin
    tag: str
    cell: str
    has_open_files: bool


class Abandon(Query[None]):
    """Stop working on the asker's other questions."""


# A client asks a node.


class Collect(Query[None]):
    """Offer what has changed, and of the files that would stay, those that match."""

    origin: Origin
    patterns: list[str]
    tag: str


class GetStacks(Query[WorkerStacks | None]):
    """Where a worker's threads are. None if it runs no such work. The node passes it on to that worker."""

    pid: int
    tasks: list[str] = []  # noqa: RUF012
    """It must be running one of these, if any are given."""
    client: str = ""
    """Its work must be this client's, if one is given."""


# Work asks the process that submitted it.


class Call(Query[bytes]):
    """Of a function that the receiver offers under this number. Its arguments and outcome are pickles."""

    service: int
    arguments: bytes


PeerQuery = Union[  # noqa: UP007
    ReadFiles, Identify, Probe, ListFolder, GetDigests, Offer, Tell, ListInstalled, OpenMirror, Update, Need,
    WhyMissing, SendBack, Abandon, Collect, GetStacks, Call,
]  # fmt: skip
decode = msgspec.msgpack.Decoder(PeerQuery).decode
