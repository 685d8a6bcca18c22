"""What the head tells about a cluster: the rows of listings, and the panel's snapshot."""

from dataclasses import dataclass, field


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

    state: str
    text: str
    place: str = ""
    stalled: bool = False
    """It waits, and no running task's end will change that."""
    handles: dict[str, str] = field(default_factory=dict)
    """The actors in `text` that the asker's own handles keep alive: what each is called, by id."""


@dataclass(frozen=True)
class NamedActor:
    id: str
    interface: str


@dataclass(frozen=True)
class Demand:
    """What a pool needs in order to grow or shrink."""

    wanted: int
    """More nodes that waiting work could use."""
    jobs: dict[str, dict[str, float]]
    """For each of its jobs, the live nodes and the seconds for which each has been idle."""
    removed: bool = False


@dataclass(frozen=True)
class Holding:
    """Who holds some of a node. `kind` is `task`, `cell`, `actor`, `workspace` or `bundle`."""

    id: str
    name: str
    kind: str
    cpus: float
    cores: dict[int, float]
    """Its share of each core that it has pinned; empty if it floats."""
    gpus: dict[int, float]
    memory: int
    blocked: bool
    """It waits for other work, and has lent its CPUs."""
    mine: bool
    inside: list[str]
    """For a bundle, the names of the work in it."""


@dataclass(frozen=True)
class NodeView:
    info: NodeInfo
    cpus_reserved: float
    cpus_used: float
    memory_reserved: int
    memory_used: int
    stored: int
    spilled: int
    store_budget: int
    history: dict[str, list[int]]
    """Percent really used in each of the last 60 seconds, for `cpu`, `memory`, `store` and `gpu<index>`."""
    holdings: list[Holding]
    more_holdings: int


@dataclass(frozen=True)
class WorkView:
    """All the asker's work of one name from one cell. `id` is what `Cancel` takes to cancel all of it."""

    id: str
    name: str
    kind: str
    origin: str
    waiting: int
    running: int
    done: int
    failed: int
    cancelled: int
    place: str
    why: str
    failure: str


@dataclass(frozen=True)
class Span:
    """A stretch of work on one worker. Times are on the head's clock, as `Snapshot.now` is."""

    node: str
    pid: int
    name: str
    kind: str
    start: float
    end: float | None
    count: int
    failed: bool


@dataclass(frozen=True)
class Snapshot:
    """Everything the panel shows. Each list is cut to a fixed length, and `more` counts what was cut."""

    now: float
    resources: Resources
    node_count: int
    cpus_used: float
    memory_used: int
    load: list[int]
    """The percentage of CPUs reserved on each live node, for the overview of a large cluster."""
    nodes: list[NodeView]
    pools: dict[str, str]
    work: list[WorkView]
    actors: list[ActorInfo]
    groups: list[GroupInfo]
    waits: dict[str, str]
    """Why each waiting actor or group waits, by id."""
    spans: list[Span]
    workers: list[WorkerInfo]
    more: dict[str, int]
