"""All of the head that is a pure function of its steps: the scheduler, and the links to its peers.

Given the same steps again, it makes the same frames under the same numbers. So a head that has replayed
them looks, to every peer, like a connection that was down for a while.
"""

import logging
from collections import deque
from dataclasses import dataclass, field

from msgspec import Struct

from nbcluster.protocol import messages as m
from nbcluster.scheduler.scheduler import ClientJoined, PeerError, PeerLeft, Scheduler
from nbcluster.transport.hub import Arrived, Connections, Hub, Left

log = logging.getLogger("nbcluster")


class _Step(Struct, array_like=True, gc=False, tag=True):
    pass


class Receive(_Step):
    now: float
    is_secure: bool
    token: bytes
    frame: bytes


class Heartbeat(_Step):
    now: float


class Drop(_Step):
    now: float
    process: str
    reason: str
    may_return: bool


class Tick(_Step):
    now: float


class Send(_Step):
    """Send what the scheduler has decided."""

    everything: bool
    checksum: int
    """The connections' until now, by which a replay knows that it is true."""


class Served(_Step):
    """The first chore is done."""

    outcomes: list[m.AnyMessage]


Step = Receive | Heartbeat | Drop | Tick | Send | Served


class Diverged(Exception):
    """A replay does not give the frames that were sent the first time."""


@dataclass
class HeadState:
    connections: Connections
    scheduler: Scheduler = field(default_factory=Scheduler)
    unhurried: dict[str, list[m.Message]] = field(default_factory=dict)
    chores: deque[m.Message] = field(default_factory=deque)
    """What the scheduler leaves to the head, because it needs a disk or a socket."""
    more_ports: list[str] = field(default_factory=list)
    """Where it listens for pools, beside the address in its cluster file."""
    now: float = 0.0


class Core:
    def __init__(self, state: HeadState) -> None:
        self.state, self.scheduler = state, state.scheduler
        self.hub = Hub(state.connections)

    def take(self, step: Step) -> None:
        if isinstance(step, Send):
            self._send(step)
        elif isinstance(step, Receive):
            if found := self.hub.take(step.is_secure, step.token, step.frame):
                self._handle(found[0], found[1], step.now)
        elif isinstance(step, Served):
            self.state.chores.popleft()
            for outcome in step.outcomes:
                self.scheduler.handle_from_head(outcome)
        elif isinstance(step, Tick):
            self.scheduler.tick(step.now)
        elif isinstance(step, Heartbeat):
            self.state.now = step.now
            self.hub.heartbeat()
        else:
            self._handle(step.process, self.hub.drop(step.process, step.reason, step.may_return), step.now)

    def _handle(self, process: str, event: Arrived | Left | list[m.AnyMessage], now: float) -> None:
        scheduler = self.scheduler
        if isinstance(event, Arrived):
            if event.hello.role != "node":
                scheduler.handle(process, ClientJoined(), now)
        elif isinstance(event, Left):
            scheduler.handle(process, PeerLeft(event.reason, event.may_return, event.on_purpose), now)
        elif event:
            try:
                scheduler.handle(process, event, now)
            except PeerError as error:
                self._handle(process, self.hub.drop(process, f"it sent {error}"), now)
            except Exception as error:
                # Whether the fault is the peer's or ours, everyone else's work must not end with it.
                log.exception("could not handle a message")
                reason = f"the head could not handle its message ({error!r})"
                self._handle(process, self.hub.drop(process, reason), now)

    def _send(self, step: Send) -> None:
        state, unhurried = self.state, self.state.unhurried
        if step.checksum != state.connections.checksum:
            raise Diverged("its steps do not give the messages that were sent")
        for process, messages in self.scheduler.commands().items():
            if process == m.HEAD:
                state.chores += messages
                continue
            if earlier := unhurried.pop(process, None):
                messages = earlier + messages
            # The end of a plain lease can ride with the next message: a round trip saves a wake-up.
            if len(messages) == 1 and type(messages[0]) is m.Close and messages[0].unhurried:
                unhurried[process] = messages
            else:
                self.hub.send(process, messages)
        while step.everything and unhurried:
            self.hub.send(*unhurried.popitem())
