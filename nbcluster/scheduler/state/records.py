"""The scheduler's records. They refer to each other, so they share one module."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request
from nbcluster.protocol.states import ActorState, GroupState, NodeState
from nbcluster.scheduler.state.resources import Grant, Occupant, ResourceSet
from nbcluster.scheduler.state.transitions import (
    NEEDS_INPUTS,
    LeaseState,
    PoolState,
    TaskState,
)

NOTHING = m.Value()
SUMMARY_PREFIX = "all-"
"""A `TaskSummary`'s id is this and a number. Cancelling that id cancels all of its tasks."""


@dataclass(slots=True, eq=False)
class ObjectEntry:
    """Anything that lives while it is held: a value, a segment, a task spec, an actor."""

    ref_count: int = 0
    """Each process counts once, as its `holds` is a set. Tasks and values count through their `refs`."""
    value: m.Value | None = None
    watchers: list[str] | None = None
    dependents: list[Task] | None = None
    recipe: Recipe | None = None


@dataclass(slots=True, eq=False)
class Segment:
    size: int
    stores: list[str]
    lost: str = ""
    result: str = ""
    """The id of the task's result, or the stream's item, that it holds."""
    unrepeatable: str = "it is no task's result, but came from `put`, an argument or a cell"
    """Why it is not computed again."""
    backed_up_for: Owner | None = None
    failed_copies: int = 0


@dataclass(slots=True, eq=False)
class Recipe:
    """What it takes to run a task again. It lasts while a large result, or a later recipe, uses it."""

    task: Task
    """The latest run."""
    args: m.Value
    deps: tuple[str, ...]
    inputs: dict[str, Recipe]
    """The recipes of the large values that it reads. It does not hold those values."""
    pins: list[str]
    """The small things that it holds."""
    users: int = 0
    is_forgotten: bool = False


@dataclass(slots=True, eq=False)
class Pin:
    """One hold, which all the recipes that need the thing share."""

    size: int
    users: int = 0


@dataclass(slots=True, eq=False)
class Stream:
    """How far a generator has got, over all its attempts. Item 3 has the id `<id>.3`."""

    id: str
    produced: int = 0
    taken: int = 0
    lost: set[int] = field(default_factory=set)
    """Items that its next attempt is to make again."""
    recipe: Recipe | None = None


@dataclass(slots=True, eq=False)
class Owner:
    """Whose work it is: a notebook or script, or a detached actor."""

    id: str
    turn: int = 0
    alive: bool = True
    backed_up: int = 0
    """Bytes of its values that are kept in two places."""


@dataclass(slots=True, eq=False)
class Process:
    id: str
    owner: Owner
    node: Node | None = None
    lease: Lease | None = None
    holds: set[str] = field(default_factory=set)
    heard: float = 0.0
    pushed: dict[str, int] = field(default_factory=dict)
    """The sizes of the held values whose data it was sent."""
    pushed_size: int = 0
    is_expelled: bool = False
    """It is a worker that has sent nonsense, and its node is killing it."""

    @property
    def is_notebook(self) -> bool:
        """Or a script or a pool, as opposed to a worker or a forked child."""
        return self.owner.id == self.id


@dataclass(slots=True, eq=False)
class TaskSummary:
    """Progress of all work that has one owner, origin, name and kind."""

    id: str
    owner: Owner
    name: str
    kind: str
    origin: str
    unsettled: int = 0
    done: int = 0
    failed: int = 0
    cancelled: int = 0
    recomputed: int = 0
    failure: str = ""
    changed: float = 0.0
    latest: Task | None = None


@dataclass(slots=True, eq=False)
class TaskDefinition:
    """A task spec, with what the head adds to it."""

    task_spec: m.TaskSpec
    entry: ObjectEntry
    submitter: str
    caller: str
    """Whose calls on an actor keep their order: a client, an actor or a task, not a reused worker."""
    owner: Owner
    depth: int
    summary: TaskSummary
    request: Request
    """Without its name, so that work which differs only by name queues together, except for `on_join`."""
    sched_class: SchedulingClass | None = None
    sent_to: dict[Node, None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Task:
    """A task, a cell, an actor's constructor, a call on an actor, or the making of a group."""

    id: str
    definition: TaskDefinition
    args: m.Value
    deps: tuple[str, ...]
    order: int
    since: float
    state: TaskState = NEEDS_INPUTS
    missing: int = 0
    has_waited: bool = False
    attempt: int = 0
    lease: Lease | None = None
    children: set[str] | None = None
    started: float = 0.0
    """Read it through `Lease.start_of`."""
    seconds: float = 0.0
    note: str = ""
    """Why it failed or was cancelled."""
    interrupted: bool = False
    """It was asked to stop and to answer for itself, so it is never run again."""
    is_restart: bool = False
    """It makes an actor, a group or a value once more, whose Ref has settled before."""
    loss: str = ""
    """If it computes a value again, how that was lost."""
    stream: Stream | None = None


@dataclass(slots=True, eq=False)
class SchedulingClass:
    """The queue of all work that asks for the same thing, so that one look serves a million tasks."""

    owner: Owner
    kind: m.Kind
    depth: int
    request: Request
    number: int
    queue: deque[Task] = field(default_factory=deque)
    candidates: dict[Capacity, None] = field(default_factory=dict)
    """Where there may be room. Every other place that could hold it is watched instead."""
    leases: dict[Lease, None] = field(default_factory=dict)
    sent_ahead: dict[Lease, None] = field(default_factory=dict)
    """Its leases that were sent tasks ahead."""
    seconds: float = 1.0
    """How long its tasks have lately taken."""
    plain_results: int = 0
    """How many of its latest results were small values with no Ref inside."""
    used: float = 0.0
    moved: float = 0.0
    """When a task of it last ended, or it was last seen below its worker limit."""
    limit_factor: int = 1
    """How many times the usual worker limit may wait on one node."""
    fails_at: float | None = None
    """When it fails, unless a node that could hold it has come back."""
    retired: bool = False
    floor: Request | None = None
    """Its `Waitlist`'s, once it has had to wait."""

    @property
    def default_cpus(self) -> int:
        return default_cpus(self.kind, self.request)


def default_cpus(kind: str, request: Request) -> int:
    return UNIT if kind in ("task", "cell") and not request.reserve_nothing else 0


@dataclass(slots=True, eq=False)
class BusySpan:
    node: str
    pid: int
    summary: TaskSummary
    start: float
    end: float
    count: int = 0
    failed: bool = False
    cancelled: bool = False


@dataclass(slots=True, eq=False)
class Lease:
    """Resources and a worker, for one actor or for one task after another."""

    id: str
    sched_class: SchedulingClass
    node: Node
    capacity: Capacity
    grant: Grant
    cores: tuple[int, ...]
    progressed: float
    state: LeaseState = LeaseState.OPEN
    tasks: dict[str, Task] = field(default_factory=dict)
    """In the order sent; the first is the one that runs."""
    actor: Actor | None = None
    process: Process | None = None
    pid: int = 0
    blocked: m.Blocked | None = None
    """What its worker waits for, while it has lent its CPUs."""
    recalling: bool = False
    """Its node has yet to answer a `Recall`."""
    last_succeeded: TaskDefinition | None = None
    """That of the last task to end here, unless it failed."""
    busy_span: BusySpan | None = None
    activity: str = ""
    """What its current task waits for on the node, such as files or packages."""

    @property
    def current(self) -> Task | None:
        return next(iter(self.tasks.values()), None)

    @property
    def at_once(self) -> int:
        return self.sched_class.request.concurrency or 1

    @property
    def running(self) -> Iterable[Task]:
        """This includes a task that has been cancelled and has yet to stop."""
        return islice(self.tasks.values(), self.at_once)

    def start_of(self, task: Task) -> float:
        """Of a task that runs."""
        return task.started if self.at_once > 1 else self.progressed

    @property
    def detached_workspace(self) -> str:
        """Its name, if that is what the lease runs."""
        task_spec = self.actor.definition.task_spec if self.actor else None
        return (
            task_spec.name
            if task_spec and task_spec.kind == "workspace" and task_spec.request.detached
            else ""
        )

    @property
    def paused(self) -> Task | None:
        """The stream that waits here for its reader."""
        task = self.tasks.get(self.blocked.ids[0]) if self.blocked else None
        return task if task and task.stream else None

    @property
    def held_up_call(self) -> Task | None:
        """The next call of an actor that a paused stream keeps busy."""
        behind = islice(self.tasks.values(), self.at_once, None)
        return next(behind, None) if self.actor and self.paused else None

    @property
    def lendable(self) -> Grant:
        """The part of its grant that others may use while it is blocked: the CPUs."""
        return Grant({"cpus": self.grant.cpus} if self.grant.cpus else {}, self.grant.slots)


@dataclass(slots=True, eq=False)
class BufferedOutput:
    output: m.Output
    at: float
    sent_to: Process | None

    @property
    def was_seen(self) -> bool:
        """A notebook's end is noticed late, so only a later word from it shows that it was there."""
        return self.sent_to is not None and self.sent_to.heard > self.at


@dataclass(slots=True, eq=False)
class Actor:
    id: str
    definition: TaskDefinition
    args: m.Value
    deps: tuple[str, ...]
    owner: Owner
    """Who owns the work that it submits."""
    state: ActorState = ActorState.WAITING
    lease: Lease | None = None
    restarts: int = 0
    ready: deque[Task] = field(default_factory=deque)
    held_back: dict[str, deque[Task]] = field(default_factory=dict)
    """By caller: a call that lacks an input, and that caller's later calls."""
    death: m.Value = NOTHING
    last_lease: Lease | None = None
    """It stays when the lease has ended."""
    started: float = 0.0
    ended: float = 0.0
    was_cut_short: bool = False
    """It had been made, and was then killed or lost."""
    output: deque[BufferedOutput] = field(default_factory=deque)
    output_size: int = 0
    listener: str = ""
    """The tag that takes the output of a detached workspace whose first notebook has gone."""


@dataclass(slots=True, eq=False)
class Group:
    id: str
    definition: TaskDefinition
    creator: str
    """The task, actor or owner that it ends with."""
    state: GroupState = GroupState.WAITING
    bundles: list[tuple[Capacity, Grant]] = field(default_factory=list)
    leases: dict[Lease, None] = field(default_factory=dict)
    tasks: dict[Task, None] = field(default_factory=dict)
    removal_reason: str = ""


Rank = tuple[int, int, int, int, SchedulingClass]
"""The lowest goes first."""


@dataclass(slots=True, eq=False)
class Waitlist:
    """One owner's scheduling classes that found no room in one place, and that ask for much the same."""

    capacity: Capacity
    owner: Owner
    floor: Request
    """While there is no room for this, there is none for any of them."""
    heap: list[Rank] = field(default_factory=list)
    count: int = 0
    """The heap may also have classes that have left."""
    refused_at: int = 0
    """The counter when one of them last found no room."""


@dataclass(slots=True, eq=False)
class Capacity(ResourceSet):
    """The resources of a place where work can go: a whole node, or one bundle of a group."""

    node: Node
    is_bundle: bool = False
    waitlists: dict[tuple[Owner, Request], Waitlist] = field(default_factory=dict)
    watchers: dict[SchedulingClass, Waitlist] = field(default_factory=dict)
    """The scheduling classes that are on them."""

    @classmethod
    def of_node(cls, node: Node) -> Capacity:
        spec = node.spec
        whole, part = divmod(spec.cpus, UNIT)
        slots = dict(enumerate([UNIT] * whole + [part] * bool(part)))
        total = {"cpus": spec.cpus, "memory": spec.memory, **dict(spec.resources)}
        return cls(total, slots, {gpu.index: UNIT for gpu in spec.gpus}, node.gpus, node.gpu_usage, node)

    @classmethod
    def of_bundle(cls, node: Node, grant: Grant) -> Capacity:
        """A bundle has its GPUs already, so what other programs do with them keeps no work out of it."""
        total, slots, gpus = dict(grant.amounts), dict(grant.slots), dict(grant.gpus)
        return cls(total, slots, gpus, node.gpus, gpu_usage={}, node=node, is_bundle=True)

    def occupant(self, gpu: int, request: Request) -> Occupant:
        if any(gpu in gpus for gpus in self.node.kept_workers.values()):
            return Occupant.KEPT
        if gpu in self.node.warm_workers.get(request.near, ()):
            return Occupant.WANTED
        is_warm = any(gpu in gpus for gpus in self.node.warm_workers.values())
        return Occupant.WARM if is_warm else Occupant.NONE

    def emptied(self) -> Capacity:
        return Capacity(
            self.total, self.slot_total, self.gpu_total, self.gpus, self.gpu_usage, self.node, self.is_bundle
        )

    def copy(self) -> Capacity:
        copy = self.emptied()
        copy.free, copy.slot_free, copy.gpu_free = dict(self.free), dict(self.slot_free), dict(self.gpu_free)
        return copy


@dataclass(slots=True, eq=False)
class Node:
    id: str
    spec: m.NodeSpec
    state: NodeState = NodeState.READY
    gpu_usage: dict[int, m.GpuUsage] = field(default_factory=dict)
    leases: dict[Lease, None] = field(default_factory=dict)
    groups: dict[Group, None] = field(default_factory=dict)
    processes: dict[str, Process] = field(default_factory=dict)
    kept_workers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The ids of the processes that hold live values, each with its GPUs."""
    warm_workers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    segments: dict[str, None] = field(default_factory=dict)
    to_copy: deque[str] = field(default_factory=deque)
    """Segments that another store should get from it."""
    sending: dict[str, str] = field(default_factory=dict)
    """Those under way, each with its target."""
    resting: dict[str, float] = field(default_factory=dict)
    """Those whose copy has failed, each with the time of the next try."""
    failed_to_copy: NodeState | None = None
    """Its state when users were last told of a copy that was given up."""
    preparing: dict[str, None] = field(default_factory=dict)
    usage: m.Usage = field(default_factory=m.Usage)
    history: dict[str, deque[int]] = field(default_factory=dict)
    granted_at: int = 0
    """The counter at its latest grant."""
    busy_at: float = 0.0
    stop_at: float | None = None
    log: str = ""
    """The end of what it has logged."""
    leave_reason: str = ""
    """Why it drains, or why it was lost."""
    is_abandoned: bool = False
    """It drains only because its pool has ended."""
    gpus: dict[int, m.Gpu] = field(init=False)
    labels: dict[str, str] = field(init=False)
    capacity: Capacity = field(init=False)
    whole: Capacity = field(init=False)
    """As if nothing were granted. It is never changed."""

    def __post_init__(self) -> None:
        self.gpus = {gpu.index: gpu for gpu in self.spec.gpus}
        self.labels = dict(self.spec.labels)
        self.capacity = Capacity.of_node(self)
        self.whole = self.capacity.emptied()

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def alive(self) -> bool:
        return self.state is not NodeState.LOST

    @property
    def is_embedded(self) -> bool:
        """It ends with its head, so a second copy of its values would save nothing."""
        return self.spec.store_address.startswith("ipc://")

    def set_gpu_usage(self, readings: Iterable[m.GpuUsage]) -> None:
        """The dict is changed in place, because the node's capacities share it."""
        self.gpu_usage.clear()
        self.gpu_usage.update((gpu.index, gpu) for gpu in readings)

    def describe_state(self) -> str:
        return self.state.value if self.alive else f"{self.state}: {self.leave_reason}"


@dataclass(slots=True, eq=False)
class Pool:
    promise: m.Promise
    process: str
    template: Node
    """A node such as the pool would provide."""
    state: PoolState = PoolState.ACTIVE


@dataclass(slots=True, eq=False)
class Reservation:
    """Resources that are kept back for a starved request."""

    task: Task
    needs: dict[Node, Grant]
    deficit: float
    lapses: float
