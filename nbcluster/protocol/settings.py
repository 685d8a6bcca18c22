"""What a head or a node is started with. None of it is secret, so it may stand on a command line."""

from functools import partial

from msgspec import Struct

from nbcluster import system
from nbcluster.protocol import amounts
from nbcluster.protocol.request import Parser, parse_resources, parse_strings

GRACE = 120.0
IDLE_TIMEOUT = 60.0
DETACHED_IDLE = 24 * 3600.0


class Parent(Struct, frozen=True):
    """A process that must not be outlived."""

    pid: int
    birth: str | None

    @classmethod
    def of(cls, pid: int) -> "Parent":
        return cls(pid, system.birth(pid))

    def lives(self) -> bool:
        return self.birth is not None and system.birth(self.pid) == self.birth


class HeadSettings(Struct, frozen=True, omit_defaults=True):
    directory: str = ""
    """An embedded head's private folder. It listens there, and removes it at the end."""
    cluster_file: str = ""
    parent: Parent | None = None
    grace: float = GRACE
    spill_dir: str = ""


class NodeSettings(Struct, frozen=True, omit_defaults=True):
    name: str = ""
    cpus: int = 0
    cpu_ids: tuple[int, ...] = ()
    gpu_ids: tuple[int, ...] | None = None
    memory: int = 0
    resources: tuple[tuple[str, int], ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    simulate_gpus: int = 0
    max_workers: int = 0
    store_memory: int = 0
    spill_dir: str = ""
    idle_timeout: float = IDLE_TIMEOUT
    host: str = ""
    """Where other nodes reach it. By default, its address on the way to the head."""
    # Set by whatever launches the node.
    gpus: int = 0
    """How many GPUs its allocation has. It refuses to start with fewer."""
    directory: str = ""
    """An embedded cluster's private folder."""
    share: tuple[int, int] = (0, 1)
    """Which of how many nodes on this machine it is. They divide its GPUs and memory."""
    parent: Parent | None = None
    pool: str = ""
    job: str = ""
    ends_at: float = 0.0
    """When its allocation ends, in seconds since the epoch."""
    is_preemptible: bool = False
    """SIGTERM only gives notice of its end."""
    shares_cores: bool = False
    """Its CPUs are a share of time on cores that unseen neighbours use too, so it pins nothing."""
    mailboxes: str = ""
    """Given if its detached workspaces are to outlive the head: the folder for its mailbox."""
    detached_idle: float = DETACHED_IDLE
    """How long it keeps them while they have no head and run no cell."""


def _positive_amount(option: str, value: object) -> int:
    amount = amounts.parse_amount(option, value)
    if not 0 < amount <= 100_000 * amounts.UNIT:
        raise ValueError(f"{option} must be above zero and at most 100,000, not {value!r}.")
    return amount


def _few(option: str, value: object) -> int:
    count = amounts.parse_count(option, value)
    if count > 256:
        raise ValueError(f"{option} must be at most 256, not {value!r}.")
    return count


def parse_path(option: str, value: object) -> str:
    return amounts.parse_text(option, value.__fspath__() if hasattr(value, "__fspath__") else value)


NODE_OPTIONS: dict[str, Parser] = {
    "cpus": _positive_amount,
    "cpu_ids": amounts.parse_ids,
    "gpu_ids": lambda option, value: () if value in ([], (), "") else amounts.parse_ids(option, value),
    "memory": amounts.parse_size,
    "resources": parse_resources,
    "labels": parse_strings,
    "simulate_gpus": _few,
    "max_workers": partial(amounts.parse_count, least=1),
    "store_memory": amounts.parse_size,
    "spill_dir": parse_path,
    "idle_timeout": amounts.parse_duration,
}
LOCAL_NODES: Parser = _few
