"""A worker's start and its loop."""

import builtins
import os
import socket
import sys
from typing import Any, NoReturn

from nbcluster import system
from nbcluster._imports import when_imported
from nbcluster.api import config, looking, session
from nbcluster.errors import ClusterError
from nbcluster.protocol import messages as m
from nbcluster.transport import pair
from nbcluster.worker import main_module
from nbcluster.worker.channel import WorkerClient
from nbcluster.worker.interrupts import Interrupts
from nbcluster.worker.runner import Runner
from nbcluster.worker.streams import Stream, Wire

runner: Runner
"""This worker's. It is set by `main`."""


def _no_input(*_: object, **__: object) -> NoReturn:
    raise ClusterError("Remote code cannot ask for input. Ask in a local cell, and use the variable here.")


def _display(*objects: Any, **options: Any) -> Any:
    from IPython.display import display

    return display(*objects, **options)


def _start_shell(_: object) -> None:
    from nbcluster.worker import shell

    if hasattr(shell, "start"):  # Otherwise it is that module which is importing IPython.
        shell.start(runner.wire)


def _context() -> looking.Context:
    template, run = runner.client.work.current()
    env = runner.seat.env
    cores = system.allowed_cores() if system.CAN_PIN else list(runner.seat.cores)
    attempt = runner.restarts if template.actor else run.attempt
    rank, world_size = (
        int(env[name]) if env.get(name, "").isdecimal() else 0 for name in ("RANK", "WORLD_SIZE")
    )
    return looking.Context(runner.seat.node, cores, list(runner.seat.gpus), rank, world_size or 1, attempt)


def main() -> None:
    global runner
    process, jobs_fd, stream_fd, lifeline_fd, node, store = sys.argv[1:]
    del sys.argv[1:]
    for fd in (jobs_fd, stream_fd, lifeline_fd):
        os.set_inheritable(int(fd), False)
    system.adopt_orphans()
    sys.modules["__main__"] = main_module.make(lambda: runner.function)
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    interrupts = Interrupts()
    client = WorkerClient(
        process, socket.socket(fileno=int(stream_fd)), m.Source(node, path=store), interrupts
    )
    wire = Wire(client.work.tag)
    runner = Runner(client, interrupts, wire)
    session.adopt(session.Session(client, config.Config()))
    looking.find_context = _context
    sys.stdout, sys.stderr = Stream(wire, 1), Stream(wire, 2)
    vars(builtins).update(input=_no_input, display=_display)
    when_imported("getpass", lambda getpass: setattr(getpass, "getpass", _no_input))
    # `display` and figures need a shell, which is slow to load and which most tasks never use.
    when_imported("IPython", _start_shell)
    jobs = socket.socket(fileno=int(jobs_fd))
    while job := pair.receive_job(jobs):
        runner.take(job)
        del job
        runner.wait_for_room()
    runner.retire()
