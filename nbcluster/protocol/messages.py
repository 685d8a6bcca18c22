"""Every message that passes between client, head, node and worker.

Messages are arrays on the wire, so any change to a field needs a new `WIRE_VERSION`.
"""

from typing import Generic, Literal, TypeVar, Union, get_args

import msgspec
from msgspec import Struct

from nbcluster.protocol import views
from nbcluster.protocol.request import Request

T = TypeVar("T")

WIRE_VERSION = 8
INLINE_LIMIT = 256 * 1024
"""A value up to this size rides in messages. A larger one is a segment in a store."""
CHUNK = 1024 * 1024
HEAD = "head"
"""The head's name as a store."""
PEER_GONE = "it is not in the cluster"
"""The error that answers a `Forward` whose receiver has left."""

Kind = Literal["task", "cell", "actor", "workspace", "call", "group"]
StopKind = Literal["cancel", "interrupt", "ask", "abort", "kill"]
"""How running work is stopped.

- `cancel` settles its Ref, and raises `KeyboardInterrupt`. It is killed if it is slow, unless an actor's.
- `interrupt` lets it answer for itself, so that a cell keeps what it assigned. It is killed if it is slow.
- `ask` does likewise, but waits for as long as it takes.
- `abort` raises what `except KeyboardInterrupt` does not catch. Failing that, a cell is saved, then killed.
- `kill` ends its process at once.
"""


class Record(Struct, array_like=True, gc=False):
    """A part of a message."""


class Message(Struct, array_like=True, gc=False, tag=True):
    """Something that is sent."""


class Value(Record):
    """A pickle that the head cannot read, with what the head must know about it."""

    data: bytes = b""
    refs: tuple[str, ...] = ()
    """All that must live while this does: its segment, and the Refs and handles inside."""
    segment: str = ""
    error: str = ""
    """`RAISED` if `data` is a pickled exception; else a constant below, or the name of one of our errors."""
    note: str = ""
    """What went wrong, in words: our error's message, or the user's traceback."""
    withheld: str = ""
    """If `data` was left out to save memory, the id by which `Fetch` gets it."""


RAISED = "raised"
CANCELLED = "CancelledError"
ACTOR_NOT_MADE = "actor not made"
"""The `ActorDiedError` of an actor whose creation failed, as opposed to one that lived and then ended."""
ACTOR_ENDED = "actor ended"
"""The `ActorDiedError` of an actor that was ended on purpose."""
INPUT_LOST = "input lost"
"""The `ObjectLostError` of a task that could not load the `segment`, and so never began."""
NOT_HANDED_ON = "not handed on"
"""In a `Run`, it stands for the result of the task before. A worker that lacks that answers with it."""


def failure(error: str, message: str) -> Value:
    return Value(error=error, note=message)


class Gpu(Record):
    index: int
    uuid: str
    name: str
    memory: int | None
    simulated: bool = False


class NodeSpec(Record):
    """What a node offers."""

    name: str
    cpus: int
    cores: tuple[int, ...]
    memory: int
    gpus: tuple[Gpu, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    max_workers: int = 0
    pid: int = 0
    host: str = ""
    machine: str = ""
    store_path: str = ""
    store_address: str = ""
    pool: str = ""
    job: str = ""
    mailbox: str = ""
    """Given if its detached workspaces outlive the head: the folder in which it hears of the next."""


class GpuUsage(Record):
    index: int
    used: int | None = None
    others: int = 0
    """Bytes that programs outside the cluster hold."""
    utilization: int | None = None
    notebook: int = 0
    """The part of `others` that the notebook which started the cluster holds."""


class Source(Record):
    """A store that has a segment."""

    name: str
    machine: str = ""
    path: str = ""
    address: str = ""


class Location(Record):
    size: int = 0
    sources: tuple[Source, ...] = ()
    lost: str = ""


# From a client to the head. A worker is a client too, through its node.


class TaskSpec(Message):
    """What many submissions share. It goes to the head once, and to each node once."""

    id: str
    kind: Kind
    name: str
    request: Request
    function: Value | None = None
    """The function, when it is the same for every call; else it travels with the arguments."""
    constant: bool = False
    """The function holds nothing mutable, so a worker may load it once for all calls."""
    actor: str = ""
    method: str = ""
    """For a call, the method. For an actor, what a handle to it must know."""
    tag: str = ""
    """Where output goes: `<client>-<number>`."""
    origin: str = ""
    """Where the user submitted it, such as `In[7]`."""
    parent: str = ""
    runtime_env: str = ""
    """The value that holds the client's process state and local modules."""
    refs: tuple[str, ...] = ()
    folder: str = ""
    """For a detached workspace, its notebook's folder."""
    streams: bool = False
    """The function is a generator, whose items go to the submitter one by one."""
    num_returns: int = 1
    """With more than 1, the result is that many pickles, from each of which a further task makes a value."""
    takes_part: bool = False
    """It is such a task. Stopping it stops the one whose result it waits for."""
    listing: bytes = b""
    """For a cell, a digest of the notebook's folder. A mirror that has the same need not ask for news."""


class Submit(Message):
    id: str
    task_spec: str
    args: Value
    deps: tuple[str, ...] = ()


class OnJoin(Message):
    task_spec: str
    args: Value
    deps: tuple[str, ...]
    done_on: tuple[str, ...]
    key: str = ""
    """It takes the place of its owner's earlier one with this key, unless that is empty."""


class Put(Message):
    id: str
    value: Value


class Announce(Message):
    """The sender is about to write a segment into a store, and holds it."""

    id: str
    size: int
    store: str


class Acquire(Message):
    id: str


class Release(Message):
    ids: list[str]


class Watch(Message):
    ids: list[str]


class Yield(Message):
    """From a worker: the item with this index of the stream that task `id` produces."""

    id: str
    index: int
    value: Value


class Taken(Message):
    """A stream's reader has taken this many items. The head passes it on to the producer."""

    id: str
    count: int


class BackUp(Message):
    """Keep this value in two places, as nothing could compute it again."""

    id: str
    limit: int
    """The most bytes of the sender's values that may have such a copy."""
    what: str
    """What a notice calls the value."""


class Forked(Message):
    """The sender is a child of that process, and works for the same owner."""

    parent: str


class Cancel(Message):
    """`id` is a task's, or a task spec's for all of its tasks."""

    id: str
    how: StopKind | Literal["unless running"] = "cancel"


class End(Message):
    """Kill an actor or remove a group."""

    id: str
    reason: str


class Blocked(Message):
    """A worker waits for `count` of these. With no ids, it runs again. A paused stream names itself."""

    ids: list[str]
    count: int = 0
    forever: bool = False
    calls: int = 1
    """With `forever`, how many calls are running in it, all of which wait."""


class Keep(Message):
    """A worker holds live values, so only work that names it may use it. With 0 seconds it holds none."""

    seconds: float
    """For how long its node keeps it while it is idle."""


class Warm(Message):
    """A worker has stored values on its GPUs too, which spares the next cell loading them."""

    seconds: float
    """For how long its node keeps it while it is idle and no other work needs those GPUs. 0 ends that."""


class Cool(Message):
    """From a client to one of its warm workers: no variable has those values any more."""

    process: str


class Ask(Message):
    """A query on its way. The `Answer` comes back with the same `id`."""

    id: str
    query: "AnyQuery"


class Forward(Message):
    """A query from `peers` for a client or a node, or from `steering` for a worker. That one answers."""

    id: str
    to: str
    """A process's id or a node's name, or the id of a task or an actor for the worker that runs it."""
    query: bytes


class Activity(Message):
    """What a worker's task waits for before its code can go on, as the rest of a sentence. Empty ends it."""

    text: str


class Promise(Message):
    """A pool says which nodes it could provide, and how getting them goes."""

    pool: str
    spec: NodeSpec
    most: int
    status: str = ""
    open_ended: bool = False
    """What its nodes offer is not known until they join."""
    error: str = ""
    """While it is set, the pool provides nothing, and work that only the pool could hold fails."""
    coming: int = 0
    """Nodes that have been asked for and have yet to join."""
    failure: str = ""
    """Why its last job failed, until a node joins. The notebooks are told when it changes."""
    detached_idle: float = 0.0
    """How long its nodes keep idle detached workspaces without a head. 0 if they cannot."""


class Drain(Message):
    """Give a node no new work, move the values that only it has, then stop it."""

    node: str
    reason: str
    deadline: float = 0.0
    """Seconds until the node ends whatever happens; 0 if it can wait."""
    only_if_idle: bool = False
    shrinks_pool: bool = False
    """The user removed this one node, so its pool must not replace it."""
    is_forced: bool = False
    """The node's allocation is ending, so users are told what is at risk."""
    job: str = ""
    """When the head tells the node's pool."""


class JobEnded(Message):
    """From a pool: the nodes of this job are gone, so the head need not wait for their silence."""

    pool: str
    job: str
    reason: str


class Write(Message):
    """A chunk for the head's store, from a client that has no node on its machine."""

    id: str
    segment: str
    offset: int
    data: bytes


class Read(Message):
    """A request for a chunk, answered by the head or passed on to a node."""

    id: str
    store: str
    segment: str
    offset: int


# From the head to a client.


class Settled(Message):
    id: str
    value: Value


class Item(Message):
    """The next item of a stream. The receiver holds `id` from now on."""

    stream: str
    id: str
    value: Value


class InTheWay(Message):
    """Work waits for what these actors and groups have reserved, and the receiver has handles to them."""

    ids: list[str]


class Answer(Message):
    """For whoever made the `id` of an `Ask`, a `Read` or a `Write`."""

    id: str
    data: bytes = b""
    error: str = ""


class Output(Message):
    tag: str
    kind: str
    """`stdout`, `stderr`, or a Jupyter message type whose content is JSON in `text`."""
    text: str
    actor: str = ""


class Notice(Message):
    """Something that the user did not ask about but must know."""

    text: str


class KeptWorkerEnded(Message):
    process: str
    reason: str
    """The rest of a sentence that starts with the worker."""


# From the head to a node.


class Open(Message):
    """Provide a worker with these resources."""

    lease: str
    client: str
    kind: Kind
    request: Request
    cores: tuple[int, ...]
    gpus: tuple[int, ...]
    reason: str
    actor: str = ""


class Resume(Record):
    """Which items are wanted of a generator that has run before."""

    start: int | None
    """All from this index on. None if the stream has ended."""
    lost: tuple[int, ...] = ()
    """And these earlier ones."""


class Run(Message):
    lease: str
    id: str
    task_spec: str
    args: Value
    deps: tuple[tuple[str, Value | None], ...] = ()
    """None stands for a value that would make this message too large; the worker asks for it."""
    attempt: int = 0
    has_waited: bool = False
    """Other work had to end first, and may have written files since this was submitted."""
    resume: Resume | None = None


class Recall(Message):
    lease: str


class Interrupt(Message):
    lease: str
    id: str
    how: StopKind = "cancel"
    overrun: str = ""
    """From a node, for a cell that is past its time limit: the rest of a sentence that starts with it."""


class Close(Message):
    lease: str
    kill: bool = False
    unhurried: bool = False
    """Nothing on the node changes by it, so it may wait for another message to ride with."""


class Forget(Message):
    """A task spec, a segment or a client has ended."""

    id: str


class Stop(Message):
    reason: str
    spares_detached: bool = False
    """A node that has detached workspaces only leaves the cluster."""


# From a node to the head.


class Join(Message):
    spec: NodeSpec
    gpus: tuple[GpuUsage, ...] = ()
    workspaces: tuple[TaskSpec, ...] = ()
    """The detached ones that it has from an earlier head."""


class Done(Message):
    lease: str
    id: str
    value: Value
    seconds: float = 0.0


class Opened(Message):
    lease: str
    process: str
    pid: int


class Returned(Message):
    """Work that was sent ahead and never started."""

    lease: str
    ids: list[str]


class Exited(Message):
    """A worker has ended, and with it the lease that it had."""

    process: str
    lease: str
    error: str
    reason: str
    started: list[str]
    """The tasks that it had taken and not finished. Any other that was sent has not used a retry."""


class Copied(Message):
    segment: str
    error: str = ""


class Replicate(Message):
    """From the head: pull a copy of this segment."""

    segment: str


class Process(Record):
    pid: int
    state: str
    reason: str
    cpu: float = 0.0
    memory: int = 0


class Usage(Message):
    cpu: float = 0.0
    """Cores' worth that the node's workers used."""
    memory: int = 0
    stored: int = 0
    spilled: int = 0
    store_budget: int = 0
    gpus: tuple[GpuUsage, ...] = ()
    processes: tuple[Process, ...] = ()


class Logged(Message):
    """New lines of the node's log, so that the head has the last of them if the node is lost."""

    text: str


class Relay(Message):
    """A message between a worker and the head."""

    process: str
    message: "AnyMessage"


# Between a node and its workers.


class Started(Message):
    """User code with a time limit begins."""

    id: str
    is_cell: bool = False
    """At the limit it is aborted, which saves its variables. Other work is killed."""


class Finished(Message):
    """User code has ended. Packing its results may take as long as it needs."""

    id: str


class LastResult(Message):
    """The worker's next result is its last."""

    reason: str
    """The rest of a sentence that starts with the worker."""


class HoldsFrames(Message):
    """The worker has the frames of work that failed, for a debugger."""

    seconds: float
    """For how long its node keeps it while it is idle and nothing needs its place. 0 ends that."""
    is_debugged: bool = False
    """The user is looking at them, so other work should take another worker."""


class HeadChanged(Message):
    """For a detached workspace: its node has lost its head, or has a new one."""

    is_there: bool


class Allocation(Record):
    """Where a worker's current lease puts it."""

    node: str
    cores: tuple[int, ...]
    gpus: tuple[int, ...]
    env: dict[str, str]
    visible_gpus: tuple[int, ...] = ()
    """In the order in which its process numbers them. They include its own."""
    node_has_gpus: bool = False


class Assignment(Record):
    """One task for a worker, as one datagram. It is complete, as the node may take any other one back."""

    run: Run
    task_spec: bytes
    allocation: bytes


# What an `Ask` can hold. The scheduler answers, unless a query says who else does.


class Query(Struct, Generic[T], array_like=True, gc=False, tag=True):
    """A request whose answer is a `T`, so that `client.ask(ListNodes())` is a `list[NodeInfo]`."""

    @classmethod
    def answer_type(cls) -> type[T]:
        (base,) = cls.__orig_bases__  # type: ignore[attr-defined]
        kind: type[T] = get_args(base)[0]
        return kind

    def decode_answer(self, data: bytes) -> T:
        return msgspec.msgpack.decode(data, type=self.answer_type())


class Ping(Query[None]):
    """The head answers in order, so the answer shows that it has handled all that was sent before."""


class ListNodes(Query[list[views.NodeInfo]]):
    """Every node, and those lately lost."""


class ListTasks(Query[list[views.TaskInfo]]):
    """The asker's tasks, and anyone's that are running."""


class CountUnlisted(Query[int]):
    """How many of the asker's unfinished tasks `ListTasks` leaves out."""


class GetTrace(Query[views.Trace]):
    """What each worker has lately run."""


class ListActors(Query[list[views.ActorInfo]]):
    """Every actor and workspace, and those lately ended."""


class ListGroups(Query[list[views.GroupInfo]]):
    """Every placement group, and those lately removed."""


class ListPools(Query[list[Promise]]):
    """What each pool last promised."""


class GetResources(Query[views.Resources]):
    """What the live nodes have, and how much of it is free."""


class GetSnapshot(Query[views.Snapshot]):
    """All that the panel draws, for the nodes whose names contain `node_filter`."""

    node_filter: str = ""


class Why(Query[views.Story]):
    """How the thing with this id or name stands. With no subject, whatever of the asker's waits."""

    subject: str = ""


class DescribeActor(Query[views.ActorInfo]):
    actor: str


class DescribeGroup(Query[views.GroupInfo]):
    group: str


class FindActor(Query[views.NamedActor]):
    """The actor with this name, which the asker holds from then on."""

    name: str


class FindWorkspace(Query[views.NamedActor]):
    """The workspace with this name, which the asker holds from then on."""

    name: str


class FollowOutput(Query[None]):
    """Send a detached workspace's output to `tag`, starting with what no notebook has seen."""

    actor: str
    tag: str


class ListGroupWork(Query[list[str]]):
    """The ids of a group's unfinished tasks, and of the calls on its actors."""

    group: str


class HoldsResources(Query[bool]):
    """Whether the ended actor, or the work of the removed group, with this id has yet to stop."""

    subject: str


class HoldsUpWork(Query[bool]):
    """Whether work waits, while the asker holds an actor or a group that no client does."""


class CancelMatching(Query[int]):
    """Cancel the asker's work that has this id, name or origin, or all of it. The answer counts it."""

    subject: str = ""


class Locate(Query[Location]):
    """The stores that have a segment, or why none has."""

    segment: str


class Fetch(Query[list[bytes]]):
    """The data of withheld values: of as many as fit in one answer, and empty for one that has gone."""

    ids: list[str]


class OpenFile(Query[str]):
    """The head's loop makes a segment's file in its store. Its own notebook fills that, by its path."""

    segment: str


class ListStores(Query[list[Source]]):
    """The stores that a client on this machine can write to directly."""

    machine: str


class ListOccupants(Query[dict[str, list[str]]]):
    """What holds each node of the pool with this name, or the one node with it."""

    name: str


class GetDemand(Query[views.Demand]):
    pool: str


class RemovePool(Query[None]):
    pool: str


class ListWorkers(Query[list[Process]]):
    """The node answers with its worker processes."""

    node: str


class ReadLog(Query[str]):
    """The node answers with the end of its log. For one that has left, the head has its last lines."""

    node: str


class Listen(Query[bytes]):
    """The head's loop starts listening here too, and answers with the cluster file for that, as JSON."""

    address: str


class HeadProcess(Record):
    machine: str
    pid: int


class StopCluster(Query[HeadProcess]):
    """The head's loop stops every node, says which process to wait for, and ends."""


AnyQuery = Union[  # noqa: UP007
    CountUnlisted, GetTrace,
    Ping, ListNodes, ListTasks, ListActors, ListGroups, ListPools, GetResources, GetSnapshot, Why,
    DescribeActor, DescribeGroup, FindActor, FindWorkspace, FollowOutput, ListGroupWork, HoldsResources,
    CancelMatching, Locate, ListStores, ListOccupants, GetDemand, RemovePool, ListWorkers, ReadLog, Listen,
    StopCluster, HoldsUpWork, Fetch, OpenFile,
]  # fmt: skip

AnyMessage = Union[  # noqa: UP007
    Logged, Yield, Taken, Item, BackUp, Forked, InTheWay, JobEnded,
    TaskSpec, Submit, OnJoin, Put, Announce, Acquire, Release, Watch, Cancel, End, Blocked, Ask, Promise,
    Drain, Write, Read, Settled, Answer, Output, Notice, Open, Run, Recall, Interrupt, Close,
    Forget, Stop, Join, Done, Opened, Returned, Exited, Copied, Replicate, Usage, Relay, Started,
    Keep, KeptWorkerEnded, Warm, Cool, Finished, LastResult, Forward, Activity, HeadChanged, HoldsFrames,
]  # fmt: skip

encode = msgspec.msgpack.Encoder().encode
decode_batch = msgspec.msgpack.Decoder(list[AnyMessage]).decode
