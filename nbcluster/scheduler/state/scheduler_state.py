"""All of the scheduler's records, with the indexes and the lists of pending work that lead to them."""

from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from typing import Literal

from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.request import Request
from nbcluster.protocol.states import Status
from nbcluster.scheduler.state.records import (
    Actor,
    BusySpan,
    Capacity,
    Group,
    Lease,
    Node,
    ObjectEntry,
    Owner,
    Pin,
    Pool,
    Process,
    Recipe,
    Reservation,
    SchedulingClass,
    Segment,
    Task,
    TaskDefinition,
    TaskSummary,
)
from nbcluster.scheduler.state.transitions import (
    QUEUED,
)

HISTORY = 10_000
SPANS = 2_000


@dataclass(eq=False)
class SchedulerState:
    now: float = 0.0
    counter: int = 0
    outbox: defaultdict[str, list[m.Message]] = field(default_factory=lambda: defaultdict(list))

    processes: dict[str, Process] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    nodes_by_name: dict[str, Node] = field(default_factory=dict)
    lost_nodes: deque[Node] = field(default_factory=lambda: deque(maxlen=50))
    last_words: dict[str, str] = field(default_factory=dict)
    """By name, the end of the log of each node that has lately left, in whatever way."""
    draining: dict[Node, None] = field(default_factory=dict)
    copying: dict[Node, None] = field(default_factory=dict)
    """Nodes that have segments to hand to another store."""
    pools: dict[str, Pool] = field(default_factory=dict)
    on_join: list[m.OnJoin] = field(default_factory=list)
    preparations: dict[str, Node] = field(default_factory=dict)
    forwarded: dict[str, str] = field(default_factory=dict)
    """For each unanswered question that the head has passed on, the node or process that has it."""

    entries: dict[str, ObjectEntry] = field(default_factory=dict)
    segments: dict[str, Segment] = field(default_factory=dict)
    in_memory: OrderedDict[str, int] = field(default_factory=OrderedDict)
    """The sizes of the values that count against the head's memory, the oldest first."""
    in_memory_size: int = 0
    spilling_has_failed: bool = False
    recipes: OrderedDict[Recipe, None] = field(default_factory=OrderedDict)
    pins: dict[str, Pin] = field(default_factory=dict)
    recipes_size: int = 0
    definitions: dict[str, TaskDefinition] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    actors: dict[str, Actor] = field(default_factory=dict)
    names: dict[tuple[str, str], Actor] = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)
    groups_by_creator: dict[str, list[Group]] = field(default_factory=dict)
    leases: dict[str, Lease] = field(default_factory=dict)
    sched_classes: dict[tuple[Owner, str, int, Request], SchedulingClass] = field(default_factory=dict)

    waiting: dict[SchedulingClass, None] = field(default_factory=dict)
    """Scheduling classes with a queue."""
    sent_ahead: dict[SchedulingClass, None] = field(default_factory=dict)
    """Scheduling classes with tasks sent ahead."""
    blocked: dict[Lease, None] = field(default_factory=dict)
    parked: Lease | None = None
    """One that runs nothing, and is kept for its function's next call."""
    put_off_cancels: dict[Task, tuple[m.StopKind | Literal["unless running"], str]] = field(
        default_factory=dict
    )
    """Tasks in chains, each with how and why it is to be cancelled."""
    reservation: Reservation | None = None
    last_lapse: tuple[str, float, float] = ("", 0.0, 0.0)
    """The last task whose reservation lapsed, how long that one lasted, and when it may have another."""
    last_reminder: tuple[list[str], float, float] = field(default_factory=lambda: ([], 0.0, 0.0))
    """The stalled tasks for which `InTheWay` was last sent, when, and how long until it is repeated."""

    # Consequences still to follow. Lists instead of recursion, as a failure can run down a chain of millions.
    unreferenced: list[str] = field(default_factory=list)
    unblocked: deque[Task] = field(default_factory=deque)
    settled: list[tuple[Task, m.Value]] = field(default_factory=list)
    """Settled tasks that something more than their Ref depends on."""
    newly_dead: list[Actor] = field(default_factory=list)
    """Actors that have died, and whose groups and work have yet to follow."""
    woken: dict[SchedulingClass, None] = field(default_factory=dict)
    freed: dict[Capacity, None] = field(default_factory=dict)
    changed_leases: dict[Lease, None] = field(default_factory=dict)
    changed_actors: dict[Actor, None] = field(default_factory=dict)

    summaries: dict[tuple[str, str, str, str], TaskSummary] = field(default_factory=dict)
    history: deque[Task] = field(default_factory=lambda: deque(maxlen=HISTORY))
    busy_spans: deque[BusySpan] = field(default_factory=lambda: deque(maxlen=SPANS))
    attempts: deque[tuple[Task, Lease, int, float, float, Status]] = field(
        default_factory=lambda: deque(maxlen=HISTORY)
    )
    """With each one's number, end, seconds and outcome. Tuples, as one is made for every task."""
    attempt_count: int = 0
    ended_actors: deque[Actor] = field(default_factory=lambda: deque(maxlen=200))
    ended_groups: deque[Group] = field(default_factory=lambda: deque(maxlen=200))

    def next(self) -> int:
        self.counter += 1
        return self.counter

    def send(self, process_id: str, message: m.Message) -> None:
        """Send to a client, or to a worker through its node."""
        process = self.processes.get(process_id)
        if process and process.node:
            self.outbox[process.node.id].append(m.Relay(process_id, message))  # type: ignore[arg-type]
        elif process or process_id in self.nodes or process_id == m.HEAD:
            self.outbox[process_id].append(message)

    def fail_forwarded(self, gone: str) -> None:
        for question in [question for question, receiver in self.forwarded.items() if receiver == gone]:
            del self.forwarded[question]
            self.send(maker_of(question), m.Answer(question, error=m.PEER_GONE))

    def broadcast(self, message: m.Message) -> None:
        for process in self.processes.values():
            if process.is_notebook:
                self.outbox[process.id].append(message)

    def first_queued(self, sched_class: SchedulingClass) -> Task | None:
        """The task at the head of a queue. Cancelled ones are dropped here, not searched for."""
        queue = sched_class.queue
        while queue:
            if queue[0].state is QUEUED:
                return queue[0]
            queue.popleft()
        self.waiting.pop(sched_class, None)
        return None

    def wake(self, capacity: Capacity) -> None:
        """Something was given back here, so look again at whatever waits for it."""
        self.freed[capacity] = None

    def wake_node(self, node: Node) -> None:
        """For what a node's bundles share with the rest of it: room for a process."""
        self.wake(node.capacity)
        for group in node.groups:
            for bundle, _ in group.bundles:
                self.wake(bundle)
