"""An engine from another package, written against release 0.1.0. Its jobs are processes on this machine.

It uses all that `nbcluster.launch.engine` offered in that release, and notes each call in its `calls` file.
"""

import json
import shlex
import subprocess
import tempfile
from typing import ClassVar

from msgspec.structs import replace

from nbcluster.errors import ClusterError
from nbcluster.launch.engine import (
    BOOT,
    LOG_TAIL,
    SCRIPT_OPTIONS,
    ClusterFile,
    Engine,
    NodeSettings,
    Order,
    Parser,
    Report,
    node_script,
    parse_path,
    parse_words,
    tail,
)
from nbcluster.transport import cluster_file


class Processes(Engine):
    OPTIONS: ClassVar[dict[str, Parser]] = {"calls": parse_path, "launcher": parse_words, **SCRIPT_OPTIONS}
    ALLOCATES = False
    GANGS = False
    vague = True

    def __init__(self, node, listen, calls, launcher=(), python="", setup=""):
        super().__init__(node=node, listen=listen)
        assert isinstance(self.node, NodeSettings)
        self.size = 2
        self.calls, self.launcher, self.python, self.setup = calls, launcher, python, setup
        self.jobs = {}

    def note(self, *call):
        with open(self.calls, "a") as file:
            print(json.dumps(call), file=file)

    def open(self):
        self.note("open", super().open(), self.listen)
        return "127.0.0.1:0"

    def start(self, order):
        if not self.launcher:
            raise ClusterError("it has no launcher")
        assert isinstance(order.cluster, ClusterFile)
        assert order.arguments(cluster_file="file")[:4] == ["-c", BOOT, "node", "file"]
        self.note(
            "start", order.id, order.count, order.settings.pool, order.settings.job, order.settings.cpus
        )
        order = Order(order.id, order.count, replace(order.settings, name=f"on-{order.id}"), order.cluster)
        script = node_script(
            setup=self.setup,
            python=self.python,
            arguments=shlex.join(order.arguments()),
            launcher=shlex.join(self.launcher),
        )
        output = tempfile.TemporaryFile()  # noqa: SIM115
        process = subprocess.Popen(
            ["bash", "-c", script], stdin=subprocess.PIPE, stdout=output, stderr=output, bufsize=0
        )
        self.jobs[order.id] = process, output
        try:  # noqa: SIM105
            process.stdin.write(cluster_file.dump_line(order.cluster))
        except BrokenPipeError:
            pass
        return Report("it is starting")

    def poll(self, jobs):
        codes = {job: self.jobs[job][0].poll() for job in jobs}
        return {
            job: Report(text=f"{job} ended with code {code}", ended=True)
            for job, code in codes.items()
            if code is not None
        }

    def log(self, job):
        text = tail(self.jobs[job][1].fileno())
        assert len(text) <= LOG_TAIL
        return text

    def stop(self, jobs):
        for job in jobs:
            process, output = self.jobs.pop(job)
            process.stdin.close()
            process.wait()
            output.close()
            self.note("stop", job)

    def retire(self, job):
        super().retire(job)
        self.size -= 1
        self.note("retire", job)

    def close(self):
        super().close()
        self.note("close")
