"""An embedded cluster: a head and nodes on this machine that end when this process does."""

import os
import shutil
import subprocess
import time

import msgspec
from msgspec.structs import replace

from nbcluster import system
from nbcluster.errors import ClusterError, ClusterLostError
from nbcluster.node.hardware import EXIT_BAD_SETTINGS, CoreClaims, divide_cpus
from nbcluster.protocol.settings import HeadSettings, NodeSettings, Parent


class LocalCluster:
    def __init__(self, settings: NodeSettings, nodes: int, grace: float) -> None:
        self._claims = CoreClaims()
        shares = divide_cpus(settings.cpus, settings.cpu_ids, max(1, nodes), self._claims)
        self.cores = sorted({core for _, cores in shares for core in cores})
        self.directory = system.private_directory()
        self.address = f"ipc://{self.directory}/head"
        self._pid = os.getpid()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        parent = Parent.of(self._pid)
        try:
            for number, (cpus, cores) in enumerate(shares[:nodes]):
                name = "local" if nodes == 1 else f"local-{number}"
                own = replace(
                    settings, name=name, cpus=cpus, cpu_ids=cores, directory=self.directory,
                    share=(number, nodes), parent=parent,
                )  # fmt: skip
                self._spawn(name, "nbcluster.node.service", own)
            head = HeadSettings(self.directory, parent=parent, grace=grace, spill_dir=settings.spill_dir)
            self._spawn("head", "nbcluster.head.server", head)
            self.head = Parent.of(self._processes["head"].pid)
        except BaseException:
            self.stop()
            raise
        finally:
            self._claims.close()

    def _spawn(self, name: str, module: str, settings: HeadSettings | NodeSettings) -> None:
        with open(os.path.join(self.directory, f"{name}.err"), "wb") as errors:
            process = self._processes[name] = subprocess.Popen(
                system.python_command(module, msgspec.json.encode(settings).decode()),
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                pass_fds=self._claims.descriptors,
                start_new_session=True,  # So that the kernel's interrupt does not reach it.
            )
        system.pin(process.pid, self.cores)

    def _output_tail(self, name: str) -> str:
        try:
            with open(os.path.join(self.directory, f"{name}.err"), errors="replace") as file:
                return file.read()[-3000:].strip()
        except OSError:
            return ""

    def check_start(self) -> None:
        """If one of the processes has ended, raise an error with what it printed."""
        for name, process in self._processes.items():
            if process.poll() is not None:
                output = self._output_tail(name)
                if process.returncode == EXIT_BAD_SETTINGS:
                    raise ValueError(output)
                raise ClusterError(f"The cluster's {name} process could not start:\n{output}")

    def check_head(self) -> None:
        for process in self._processes.values():
            process.poll()
        if (code := self._processes["head"].returncode) is not None:
            raise ClusterLostError(
                f"its head process ended with code {code}. {self._output_tail('head')}".strip()
            )

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return
        for process in reversed(self._processes.values()):
            process.terminate()
        deadline = time.monotonic() + 4
        for process in self._processes.values():
            while process.poll() is None:
                if time.monotonic() > deadline:
                    process.kill()
                time.sleep(0.005)
        shutil.rmtree(self.directory, ignore_errors=True)
