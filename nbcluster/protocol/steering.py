"""What a notebook and a worker say to each other while a person steers the work.

A worker speaks through its output, with the kinds below, so that what it says keeps its place among its
prints. The notebook sends the queries, which the head only passes on.
"""

from typing import Literal, Union

import msgspec
from msgspec import Struct

from nbcluster.protocol.messages import Query, Record
from nbcluster.protocol.peers import Call, GetStacks

QUESTION = "question"
STOP_REPORT = "stop_report"


class Question(Struct):
    worker: str
    number: int
    asker: str
    """The work's name."""
    kind: Literal["text", "secret", "attention"]
    """A debugger first asks for `attention`, which shows no prompt, to learn where it should print."""
    prompt: str = ""


class StopReport(Struct):
    """Why an interrupted cell still runs. A worker whose code holds the GIL can send none."""

    was_caught: bool
    """If not, the interrupt waits for compiled code to return."""
    place: str


class Console(Record):
    """Where a debugger prints, and the text of the notebook's cells by their file names."""

    tag: str = ""
    sources: dict[str, str] = {}  # noqa: RUF012


class IsAsking(Query[bool]):
    """Whether the work still waits for an answer to this question."""

    number: int


class Reply(Query[None]):
    number: int
    text: str = ""
    error: bytes = b""
    """A pickle of what the prompt raised."""
    console: Console | None = None


DebugEnding = Literal["done", "up", "gone"]
"""`up` if the user went up past the worker's oldest frame."""


class Debug(Query[DebugEnding]):
    """Open the debugger on a failure's frames. The answer comes when it is left."""

    failure: int
    console: Console
    has_callers: bool


class StopDebugging(Query[None]):
    failure: int


class CommMessage(Query[None]):
    """What a front end sent to one of the worker's widgets, as a pickle."""

    message: bytes


class Peek(Query[str | None]):
    """Evaluate among a cell's or a workspace's variables. None if that cell's code is not running.

    The answer is the id of a stored `(value, error)`, which the worker holds until `Peeked`.
    """

    expression: str
    cell: str
    """The id of its task. Empty for whatever the process holds."""
    aliases: dict[str, str]
    """The names that the worker has for the notebook's."""
    extras: str
    """The id of a stored dict of the notebook's own variables that it uses."""


class Peeked(Query[None]):
    id: str


SteeringQuery = Union[  # noqa: UP007
    IsAsking, Reply, Debug, StopDebugging, CommMessage, GetStacks, Call, Peek, Peeked,
]  # fmt: skip
decode = msgspec.msgpack.Decoder(SteeringQuery).decode
