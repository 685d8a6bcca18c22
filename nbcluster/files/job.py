"""On a node: on whose behalf a mirror is being worked on."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from nbcluster.protocol import messages as m
from nbcluster.protocol import peers as p
from nbcluster.transport.replies import Replies

T = TypeVar("T")
_REPORT_EVERY = 0.5


class Abandoned(Exception):
    """The work that waited for this has been interrupted, or has ended."""


@dataclass(eq=False)
class Job:
    replies: Replies
    origin: p.Origin
    tag: str
    worker: str = ""
    say: Callable[[str], None] = lambda text: None
    """Takes what the work waits for, as the rest of a sentence."""
    is_abandoned: bool = False
    has_spoken: bool = False
    _reported_at: float = field(default_factory=time.monotonic)

    def start(self, query: m.Query[T]) -> Callable[[float | None], T]:
        return self.replies.ask_peer(self.origin.client, query)

    def ask(self, query: m.Query[T]) -> T:
        """Raises LookupError if the client has gone."""
        return self.start(query)(None)

    def tell(self, text: str) -> None:
        self.ask(p.Tell(self.tag, text))

    def report(self, text: str) -> None:
        if self.is_abandoned:
            raise Abandoned
        if time.monotonic() > self._reported_at + _REPORT_EVERY:
            self._reported_at, self.has_spoken = time.monotonic(), True
            self.say(text)
