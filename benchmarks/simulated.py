"""The real scheduler under nodes that answer at once, with each message handled as an event of its own."""

import itertools
import time
from collections import deque

from benchmarks.sampling import check
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request
from nbcluster.protocol.states import ActorState
from nbcluster.scheduler.scheduler import TICK, ClientJoined, Scheduler

ACTORS_A_NODE = 20
CPUS_A_NODE = 24
TASKS_A_NODE = 40
CLIENT = "client"
_STEP = 1e-4
"""Simulated seconds between two events."""


class World:
    def __init__(self):
        self.scheduler = Scheduler()
        self.inbox = deque()
        self.events = self.succeeded = 0
        self.seconds = 0.0
        self._ids = (f"{CLIENT}-{number}" for number in itertools.count())

    def send(self, kind, *fields, **named):
        message = kind(next(self._ids), *fields, **named)
        self.inbox.append((CLIENT, [message]))
        return message.id

    def run(self):
        while self.inbox:
            sender, event = self.inbox.popleft()
            self.events += 1
            began = time.thread_time()
            self.scheduler.handle(sender, event, self.events * _STEP)
            if self.events % round(TICK / _STEP) == 0:
                self.scheduler.tick(self.events * _STEP)
            commands = self.scheduler.commands()
            self.seconds += time.thread_time() - began
            for receiver, messages in commands.items():
                self.inbox.extend((receiver, [answer]) for answer in self._answers(messages))

    def _answers(self, messages):
        for message in messages:
            if isinstance(message, m.Open):
                yield m.Opened(message.lease, f"worker{message.lease}", int(message.lease))
            elif isinstance(message, m.Run):
                yield m.Done(message.lease, message.id, m.Value(b"result"), 0.05)
            elif isinstance(message, m.Recall):
                yield m.Returned(message.lease, [])
            elif isinstance(message, m.Close) and message.kill:
                yield m.Exited(f"worker{message.lease}", message.lease, "WorkerLostError", "was stopped.", [])
            elif isinstance(message, m.Settled):
                self.succeeded += message.value.data == b"result"


def seconds_an_event(nodes):
    """Nodes join, actors start and are called, tasks compete for the CPUs that are left, and all ends."""
    world = World()
    world.inbox.append((CLIENT, ClientJoined()))
    for number in range(nodes):
        spec = m.NodeSpec(f"node{number}", CPUS_A_NODE * UNIT, tuple(range(CPUS_A_NODE)), 10**11)
        world.inbox.append((spec.name, [m.Join(spec)]))
    cls = world.send(m.TaskSpec, "actor", "Counter", Request(cpus=UNIT))
    actors = [world.send(m.Submit, cls, m.Value()) for _ in range(nodes * ACTORS_A_NODE)]
    world.run()
    check(
        sum(actor.state is ActorState.ALIVE for actor in world.scheduler.state.actors.values()), len(actors)
    )
    for actor in actors:
        method = world.send(m.TaskSpec, "call", "add", Request(), actor=actor, method="add", refs=(actor,))
        world.send(m.Submit, method, m.Value())
    function = world.send(m.TaskSpec, "task", "increment", Request(retries=2))
    for _ in range(nodes * TASKS_A_NODE):
        world.send(m.Submit, function, m.Value())
    world.run()
    world.inbox.extend((CLIENT, [m.End(actor, "was killed.")]) for actor in actors)
    world.run()
    check(world.succeeded, nodes * (2 * ACTORS_A_NODE + TASKS_A_NODE))
    check(len(world.scheduler.state.leases), 0)
    return world.seconds / world.events
