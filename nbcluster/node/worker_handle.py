"""One worker process, as its node sees it."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from nbcluster import system
from nbcluster.node.output_reader import OutputReader
from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import new_process_id
from nbcluster.transport import pair
from nbcluster.transport.loop import Loop


class WorkerKey(NamedTuple):
    """What cannot change once user code has run in a process. A worker is reused only for an equal key."""

    client: str
    env: tuple[tuple[str, str], ...]
    gpus: tuple[int, ...]
    threads: int
    memory: int
    """What other work left in a process must not count against this work's limit."""


class WorkerHandle:
    def __init__(
        self,
        loop: Loop,
        environment: dict[str, str],
        arguments: tuple[str, ...],
        send: Callable[[m.Message], None],
        on_messages: Callable[["WorkerHandle", list[m.AnyMessage]], None],
    ) -> None:
        self.id = new_process_id()
        self.key: WorkerKey | None = None
        self.lease = ""
        self.reason = "a spare, kept ready for the next piece of work"
        self.first_reason = ""
        self.cores: tuple[int, ...] = ()
        self.idle_since = time.monotonic()
        self.has_answered = False
        self.fate: tuple[str, str] | None = None
        """Set once it is being stopped: the error and the reason to report."""
        self.kill_at: float | None = None
        self.cpu = 0.0
        self.memory = 0
        self.cpu_clock = (0.0, 0.0)

        self._loop, self._on_messages = loop, on_messages
        self._unsent_assignments: deque[tuple[str, bytes]] = deque()
        self._unsent = bytearray()
        self._reader = pair.StreamReader()
        self.output = OutputReader(send)
        self._assignments, self._their_assignments = socket.socketpair(type=system.DATAGRAMS)
        self._stream, their_stream = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        passed = (self._their_assignments.fileno(), their_stream.fileno(), their_lifeline)
        try:
            self._process = subprocess.Popen(
                system.python_command("nbcluster.worker.process", self.id, *map(str, passed), *arguments),
                stdin=subprocess.DEVNULL,
                stdout=self.output.write_ends[0],
                stderr=self.output.write_ends[1],
                pass_fds=passed,
                env=environment,
                start_new_session=True,
            )
            self.pid = self._process.pid
            system.kill_group_on_close(their_lifeline, self.pid)
        except OSError:
            self._close()
            raise
        finally:
            their_stream.close()
            for fd in (their_lifeline, *self.output.write_ends):
                os.close(fd)
        self._assignments.setblocking(False)
        self._stream.setblocking(False)
        self._pipes = select.poll()
        loop.watch(self._stream.fileno(), self._stream_ready)
        for fd in (self.output.out, self.output.err):
            self._pipes.register(fd, select.POLLIN)
            loop.watch(fd, self._read_output)

    def _read_output(self) -> None:
        for fd, _ in self._pipes.poll(0):
            if not self.output.read(fd):
                self._pipes.unregister(fd)
                self._loop.ignore(fd)

    def _stream_ready(self) -> None:
        if self._unsent:
            self._write_stream()
        self._read_stream()

    def _read_stream(self) -> bool:
        try:
            data = self._stream.recv(256 * 1024)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._loop.ignore(self._stream.fileno())
            return False
        self._read_output()  # What it printed before these messages must arrive before them.
        self._on_messages(self, self._reader.feed(data))
        return True

    def send(self, message: m.Message) -> None:
        waiting = bool(self._unsent)
        self._unsent += pair.stream_frame([message])
        if not waiting:
            self._write_stream()

    def _write_stream(self) -> None:
        try:
            del self._unsent[: self._stream.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            return
        self._loop.watch(self._stream.fileno(), self._stream_ready, write=bool(self._unsent))

    def give(self, task: str, assignment: bytes) -> None:
        self._unsent_assignments.append((task, assignment))
        if len(self._unsent_assignments) == 1:
            self.push_assignments()

    def push_assignments(self) -> None:
        assignments = self._unsent_assignments
        try:
            while assignments:
                pair.send_assignment(self._assignments, assignments[0][1])
                assignments.popleft()
        except BlockingIOError:
            self._loop.watch(self._assignments.fileno(), self.push_assignments, write=True)
            return
        except OSError:
            pass  # Short of memory or descriptors. The next tick tries again.
        self._loop.ignore(self._assignments.fileno())

    def take_back(self) -> list[str]:
        """Every task that it has not started. It cannot start them after this."""
        taken = []
        with contextlib.suppress(OSError):
            while assignment := pair.receive_assignment(self._their_assignments, socket.MSG_DONTWAIT):
                taken.append(assignment.run.id)
        taken += (task for task, _ in self._unsent_assignments)
        self._unsent_assignments.clear()
        return taken

    def pin(self, cores: tuple[int, ...]) -> None:
        if cores != self.cores:
            self.cores = cores
            for pid in self.tree():
                system.pin(pid, cores)

    def tree(self) -> list[int]:
        return [self.pid, *system.descendants(self.pid)]

    def ask_to_exit(self) -> None:
        """Let an idle worker close its files. It is killed if that takes long."""
        self.fate = self.fate or ("WorkerLostError", "was stopped.")
        self.kill_at = time.monotonic() + 2
        with contextlib.suppress(OSError):
            self._assignments.send(b"")

    def kill(self, error: str = "WorkerLostError", reason: str = "was stopped.") -> None:
        self.fate = self.fate or (error, reason)
        self.kill_at = None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def finalize(self, status: int) -> list[str]:
        """After `waitpid`: hear its last messages, and return the tasks that it never started."""
        self._process.returncode = status
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        while self._read_stream():
            pass
        self._read_output()
        unstarted = self.take_back()
        for fd in (self._assignments.fileno(), self._stream.fileno(), self.output.out, self.output.err):
            self._loop.ignore(fd)
        self._close()
        return unstarted

    def _close(self) -> None:
        self.output.close()
        for sock in (self._assignments, self._their_assignments, self._stream):
            sock.close()
        os.close(self._lifeline)


def describe_exit(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    hint = {"SIGKILL": "perhaps by the system, for lack of memory"}.get(name) or signal.strsignal(-code)
    return f"was killed by {name} ({hint})"
