"""What the head tells about a cluster: the rows of listings, and the panel's snapshot."""

from dataclasses import dataclass, field

from nbcluster.protocol.states import Status


@dataclass(frozen=True)
class GpuInfo:
    """One GPU. `reserved` is the share that work holds; `used` and `others` are bytes really in use."""

    index: int
    uuid: str
    name: str
    memory: int | None
    simulated: bool
    reserved: float = 0.0
    used: int | None = None
    others: int = 0
    utilization: int | None = None


@dataclass(frozen=True)
class NodeInfo:
    """One node. `state` is `ready`, `preparing`, `draining`, or says how it was lost."""

    name: str
    alive: bool
    state: str
    pid: int
    host: str
    cpus: float
    cpu_ids: list[int]
    memory: int
    gpus: list[GpuInfo]
    resources: dict[str, float]
    labels: dict[str, str]
    pool: str


@dataclass(frozen=True)
class WorkerInfo:
    """One worker process. `state` is `busy`, `idle`, `spare` or `stopping`; `cpu` counts cores in use."""

    pid: int
    node: str
    state: str
    reason: str
    cpu: float
    memory: int


@dataclass(frozen=True)
class TaskInfo:
    """One task, cell or actor call. `state` is `waiting`, `running`, `done`, `failed` or `cancelled`."""

    id: str
    name: str
    kind: str
    state: str
    node: str | None
    pid: int | None
    cpu_ids: list[int]
    gpu_ids: list[int]
    simulated: bool
    attempt: int
    seconds: float
    origin: str


@dataclass(frozen=True)
class ActorInfo:
    """One actor or workspace. `state` is `waiting`, `starting`, `alive`, `restarting` or `dead`."""

    id: str
    name: str
    kind: str
    state: str
    node: str | None
    pid: int | None
    cpu_ids: list[int]
    gpu_ids: list[int]
    simulated: bool
    request: str
    queued: int
    restarts: int
    detached: bool


@dataclass(frozen=True)
class GroupInfo:
    """One placement group. `state` is `waiting`, `ready` or `removed`; the lists have an entry a bundle."""

    id: str
    name: str
    state: str
    strategy: str
    bundles: list[str]
    nodes: list[str]
    gpu_ids: list[list[int]]
    simulated: bool


@dataclass(frozen=True)
class Resources:
    """Amounts over all live nodes. Memory is in bytes."""

    total: dict[str, float]
    free: dict[str, float]


@dataclass(frozen=True)
class Story:
    """How one thing stands: `why`'s answer, and a few words on where it runs."""

    state: Status
    text: str
    place: str = ""
    stalled: bool = False
    """It waits, and no running task's end will change that."""
    handles: dict[str, str] = field(default_factory=dict)
    """The actors in `text` that the asker's own handles keep alive: what each is called, by id."""
    subject_length: int = 0
    """In a snapshot, how many characters at the start of `text` only repeat the row's kind and name."""


@dataclass(frozen=True)
class NamedActor:
    id: str
    interface: str


@dataclass(frozen=True)
class DetachedWork:
    """The detached workspaces, if any, on one of a pool's nodes."""

    node: str
    job: str
    mailbox: str
    workspaces: list[str]
    folder: str


@dataclass(frozen=True)
class Demand:
    """What a pool needs in order to grow or shrink."""

    wanted: int
    """More nodes that waiting work could use."""
    jobs: dict[str, dict[str, float]]
    """For each of its jobs, the live nodes and the seconds for which each has been idle."""
    removed: bool = False
    detached: list[DetachedWork] = field(default_factory=list)


@dataclass(frozen=True)
class Holding:
    """What all work of one name holds of a node. `kind` is that of the work, or `bundle`."""

    name: str
    kind: str
    count: int
    mine: bool
    lent: bool
    """It waits for other work, and has lent its CPUs."""
    cpus: float
    cores: str
    """The cores that it has pinned, such as `0-3`; empty if it floats."""
    slots: list[tuple[int, float]]
    """Its share of each CPU that it has pinned, counting the node's CPUs from 0."""
    gpus: dict[int, tuple[float, int]]
    """For each GPU, the share that it holds, and between how many."""
    inside: list[str]
    """The names of the work that runs in a bundle or a workspace."""


@dataclass(frozen=True)
class NodeView:
    info: NodeInfo
    reserved: dict[str, float]
    """Of `cpus`, `memory` and each declared resource."""
    cpus_used: float
    memory_used: int
    stored: int
    spilled: int
    store_budget: int
    history: dict[str, list[int]]
    """Percent really used in each of the last 60 seconds, for `cpu`, `memory`, `store` and `gpu<index>`."""
    holdings: list[Holding]
    more_holdings: int
    loss_reason: str
    """How it was lost; empty while it is alive."""


@dataclass(frozen=True)
class Progress:
    waiting: int = 0
    running: int = 0
    done: int = 0
    failed: int = 0
    cancelled: int = 0

    @property
    def total(self) -> int:
        return self.waiting + self.running + self.done + self.failed + self.cancelled


@dataclass(frozen=True)
class WorkView:
    """All the asker's work of one name from one cell. `id` is what `Cancel` takes to cancel all of it."""

    id: str
    name: str
    kind: str
    origin: str
    progress: Progress
    place: str
    seconds: float | None
    """If it is a single piece of work, how long it has run."""
    why: Story | None
    """What the first of those that wait is waiting for."""
    failure: str
    recomputed: int = 0
    """How many have been started again, as their values were lost."""

    def covers(self, name: str, kind: str, origin: str) -> bool:
        """Whether such work belongs to this row, which has only the start of a long name."""
        is_cut = self.name.endswith("…")
        has_name = name == self.name or (is_cut and name.startswith(self.name[:-1]))
        return has_name and (kind, origin) == (self.kind, self.origin)


@dataclass(frozen=True)
class Resident:
    """What keeps its resources until it is ended: an actor, a workspace or a placement group."""

    id: str
    name: str
    kind: str
    origin: str
    state: Status
    request: str
    place: str
    queued: int
    restarts: int
    mine: bool
    why: Story | None
    """What it waits for, or how it ended."""
    seconds: float | None = None
    """Of one that has ended, how long its last process had lived."""


@dataclass(frozen=True)
class Span:
    """A stretch of work on one worker. Times are on the head's clock."""

    name: str
    kind: str
    start: float
    end: float
    count: int
    failed: bool
    running: bool
    cancelled: bool = False


@dataclass(frozen=True)
class TimelineRow:
    """The work of one worker."""

    node: str
    pid: int
    spans: list[Span]


@dataclass(frozen=True)
class Timeline:
    """Up to a minute of work. It ends with the latest work, so it stands still while nothing runs."""

    start: float
    end: float
    rows: list[TimelineRow]


@dataclass(frozen=True)
class Attempt:
    """One run of a task, a cell, a call or a constructor. Times are on the head's clock."""

    id: str
    name: str
    kind: str
    origin: str
    state: Status
    number: int
    node: str
    pid: int
    gpu_ids: list[int]
    overlaps: bool
    """Its worker may run other calls at the same time."""
    submitted: float
    end: float
    """When the head heard of it. `seconds` is the worker's own measure, unless that was lost."""
    seconds: float


@dataclass(frozen=True)
class Trace:
    """The latest attempts, in the order in which they ended, and then those that run."""

    attempts: list[Attempt]
    forgotten: int


@dataclass(frozen=True)
class Snapshot:
    """Everything the panel shows. Each list and text is cut to a fixed length; `more` counts what was cut."""

    resources: Resources
    simulated: bool
    node_count: int
    cpus_used: float
    memory_used: int
    progress: Progress
    loads: list[tuple[str, int]]
    """If not all nodes are shown, each one's name and the percentage of its CPUs or GPUs that is reserved."""
    nodes: list[NodeView]
    pools: dict[str, str]
    work: list[WorkView]
    residents: list[Resident]
    ended: list[Resident]
    """The asker's actors and workspaces that were last killed or lost."""
    timeline: Timeline
    workers: list[WorkerInfo]
    more: dict[str, int]
