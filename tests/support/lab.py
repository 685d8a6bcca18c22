"""A standing cluster, run from the command line as its owner would run it."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import psutil

from tests.support.hosts import Host, Network, end
from tests.support.kernel import Kernel
from tests.support.waiting import until

NBCLUSTER = [sys.executable, "-m", "nbcluster"]


class Notebook(Kernel):
    def get(self, code, timeout=90):
        """The value of a cell's last expression, which must be a literal."""
        *before, last = code.strip().splitlines()
        return json.loads(ast.literal_eval(self.run("\n".join([*before, f"_json({last})"]), timeout).value))

    def wait(self, code, timeout=60):
        return until(lambda: self.get(code), timeout)


class Lab:
    def __init__(self, stack):
        self.stack = stack
        # Short, as Unix sockets go below it.
        self.folder = Path(tempfile.mkdtemp(prefix="nbc-", dir="/tmp"))
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        for name in ("tmp", "work", "hosts"):
            (self.folder / name).mkdir()
        self.temporary = self.folder / "tmp"
        self.env = {
            "TMPDIR": str(self.temporary),
            "XDG_CONFIG_HOME": str(self.folder / "config"),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "XDG_STATE_HOME": str(self.folder / "state"),
        }
        self.here = Host(self.folder / "work")
        self.file = self.folder / "config/nbcluster/clusters/lab.json"

    @cached_property
    def network(self):
        return Network(self.stack, self.folder / "hosts")

    def _where(self, on, env=None):
        host = on or self.here
        return host.prefix, {"cwd": host.folder, "env": os.environ | self.env | host.env | (env or {})}

    def command(self, *arguments, on=None, input=None, env=None):
        """Run `nbcluster ...` to its end."""
        prefix, where = self._where(on, env)
        command = [*prefix, *NBCLUSTER, *map(str, arguments)]
        return subprocess.run(command, input=input, capture_output=True, text=True, timeout=120, **where)

    def start(self, *command, on=None, ready=None, env=None):
        """Start a program, and wait for it to print `ready`. It is ended with the lab."""
        prefix, where = self._where(on, env)
        fd, output = tempfile.mkstemp(dir=self.folder, suffix=".out")
        process = psutil.Popen(
            [*prefix, *map(str, command)], stdin=subprocess.DEVNULL, stdout=fd, stderr=fd, **where
        )
        os.close(fd)
        self.stack.callback(self._end, process)
        process.printed = Path(output).read_text
        if ready:
            until(lambda: ready in process.printed() or process.poll() is not None, 60)
            assert ready in process.printed(), process.printed()
        return process

    @staticmethod
    def _end(process):
        with suppress(psutil.NoSuchProcess):
            end([process, *process.children(recursive=True)])
        process.wait()

    def head(self, *flags, on=None, env=None):
        listen = ["--listen", on.address] if on else []
        command = [*NBCLUSTER, "head", "--name", "lab", *listen, *flags]
        return self.start(*command, on=on, env=env, ready="listens at")

    def node(self, name, *flags, on=None):
        command = [*NBCLUSTER, "node", "lab", "--name", name, "--cpus", "1", *flags]
        return self.start(*command, on=on, ready="has joined")

    def status(self, on=None):
        done = self.command("status", "lab", "--json", on=on)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def notebook(self, on=None, env=None, connect=None):
        """A kernel with the extension loaded and `nbc`, `os` and `time` imported."""
        prefix, where = self._where(on, env)
        kernel = Notebook(where["cwd"], where["env"], prefix)
        self.stack.callback(kernel.close)
        kernel.run("%load_ext nbcluster")
        kernel.run("import os, time, nbcluster as nbc\nfrom json import dumps as _json")
        if connect:
            kernel.run(f"nbc.connect({str(connect)!r})")
        return kernel

    def copy_of_file(self, **changes):
        fields = json.loads(self.file.read_text())
        fd, path = tempfile.mkstemp(dir=self.folder, suffix=".json")
        with open(fd, "w") as file:
            json.dump(fields | changes, file)
        return Path(path)

    @property
    def keys(self):
        return json.loads(self.file.read_text())["keys"]


@contextmanager
def new_lab():
    with ExitStack() as stack:
        yield Lab(stack)
