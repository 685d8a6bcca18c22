"""The scheduler's entry point: events go in through `handle`, and messages come out of `commands`.

How it works. Ready work joins the queue of its *scheduling class* (owner, depth and request). `dispatch`
grants the head of a queue a *lease*: named cores and GPUs on a node, and a worker. A lease runs one task
after another, or one actor. Whatever gives resources back wakes the classes that found that place full.
"""

from dataclasses import dataclass

from nbcluster.protocol import messages as m
from nbcluster.scheduler import handlers
from nbcluster.scheduler.lifecycle import (
    ahead,
    clients,
    consequences,
    copies,
    dispatch,
    nodes,
    objects,
    parking,
    pools,
    queues,
    reminders,
    tasks,
)
from nbcluster.scheduler.policies import deadlock, starvation, worker_limits
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.validation import PeerError

__all__ = ["TICK", "ClientJoined", "PeerError", "PeerLeft", "Scheduler"]

TICK = 0.1
"""How often to call `tick` while the scheduler is `busy`."""


@dataclass
class ClientJoined:
    pass


@dataclass
class PeerLeft:
    reason: str
    may_return: bool = False
    on_purpose: bool = False


class Scheduler:
    """The only way to change a `SchedulerState`.

    Outside this package, only tests and benchmarks look at `state`.
    """

    def __init__(self) -> None:
        self.state = SchedulerState()
        self._swept = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.state.tasks or self.state.parked or self.state.draining or self.state.copying)

    @property
    def node_ids(self) -> list[str]:
        return list(self.state.nodes)

    def locate(self, segment_id: str) -> m.Location:
        return objects.locate(self.state, segment_id)

    def segment_size(self, segment_id: str) -> int | None:
        """None once the segment has been released."""
        segment = self.state.segments.get(segment_id)
        return segment.size if segment else None

    def data_of(self, object_id: str) -> bytes:
        """Of a value that is in memory; else empty."""
        entry = self.state.entries.get(object_id)
        return entry.value.data if entry and entry.value else b""

    def has_pool(self, name: str) -> bool:
        return name in self.state.pools

    def handle(self, sender: str, event: ClientJoined | PeerLeft | list[m.AnyMessage], now: float) -> None:
        state = self.state
        state.now = now
        process, node = state.processes.get(sender), state.nodes.get(sender)
        if not isinstance(event, list):
            if isinstance(event, ClientJoined):
                clients.client_joined(state, sender)
            elif node:
                nodes.node_left(state, node, event.reason, event.may_return)
            elif process:
                clients.client_left(state, process, "" if event.on_purpose else event.reason)
        elif process:
            process.heard = now
            for message in event:
                handlers.from_process(state, process, message)
                if state.unblocked or state.settled or state.newly_dead:
                    consequences.follow(state)
        elif node:
            for message in event:
                handlers.from_node(state, node, message)
                if state.unblocked or state.settled or state.newly_dead:
                    consequences.follow(state)
        else:
            for message in event:
                handlers.from_newcomer(state, sender, message)
        consequences.follow(state)

    def handle_from_head(self, message: m.AnyMessage) -> None:
        """Take the outcome of a command that was addressed to the head itself, such as its store's."""
        handlers.from_head(self.state, message)

    def tick(self, now: float) -> None:
        state = self.state
        state.now = now
        parking.close(state)
        ahead.tick(state)
        pools.tick(state)
        copies.tick(state)
        # A sweep looks at every class, so with very many it is made less often.
        if now - self._swept >= max(0.5, len(state.sched_classes) / 10_000):
            self._swept = now
            queues.tick(state)
            consequences.follow(state)
            worker_limits.tick(state)
            starvation.tick(state)
            if found := deadlock.find(state):
                tasks.fail_deadlocked(state, found)
            reminders.tick(state)
            tasks.forget_old_summaries(state)
            consequences.follow(state)

    def commands(self) -> dict[str, list[m.Message]]:
        """Place what can be placed, and return the messages to send, by receiver."""
        state = self.state
        dispatch.dispatch(state)
        commands = dict(state.outbox)
        state.outbox.clear()
        return commands
