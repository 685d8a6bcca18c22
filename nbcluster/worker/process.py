"""A worker's start and its loop."""

import builtins
import os
import signal
import socket
import sys
from functools import partial
from typing import Any

from nbcluster import system
from nbcluster._imports import when_imported
from nbcluster.api import config, session, state
from nbcluster.client.client import LOG_RECORD
from nbcluster.protocol import messages as m
from nbcluster.transport import pair
from nbcluster.worker import main_module, stacks
from nbcluster.worker.channel import WorkerClient
from nbcluster.worker.interrupts import Interrupts
from nbcluster.worker.runner import Runner
from nbcluster.worker.streams import OutputPipe, Stream

runner: Runner
"""The runner of this process, which `main` makes."""
assignments: socket.socket


def _set_trace(*, header: str | None = None, **_: object) -> None:
    """`pdb.set_trace`, and so `breakpoint`."""
    debugger = runner.open_debugger()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe().f_back)  # type: ignore[no-untyped-call]


def _display(*objects: Any, **options: Any) -> Any:
    from IPython.display import display

    return display(*objects, **options)


def _start_shell(_: object) -> None:
    from nbcluster.worker import shell

    # If `shell` is only half imported, it is what imported IPython, and its importer will start it.
    if hasattr(shell, "start"):
        shell.start(runner)


def _forward_logs(_: object) -> None:
    from nbcluster.process_state import logs

    logs.send_record = partial(runner.output_pipe.publish, LOG_RECORD)


def _context() -> state.Context:
    task_spec, run = runner.client.work.current()
    env = runner.allocation.env
    cores = system.allowed_cores() if system.CAN_PIN else list(runner.allocation.cores)
    attempt = runner.restarts if task_spec.actor else run.attempt
    rank, world_size = (
        int(env[name]) if env.get(name, "").isdecimal() else 0 for name in ("RANK", "WORLD_SIZE")
    )
    return state.Context(
        runner.allocation.node, cores, list(runner.allocation.gpus), rank, world_size or 1, attempt
    )


def _outlive_notice_of_preemption() -> None:
    """Slurm signals every process of a job, and the grace that follows is for saving what workers hold."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def main() -> None:
    global runner, assignments
    process, assignments_fd, stream_fd, lifeline_fd, stacks_fd, node, store = sys.argv[1:]
    del sys.argv[1:]
    for fd in (assignments_fd, stream_fd, lifeline_fd):
        os.set_inheritable(int(fd), False)
    system.adopt_orphans()
    sys.modules["__main__"] = main_module.make(lambda: runner.function)
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    interrupts = Interrupts()
    if "SLURM_JOB_ID" in os.environ:
        _outlive_notice_of_preemption()
    stacks.write_to(int(stacks_fd))
    client = WorkerClient(
        process, socket.socket(fileno=int(stream_fd)), m.Source(node, path=store), interrupts
    )
    output_pipe = OutputPipe(client.work.tag, interrupts)
    runner = Runner(client, interrupts, output_pipe)
    session.adopt(session.Session(client, config.Config()))
    state.find_context = _context
    sys.stdout, sys.stderr = Stream(output_pipe, 1), Stream(output_pipe, 2)
    vars(builtins).update(input=runner.asking.input, display=_display)
    when_imported("getpass", lambda getpass: setattr(getpass, "getpass", runner.asking.getpass))
    when_imported("pdb", lambda pdb: setattr(pdb, "set_trace", _set_trace))
    # `display` and figures need a shell, which is slow to load and which most tasks never use.
    when_imported("IPython", _start_shell)
    when_imported("logging", _forward_logs)
    client.listen()
    stacks.listen()
    assignments = socket.socket(fileno=int(assignments_fd))
    serve()


def serve() -> None:
    """Until the node says to exit."""
    while not runner.is_spent and (assignment := pair.receive_assignment(assignments)):
        runner.take(assignment)
        del assignment
        runner.wait_for_room()
    runner.retire()
