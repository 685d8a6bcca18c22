"""The real Scheduler under a fake clock and network. Links keep their order, and delay at random."""

import heapq
import itertools
import random
from collections import Counter

from nbcluster.protocol import messages as m
from nbcluster.scheduler import invariants
from nbcluster.scheduler.scheduler import TICK, Scheduler


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.scheduler = Scheduler()
        self.state = self.scheduler.state
        self.now = 0.0
        self.faults = False
        self.check_every = 1
        self.peers = {}
        self.seen = Counter()
        """How often each thing happened, so that a test can tell what its seeds have covered."""
        self._events = []
        self._numbers = itertools.count()
        self._clear_at = {}
        self._flush_due = False
        self.after(TICK, self._tick)

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def chance(self, probability):
        return self.rng.random() < probability

    def after(self, delay, act):
        heapq.heappush(self._events, (self.now + delay, next(self._numbers), act))

    def _carry(self, link, act):
        delay = self.rng.uniform(0, 0.8) if self.faults and self.chance(0.03) else self.rng.uniform(0, 0.002)
        arrival = self._clear_at[link] = max(self.now + delay, self._clear_at.get(link, 0))
        heapq.heappush(self._events, (arrival, next(self._numbers), act))

    def to_head(self, sender, event):
        event = _over_the_wire([event]) if isinstance(event, m.Message) else event
        self._carry((sender, m.HEAD), lambda: self._handle(sender, event))

    def _handle(self, sender, event):
        self.scheduler.handle(sender, event, self.now)
        if not self._flush_due:
            self._flush_due = True
            self.after(self.rng.choice([0, 0, 0.002]), self._flush)  # Sometimes several events make a batch.

    def _tick(self):
        self.scheduler.tick(self.now)
        self._flush()
        self.after(TICK, self._tick)

    def _flush(self):
        self._flush_due = False
        commands = self.scheduler.commands()
        self.seen["steps"] += 1
        if self.seen["steps"] % self.check_every == 0:
            invariants.check(self.state)
        self.seen["a reservation against starvation"] += bool(self.state.reservation)
        for message in commands.pop(m.HEAD, ()):
            if isinstance(message, m.Replicate):
                self.scheduler.handle_from_head(m.Copied(message.segment))
        for receiver, messages in commands.items():
            batch = _over_the_wire(messages)
            self._carry((m.HEAD, receiver), lambda to=receiver, batch=batch: self._deliver(to, batch))

    def _deliver(self, receiver, batch):
        for message in batch:
            if peer := self.peers.get(receiver):
                peer.receive(message)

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


def _over_the_wire(messages):
    return m.decode_batch(m.encode(messages))
