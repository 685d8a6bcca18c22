"""On a node: on whose behalf a mirror is being worked on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from nbcluster.protocol import messages as m
from nbcluster.protocol import peers as p
from nbcluster.transport.replies import Replies

T = TypeVar("T")


class Abandoned(Exception):
    """The work that waited for this has been interrupted, or has ended."""


@dataclass(eq=False)
class Job:
    replies: Replies
    origin: p.Origin
    tag: str
    worker: str = ""
    waits_for: str = "the notebook to answer about its files"
    """The rest of a sentence. The node's loop passes it on if the job takes long."""
    is_abandoned: bool = False

    def start(self, query: m.Query[T]) -> Callable[[float | None], T]:
        return self.replies.ask_peer(self.origin.client, query)

    def ask(self, query: m.Query[T]) -> T:
        """Raises LookupError if the client has gone."""
        return self.start(query)(None)

    def tell(self, text: str, under_each_cell: bool = False) -> None:
        self.ask(p.Tell(self.tag, text, under_each_cell))

    def report(self, text: str) -> None:
        if self.is_abandoned:
            raise Abandoned
        self.waits_for = text
