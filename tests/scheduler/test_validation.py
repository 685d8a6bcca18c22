"""A peer's well-typed nonsense may cost it its connection, and may not harm the head or anyone else."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import STRATEGIES, Request
from nbcluster.scheduler import handlers
from nbcluster.scheduler.scheduler import ClientJoined, PeerError, PeerLeft, Scheduler
from tests.support import senseless
from tests.support.fuzzing import seeded

_SPEC = {"cpus": 2 * UNIT, "cores": (0, 1), "memory": 10**10, "gpus": (m.Gpu(0, "uuid", "card", 10**10),)}


class Trial:
    """A scheduler that is fed as the head feeds it."""

    def __init__(self, random):
        self.random, self.scheduler, self.now = random, Scheduler(), 0.0
        self.state = self.scheduler.state
        self.numbers = itertools.count()

    def send(self, sender, event):
        self.now += 0.3
        try:
            self.scheduler.handle(sender, event, self.now)
        except PeerError:
            self.scheduler.handle(sender, PeerLeft("it was dropped"), self.now)
        self.scheduler.tick(self.now)
        return m.decode_batch(m.encode([it for line in self.scheduler.commands().values() for it in line]))

    def new_name(self):
        return f"p{next(self.numbers)}"

    def add_node(self, name):
        self.send(name, [m.Join(m.NodeSpec(name, **_SPEC))])

    def add_client(self, name):
        """One that has work of every kind, for nonsense to refer to."""
        self.send(name, ClientJoined())
        work = {
            "task": Request(retries=1),
            "actor": Request(name=f"{name}'s", restarts=1),
            "group": Request(bundles=(Request(cpus=UNIT // 2),), strategy="pack"),
            "call": Request(),
        }
        for kind, request in work.items():
            actor = f"{name}-actor" * (kind == "call")
            task_spec = m.TaskSpec(f"{name}-{kind}s", kind, kind, request, actor=actor, refs=(actor,))
            self.send(name, [task_spec, m.Submit(f"{name}-{kind}", task_spec.id, m.Value())])
        for lease in [lease for lease in self.state.leases.values() if not lease.process]:
            self.send(lease.node.id, [m.Opened(lease.id, self.new_name(), 1)])

    def word(self, field):
        """Mostly a name of the kind that the field wants, so that the message gets past the first check."""
        state, random = self.state, self.random
        fitting = {
            "id": [
                *state.tasks,
                *(f"{self.sender}-{next(self.numbers)}" for _ in range(len(state.tasks) + 1)),
            ],
            "task_spec": state.definitions,
            "lease": state.leases,
            "process": state.processes,
            "actor": state.actors,
            "group": state.groups,
            "segment": state.segments,
            "pool": state.pools,
            "strategy": STRATEGIES,
            "error": ["", m.RAISED, m.CANCELLED, "WorkerLostError", "TimeLimitError"],
            "if_exists": ["replace", "reuse", "error"],
            **dict.fromkeys(("node", "store"), state.nodes_by_name),
            **dict.fromkeys(("ids", "refs", "deps", "started", "subject", "parent"), state.entries),
        }.get(field)
        odd = ["", " ", m.HEAD, "cpus", "gpus", "pool", "a-b", "{x}", *state.processes, *state.nodes]
        return random.choice([*fitting] if fitting and random.random() < 0.8 else [*odd, *state.entries])

    def talk_nonsense(self):
        state, random = self.state, self.random
        while len(state.nodes) < 2:
            self.add_node(self.new_name())
        while len(clients := [it.id for it in state.processes.values() if not it.node]) < 2:
            self.add_client(self.new_name())
        node = random.choice([*state.nodes.values()])
        sender, kinds = random.choices(
            [
                (random.choice(clients), [*handlers.FROM_PROCESS, *[m.Submit, m.TaskSpec, m.Ask] * 3]),
                (node.id, [*handlers.FROM_NODE, m.Done, m.Done]),
                (self.new_name(), [m.Join]),
                (random.choice([*clients, node.id]), senseless.KINDS),
            ],
            weights=[12, 8, 1, 1],
        )[0]
        self.sender = sender
        message = senseless.message(random, random.choice(kinds), self.word)
        if isinstance(message, m.Relay):
            message.process = self.sender = random.choice([*node.processes, message.process])
            message.message = senseless.message(random, random.choice([*handlers.FROM_PROCESS]), self.word)
        self.send(sender, [message])
        if isinstance(message, m.TaskSpec):
            self.send(sender, [m.Submit(f"{sender}-{next(self.numbers)}", message.id, m.Value())])

    def check_that_a_newcomer_is_served(self):
        self.send("good", ClientJoined())
        for kind in (
            m.ListNodes,
            m.GetResources,
            m.ListTasks,
            m.ListActors,
            m.ListGroups,
            m.Why,
            m.GetSnapshot,
        ):
            assert [it for it in self.send("good", [m.Ask("good-q", kind())]) if type(it) is m.Answer]
        for peer in [*self.state.nodes, *self.state.processes]:
            if peer != "good":
                self.send(peer, PeerLeft("it disconnected"))
        self.add_node("sound")
        task_spec = m.TaskSpec("good-1", "task", "fit", Request(cpus=1, priority=2**62))
        sent = self.send("good", [task_spec, m.Submit("good-2", task_spec.id, m.Value())])
        while not (wanted := [it for it in sent if type(it) is m.Run and it.id == "good-2"]):
            # What a detached actor left behind may go first.
            done = [m.Done(it.lease, it.id, m.Value()) for it in sent if type(it) is m.Run]
            assert done
            sent = self.send("sound", done)
        done = m.Done(wanted[0].lease, "good-2", m.Value(b"result"))
        assert m.Settled("good-2", done.value) in self.send("sound", [done])


def try_nonsense(random):
    trial = Trial(random)
    for _ in range(60):
        trial.talk_nonsense()
    trial.check_that_a_newcomer_is_served()


@seeded(100)
@given(st.randoms(use_true_random=True))
def test_only_a_peer_error_comes_out_and_the_scheduler_still_serves(random):
    try_nonsense(random)
