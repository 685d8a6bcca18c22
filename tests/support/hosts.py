"""Machines for tests: this one, and others made of namespaces that reach nothing but each other."""

import os
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support.needs import need
from tests.support.waiting import is_running, until

BIN = Path(__file__).parent.parent / "bin"


@dataclass
class Host:
    folder: Path
    """Its working folder, as the test sees it."""
    name: str = "here"
    address: str = "127.0.0.1"
    prefix: list = field(default_factory=list)
    """What to put before a command, to run it there."""
    env: dict = field(default_factory=dict)
    holder: int = 0
    """The process that keeps its namespaces."""

    def run(self, *command, input=None):
        done = subprocess.run(
            [*self.prefix, *map(str, command)],
            input=input,
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=os.environ | self.env,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def block(self, *rules):
        """Drop the incoming packets that match, until `heal`."""
        body = "".join(f"{rule} drop; " for rule in rules)
        chain = f"chain input {{ type filter hook input priority 0; iif lo accept; {body}}}"
        self.run("nft", "-f", "-", input=f"table inet cut {{\n{chain}\n}}\n")

    def heal(self):
        self.run("nft", "delete", "table", "inet", "cut")

    def received(self):
        """Bytes that have come in over its network card."""
        lines = Path(f"/proc/{self.holder}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "eth0:")

    def processes(self):
        """All that runs there, however it was started."""
        own = os.readlink(f"/proc/{self.holder}/ns/net")
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == own and is_running(process):
                    found.append(process)
        return found

    def cluster_processes(self, word="from nbcluster."):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if word in " ".join(process.cmdline()):
                    found.append(process)
        return found


def need_namespaces(*programs, modules=()):
    need("unshare", "nsenter", "ip", *programs, root=True, modules=modules)
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        need("permission to make namespaces")  # Root in a container often lacks it.


def command_lines_and_environments(processes):
    words = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            words += [*process.cmdline(), *process.environ().values()]
    return words


def hold(stack, *command, script=":"):
    """Run a wrapper around a shell that stays until the stack closes. Returns the shell's process."""
    wrapper = subprocess.Popen(
        [*map(str, command), "sh", "-ec", f"{script}; echo $$; read _ || true"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    stack.callback(wrapper.communicate, timeout=60)
    return psutil.Process(int(wrapper.stdout.readline()))


def end(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    until(lambda: not any(map(is_running, processes)))


class Network:
    """Hosts on one switch. Each has its own name, address and working folder, and no route elsewhere."""

    def __init__(self, stack, folder):
        need_namespaces("nft")
        self._stack, self._folder, self._count = stack, folder, 0
        switch = hold(stack, "unshare", "--net", script="ip link add br0 type bridge; ip link set br0 up")
        self._switch = Host(folder, prefix=["nsenter", "--net", f"--target={switch.pid}"])

    def host(self, name):
        self._count += 1
        folder, address = self._folder / name, f"10.77.0.{self._count}"
        folder.mkdir()
        # The folders of the other hosts vanish under this one's mount.
        inside = shlex.quote(str(self._folder))
        script = (
            f"hostname {name}; ip link set lo up; mount -t tmpfs run /run; mkdir /run/own; "
            f"mount --bind {inside}/{name} /run/own; mount -t tmpfs hosts {inside}; "
            f"mkdir {inside}/{name}; mount --bind /run/own {inside}/{name}; cd {inside}/{name}"
        )
        pid = hold(self._stack, "unshare", "--net", "--mount", "--uts", script=script).pid
        prefix = ["nsenter", "--net", "--mount", "--uts", "--wd", f"--target={pid}"]
        host = Host(folder, name, address, prefix, holder=pid)
        self._stack.callback(lambda: end([each for each in host.processes() if each.pid != pid]))
        port = f"port{self._count}"
        cable = f"link add {port} type veth peer name eth0 netns {pid}\nlink set {port} master br0 up\n"
        self._switch.run("ip", "-batch", "-", input=cable)
        host.run("ip", "-batch", "-", input=f"addr add {address}/24 dev eth0\nlink set eth0 up\n")
        return host
