"""A real head under a fake clock and network. Connections keep their order, and delay at random."""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from nbcluster.head.core import Drop, Heartbeat, Receive, Tick
from nbcluster.protocol import messages as m
from nbcluster.scheduler import invariants
from nbcluster.scheduler.scheduler import TICK
from nbcluster.transport import link, sockets
from tests.scheduler.head import Head


@dataclass
class Connection:
    """A peer's end."""

    role: str
    link: "link.Link" = field(default_factory=link.Link)
    is_welcome: bool = False
    is_mute: bool = False


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.faults = False
        self.check_every = 1
        self.peers, self.connections = {}, {}
        self.seen = Counter()
        """How often each thing happened, so that a test can tell what its seeds have covered."""
        self.cancelled = set()
        self.notices = []
        """All that clients were told, as pairs of a client's id and a text."""
        self.head = Head(self._from_head, self.seen)
        self._events = []
        self._numbers = itertools.count()
        self._clear_at = {}
        self._flush_due = False
        self._dying_for = self._restarts = 0
        self.after(TICK, self._tick)

    @property
    def scheduler(self):
        return self.head.core.scheduler

    @property
    def state(self):
        """A restart replaces it."""
        return self.head.core.scheduler.state

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def chance(self, probability):
        return self.rng.random() < probability

    def after(self, delay, act):
        heapq.heappush(self._events, (self.now + delay, next(self._numbers), act))

    def run_until(self, condition, seconds):
        """Whether the condition came to hold within that much simulated time."""
        deadline = self.now + seconds
        while not condition():
            if self._events[0][0] > deadline:
                self.now = deadline
                return False
            self.now, _, act = heapq.heappop(self._events)
            act()
        return True

    def run_for(self, seconds):
        self.run_until(lambda: False, seconds)

    # The network.

    def connect(self, peer, role):
        self.peers[peer.id], self.connections[peer.id] = peer, Connection(role)
        self._greet(peer.id)

    def disconnect(self, name, reason, may_return=False):
        """The head gives a peer up, after all that is on its way."""

        def drop():
            if self.head.is_up:
                self._take(Drop(self.now, name, reason, may_return))
            else:
                self.after(TICK, drop)

        del self.peers[name]
        self._carry((name, m.HEAD), drop)

    def to_head(self, sender, message):
        if isinstance(message, m.Cancel):
            self.cancelled.add(message.id)
        self.connections[sender].link.queue([message])
        self._push(sender)

    def _greet(self, name):
        hello = link.Hello(m.WIRE_VERSION, sockets.PYTHON, self.connections[name].role, name)
        self._frame_to_head(name, link.HELLO + msgspec.json.encode(hello))

    def _push(self, name):
        connection = self.connections[name]
        for frame in connection.link.frames() if connection.is_welcome else ():
            if not connection.is_mute:
                self._frame_to_head(name, frame)

    def _carry(self, way, act):
        delay = self.rng.uniform(0, 0.8) if self.faults and self.chance(0.03) else self.rng.uniform(0, 0.002)
        arrival = self._clear_at[way] = max(self.now + delay, self._clear_at.get(way, 0))
        heapq.heappush(self._events, (arrival, next(self._numbers), act))

    def _frame_to_head(self, name, frame):
        def arrive():
            if self.head.is_up and restarts == self._restarts:
                self._take(Receive(self.now, False, name.encode(), frame))

        restarts = self._restarts
        self._carry((name, m.HEAD), arrive)

    def _from_head(self, name, frame):
        def arrive():
            if name not in self.peers or restarts != self._restarts:
                return
            connection = self.connections[name]
            if frame[:1] == link.WELCOME:
                connection.is_welcome = True
            elif not connection.is_welcome:
                return
            else:
                for message in connection.link.receive(frame):
                    if peer := self.peers.get(name):
                        peer.receive(message)
            self._push(name)

        assert frame[:1] not in (link.BYE, link.REFUSED) or name not in self.peers, frame[1:].decode()
        restarts = self._restarts
        self._carry((m.HEAD, name), arrive)

    # The head's loop.

    def _take(self, step):
        self.head.take(step)
        if not self._flush_due:
            self._flush_due = True
            self.after(self.rng.choice([0, 0, 0.002]), self._flush)  # Sometimes several events make a batch.

    def _tick(self):
        if self.head.is_up:
            self.head.take(Tick(self.now))
            self._flush(everything=True)
        self.after(TICK, self._tick)

    def _flush(self, everything=False):
        self._flush_due = False
        if not self.head.is_up:
            return
        self.head.send(everything, dies_in_a_chore=bool(self._dying_for))
        self.seen["steps"] += 1
        if self.head.is_up and self.seen["steps"] % self.check_every == 0:
            invariants.check(self.state)
        self.seen["a lease was parked"] += bool(self.state.parked)
        self.seen["a reservation against starvation"] += bool(self.state.reservation)

    def kill_head(self, seconds, in_a_chore=False):
        """It is restarted after that long, and what was on its way is lost. It must have been saved."""
        if self.head.is_up and not self._dying_for:
            self._dying_for, self.head.is_up = seconds, in_a_chore
            self.after(seconds, self._restart_head)

    def _restart_head(self):
        self.head.restart()
        self._dying_for, self._restarts = 0, self._restarts + 1
        self._take(Heartbeat(self.now))
        for name in self.peers:
            if not self.connections[name].is_welcome:
                self._greet(name)
            self.connections[name].link.heartbeat()
            self._push(name)
