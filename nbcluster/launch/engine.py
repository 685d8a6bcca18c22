"""What a pool needs from whatever provides machines.

An engine is a class in the entry point group `nbcluster.engines`. It is made where the user calls
`add_nodes`, so that bad options are raised there, and is then pickled into the pool's own process, where
all its methods run. It only starts, watches and ends *jobs*; the pool decides when.
"""

import os
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from nbcluster.launch import environment
from nbcluster.launch.left_running import Machine
from nbcluster.protocol.request import Parser
from nbcluster.protocol.settings import NodeSettings, parse_path
from nbcluster.transport import invitation
from nbcluster.transport.cluster_file import ClusterFile, dump_line

LOG_TAIL = 3_000
BOOT = "import sys; sys.path[:] = filter(None, sys.path); from nbcluster.cli import main; main()"
"""Unlike `-m nbcluster`, it takes no module from the working directory."""


@dataclass(frozen=True)
class Order:
    """One job: `count` nodes that start with these settings."""

    id: str
    count: int
    settings: NodeSettings
    cluster: ClusterFile

    def arguments(self, cluster_file: str = "-") -> list[str]:
        """For Python. With `-` the node reads one line of cluster file, and ends when its input does."""
        return ["-c", BOOT, "node", cluster_file, "--settings", msgspec.json.encode(self.settings).decode()]

    def script(self, setup: str = "", python: str = "") -> str:
        """Bash that becomes a node, and builds an environment for that if the machine needs one.

        Write `keys` to its standard input, and keep that open for as long as the node is to run.
        """
        return start_script(setup, python, shlex.join(self.arguments()))

    @property
    def keys(self) -> bytes:
        """The cluster file, as one line. Whoever reads it can run code, so keep it out of arguments."""
        return dump_line(self.cluster)

    @property
    def invitation(self) -> bytes:
        """What asks a node that was left running to do this job. It holds the keys."""
        letter = invitation.Invitation(pool=self.settings.pool, job=self.id, cluster=self.cluster)
        return invitation.dump_line(letter)


@dataclass(frozen=True)
class Report:
    """How a job stands, in the engine's own words: `job 81 is pending (Priority)`."""

    text: str
    ended: bool = False
    is_revoked: bool = False
    """Its machine is being taken away, or has been, though the pool did not ask for that."""


class Engine(ABC):
    """What gets machines for `nbc.add_nodes`. It starts, watches and ends jobs, and the pool decides when."""

    OPTIONS: ClassVar[dict[str, Parser]] = {}
    """Its own options. They arrive parsed, as keywords of the constructor."""
    ALLOCATES: ClassVar[bool] = True
    """It reserves what is asked for, which may take long. If not, a node offers what it finds."""
    GANGS: ClassVar[bool] = False
    """One job can have several nodes."""

    size: int | None = None
    """The most jobs that it can have, if it has a fixed list of machines."""
    vague = False
    """Its options leave open what a node will offer."""
    mailboxes = ""
    """Where its nodes hear of a new head. With that and the last four methods, they can outlive one."""

    def __init__(self, node: NodeSettings, listen: str) -> None:
        self.node = node
        self.listen = listen

    def open(self) -> str:
        """Get ready, and return where a private cluster's head should listen for this engine's nodes."""
        return "0.0.0.0:0"

    @abstractmethod
    def start(self, order: Order) -> Report:
        """Ask for a job without waiting for it. Raises ClusterError if it is refused."""

    @abstractmethod
    def poll(self, jobs: Collection[str]) -> dict[str, Report]:
        """News of jobs that lack a node. It is called often, and may leave any of them out.

        It may add any of its other jobs. If one of those has ended, its work is told why at once.
        """

    @abstractmethod
    def log(self, job: str) -> str:
        """The last that a job printed."""

    @abstractmethod
    def stop(self, jobs: Collection[str]) -> None:
        """End these jobs, whatever their state, and forget them."""

    def retire(self, job: str) -> None:  # noqa: B027
        """The user has removed this job's machine from the pool."""

    def close(self) -> None:  # noqa: B027
        """Called last, when no job is left."""

    def ticket(self, job: str) -> tuple[str, dict[str, Any]]:
        """What a later pool knows this job by, and the options for a pool of this machine alone.

        It is called again and again while the job has detached workspaces.
        """
        raise NotImplementedError

    def is_for(self, ticket: str) -> bool:
        """Whether it would start a second node beside the one that has this ticket."""
        return False

    def resume(self, order: Order, machine: Machine) -> Report:
        """Like `start`, but invite a node that was left running."""
        raise NotImplementedError

    def leave(self, jobs: Collection[str]) -> None:
        """Forget these jobs, and let them run on."""
        raise NotImplementedError


def parse_words(option: str, value: object) -> tuple[str, ...]:
    """A command's arguments: a list of them, or one string that is split as a shell would split it."""
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{option} cannot be split into arguments: {error}.") from None
    if not isinstance(words, list | tuple):
        raise TypeError(f"{option} must be a string or a list of strings, not {value!r}.")
    return tuple(parse_path(option, word) for word in words)


def _shell_code(option: str, value: object) -> str:
    lines: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(line, str) and "\0" not in line for line in lines):
        raise TypeError(f"{option} must be shell commands, in a string or a list of strings, not {value!r}.")
    return "\n".join(lines).replace("\r\n", "\n")


SCRIPT_OPTIONS: dict[str, Parser] = {"python": parse_path, "setup": _shell_code}


def node_script(setup: str, python: str, arguments: str, launcher: str = "") -> str:
    """Bash that runs the user's `setup` and then becomes a node. `arguments` and `launcher` are Bash too."""
    lines = []
    if setup:
        failed = 'echo "nbcluster: setup ended with code $?" >&2; exit 1'
        lines.append(f"eval {shlex.quote(setup)} </dev/null || {{ {failed}; }}")
    if python.startswith("~/"):
        lines.append(f"nbcluster_python=~/{shlex.quote(python[2:])}")
    else:
        lines.append(f"nbcluster_python={shlex.quote(python or sys.executable)}")
    if not python:
        lines.append('[ -x "$nbcluster_python" ] || nbcluster_python=python3')
    return "\n".join([*lines, f'exec {launcher} "$nbcluster_python" {arguments}', ""])


def start_script(setup: str, python: str, arguments: str) -> str:
    """Like `node_script`, but with neither `setup` nor `python` it finds or builds an environment."""
    return (
        node_script(setup, python, arguments) if setup or python else environment.building_script(arguments)
    )


def tail(fd: int) -> str:
    size = os.fstat(fd).st_size
    return os.pread(fd, LOG_TAIL, max(0, size - LOG_TAIL)).decode(errors="replace").strip()
