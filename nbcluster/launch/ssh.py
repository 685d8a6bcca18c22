"""Nodes on machines that the system's `ssh` can log in to, with the user's own SSH configuration.

A node reaches the head through a reverse tunnel, so nothing has to be reachable from that side. Its script
and its keys go down ssh's standard input, and it ends when that closes, unless it has detached workspaces.
"""

import contextlib
import random
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import IO, Any, ClassVar

from msgspec.structs import replace

from nbcluster.errors import ClusterError
from nbcluster.launch import environment
from nbcluster.launch.engine import SCRIPT_OPTIONS, Engine, Order, Report, parse_words, start_script, tail
from nbcluster.launch.left_running import Machine
from nbcluster.protocol.request import Parser
from nbcluster.protocol.settings import NodeSettings
from nbcluster.transport import invitation

_DEFAULTS = (
    "BatchMode=yes",  # Nobody could answer a prompt.
    "ConnectTimeout=15",
    "ServerAliveInterval=15",
    "ControlMaster=no",  # It uses the user's shared connection, but never becomes one that lingers.
    "RemoteCommand=none",
)
_TUNNEL_PORTS = range(20_000, 32_000)
"""These are below the ephemeral range, so no outgoing connection will have taken one."""


def _hosts(option: str, value: object) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{option} must be names, such as ['gpu-a', 'me@gpu-b'], not {value!r}.")
    hosts = tuple(host for text in texts for host in re.split(r"[,\s]+", text) if host)
    for host in hosts:
        if not re.fullmatch(r"(ssh://)?[\w\[:][\w.@:%\[\]+-]*", host):
            raise ValueError(f"{option} has {host!r}, which is not HOST, USER@HOST or ssh://USER@HOST:PORT.")
    return hosts


def _node_name(host: str) -> str:
    name = host.removeprefix("ssh://").rpartition("@")[2]
    return re.sub(r":\d+$", "", name) if host.startswith("ssh://") else name


@dataclass
class _Login:
    host: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    writer: threading.Thread


def _write(process: subprocess.Popen[bytes], text: bytes) -> None:
    """The script is more than a pipe holds, and a host may be slow to answer."""
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), open(process.stdin.fileno(), "wb", closefd=False) as pipe:
        pipe.write(text)


class Ssh(Engine):
    OPTIONS: ClassVar[dict[str, Parser]] = {"hosts": _hosts, "ssh_args": parse_words, **SCRIPT_OPTIONS}
    ALLOCATES = False
    vague = True
    mailboxes = "~/.local/state/nbcluster/mailboxes"

    def __init__(
        self,
        node: NodeSettings,
        listen: str,
        hosts: tuple[str, ...] = (),
        ssh_args: tuple[str, ...] = (),
        python: str = "",
        setup: str = "",
    ) -> None:
        super().__init__(node, listen)
        if not hosts:
            raise TypeError("An ssh pool needs hosts: the machines to log in to, as you name them to ssh.")
        self.size = len(hosts)
        self._free = list(hosts)
        self._ssh_args, self._python, self._setup = ssh_args, python, setup
        self._logins: dict[str, _Login] = {}
        self._retired: set[str] = set()

    def open(self) -> str:
        if not shutil.which("ssh"):
            raise ClusterError("there is no `ssh` on this machine's PATH. Install OpenSSH's client.")
        return "127.0.0.1:0"

    def start(self, order: Order) -> Report:
        return self._log_in(order, self._free[0], "")

    def resume(self, order: Order, machine: Machine) -> Report:
        return self._log_in(order, machine.ticket, machine.mailbox)

    def _log_in(self, order: Order, host: str, mailbox: str) -> Report:
        cluster, tunnel, own_address = order.cluster, [], ""
        if not self.listen:
            near = f"127.0.0.1:{random.choice(_TUNNEL_PORTS)}"
            tunnel = ["-R", f"{near}:{cluster.address.removeprefix('tcp://')}"]
            cluster = replace(cluster, address=f"tcp://{near}")
            # Through a tunnel the node would take loopback for its own address, which others cannot reach.
            own_address = """ --host="$(echo "$SSH_CONNECTION" | cut -d' ' -f3)\""""
        order = Order(order.id, 1, replace(order.settings, name=_node_name(host)), cluster)
        arguments, secrets = shlex.join(order.arguments()) + own_address, order.keys
        script = start_script(self._setup, self._python, arguments)
        if mailbox:  # If that node has ended, a new one starts.
            script = invitation.delivering_script(mailbox) + script
            secrets = order.invitation + secrets
        # ssh keeps the first value that it gets for an option, so the user's come first.
        options = [*self._ssh_args, *(f"-o{option}" for option in _DEFAULTS), "-T", *tunnel]
        output = tempfile.TemporaryFile()  # noqa: SIM115
        process = subprocess.Popen(
            ["ssh", *options, "--", host, "exec bash --login -s"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            bufsize=0,
        )
        self._free.remove(host)
        # One block that always exits: whatever goes wrong, Bash never reads the keys as commands.
        text = f"{{\n{script}exit 1\n}}\n".encode() + secrets
        writer = threading.Thread(target=_write, args=(process, text), name="nbcluster-ssh", daemon=True)
        writer.start()
        self._logins[order.id] = _Login(host, process, output, writer)
        return Report(f"logging in to {host}")

    def poll(self, jobs: Collection[str]) -> dict[str, Report]:
        reports = {}
        for job in jobs:
            login = self._logins[job]
            if (code := login.process.poll()) is not None:
                reports[job] = Report(f"ssh to {login.host} ended with code {code}", ended=True)
            elif progress := environment.progress(tail(login.output.fileno())):
                reports[job] = Report(f"on {login.host}, {progress}")
        return reports

    def log(self, job: str) -> str:
        text = environment.without_progress(tail(self._logins[job].output.fileno()))
        if "remote port forwarding failed" in text:
            text += (
                "\nIf that host allows no tunnels, give listen= an address of this machine that it can reach."
            )
        return text

    def retire(self, job: str) -> None:
        self._retired.add(job)
        self.size = (self.size or 1) - 1

    def ticket(self, job: str) -> tuple[str, dict[str, Any]]:
        host = self._logins[job].host
        return host, {"hosts": host}

    def is_for(self, ticket: str) -> bool:
        return ticket in self._free

    def leave(self, jobs: Collection[str]) -> None:
        """When its login ends, a node with detached workspaces goes on by itself."""
        self._end(jobs, 0)

    def stop(self, jobs: Collection[str]) -> None:
        self._end(jobs, 6)

    def _end(self, jobs: Collection[str], patience: float) -> None:
        logins = {job: self._logins.pop(job) for job in jobs}
        for login in logins.values():
            if login.writer.is_alive():
                login.process.kill()
            login.writer.join()
            assert login.process.stdin
            login.process.stdin.close()
        deadline = time.monotonic() + patience
        for job, login in logins.items():
            try:
                login.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                login.process.kill()
                login.process.wait()
            login.output.close()
            if job not in self._retired:
                self._free.append(login.host)  # At the back, so that a host that failed is tried last.
