"""One worker process as its node sees it: its state, the channels to it, and the ways to stop it."""

import contextlib
import logging
import os
import select
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import NamedTuple

from nbcluster import system
from nbcluster.node.output_reader import OutputReader
from nbcluster.node.stacks import StackFile
from nbcluster.node.trackers import Trackers, kill_group_but_trackers
from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import new_process_id
from nbcluster.protocol.request import RUN_ID
from nbcluster.protocol.states import WorkerStatus, checked_transition
from nbcluster.transport import pair
from nbcluster.transport.loop import Loop

log = logging.getLogger("nbcluster")
EXIT_GRACE = 2.0
"""Seconds that a worker has to exit by itself, once asked."""
MEMORY_LIMIT_ERROR = "MemoryLimitError"
_OUTPUT_DELAY = 1.0
"""The most seconds for which throttled output is held back."""


class WorkerState(Enum):
    SPARE = auto()
    """It has run no user code, so it can serve any client."""
    BUSY = auto()
    """It has a lease, though perhaps no task just now."""
    IDLE = auto()
    EXITING = auto()
    """It has been asked to exit, and is killed if that takes long."""
    KILLED = auto()
    DEAD = auto()
    """It has been reaped, and its channels are closed."""


WORKER_TRANSITIONS: dict[WorkerState, set[WorkerState]] = {
    WorkerState.SPARE: {WorkerState.BUSY, WorkerState.KILLED, WorkerState.DEAD},
    WorkerState.BUSY: {WorkerState.IDLE, WorkerState.EXITING, WorkerState.KILLED, WorkerState.DEAD},
    WorkerState.IDLE: {WorkerState.BUSY, WorkerState.EXITING, WorkerState.KILLED, WorkerState.DEAD},
    WorkerState.EXITING: {WorkerState.KILLED, WorkerState.DEAD},
    WorkerState.KILLED: {WorkerState.DEAD},
    WorkerState.DEAD: set(),
}

_STATES_IN_LISTINGS = {
    WorkerState.SPARE: WorkerStatus.SPARE,
    WorkerState.BUSY: WorkerStatus.BUSY,
    WorkerState.IDLE: WorkerStatus.IDLE,
    WorkerState.EXITING: WorkerStatus.STOPPING,
    WorkerState.KILLED: WorkerStatus.STOPPING,
}


class StopReason(NamedTuple):
    """What the work on a worker is told when the node stops that worker."""

    error: str
    """The name of the exception to raise."""
    text: str
    """The rest of a sentence that starts with the work's name."""


STOPPED = StopReason("WorkerLostError", "was stopped.")


def stopped_as(why: str) -> StopReason:
    return StopReason(STOPPED.error, f"was stopped, as {why}.")


class WorkerKey(NamedTuple):
    """What cannot change once user code has run in a process. A worker is reused only for an equal key."""

    client: str
    env: tuple[tuple[str, str], ...]
    gpus: tuple[int, ...]
    threads: int
    memory: int
    """The memory limit. What work with a higher one left in a process must not count against it."""
    packages: tuple[str, ...]
    installations: int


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
        """The id of its lease, if it has one. A worker that is stopping may still have its lease."""
        self.reason = "a spare, kept ready for the next piece of work"
        self.cores: tuple[int, ...] = ()
        self.idle_since = 0.0
        self.kept_for = 0.0
        """While it holds live values, the seconds for which it may be idle."""
        self.warm_for = 0.0
        """Likewise while it has stored values on its GPUs."""
        self.frames_for = 0.0
        """Likewise while it has the frames of a failure."""
        self.is_debugged = False
        self.is_spent = False
        """It has served its one lease, and lives on only for its frames."""
        self.has_finished_a_task = False
        self.tasks: Collection[str] = ()
        """Its lease's unfinished tasks."""
        self.stop_reason: StopReason | None = None
        self.cpu = 0.0
        self.memory = 0
        self.last_cpu_sample = (0.0, 0.0)
        """When the monitor last looked, and the CPU seconds that had been used by then."""

        self._state = WorkerState.SPARE
        self._first_reason = ""
        self._exit_deadline = 0.0
        self._loop, self._on_messages = loop, on_messages
        self._unsent_assignments: deque[tuple[str, bytes]] = deque()
        self._was_refused = False
        """The last assignment could not be sent, and `poll` will not tell when it can."""
        self._unsent = bytearray()
        self._reader = pair.StreamReader()
        self._is_garbled = False
        """It has sent something that made no sense, so nothing that follows is read."""
        self._start_process(environment, arguments, send)
        self._assignments.setblocking(False)
        self._stream.setblocking(False)
        self._pipes = select.poll()
        loop.watch(self._stream.fileno(), self._stream_ready)
        for fd in (self.output.out, self.output.err):
            self._pipes.register(fd, select.POLLIN)
            loop.watch(fd, self._read_output)

    def _start_process(
        self, environment: dict[str, str], arguments: tuple[str, ...], send: Callable[[m.Message], None]
    ) -> None:
        """Any step can fail for lack of descriptors, and must then give back those that were taken."""
        with (
            contextlib.ExitStack() as our_ends,
            contextlib.ExitStack() as their_ends,
            contextlib.ExitStack() as lifeline,
        ):

            def pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
                read_end, write_end = os.pipe()
                reader.callback(os.close, read_end)
                writer.callback(os.close, write_end)
                return read_end, write_end

            out, their_out = pipe(reader=our_ends, writer=their_ends)
            err, their_err = pipe(reader=our_ends, writer=their_ends)
            self.output = OutputReader(out, err, send)
            # Nothing is written to the lifeline. The system kills the worker when the node's end closes.
            their_lifeline, _ = pipe(reader=their_ends, writer=lifeline)
            self._assignments, self._their_assignments = system.datagram_pair()
            our_ends.enter_context(self._assignments)
            our_ends.enter_context(self._their_assignments)  # `take_back` reads from it.
            self._stream, their_stream = socket.socketpair()
            our_ends.enter_context(self._stream)
            their_ends.enter_context(their_stream)
            stacks = our_ends.enter_context(contextlib.closing(StackFile(self)))
            passed = (
                self._their_assignments.fileno(),
                their_stream.fileno(),
                their_lifeline,
                stacks.fileno(),
            )
            self._process = subprocess.Popen(
                system.python_command("nbcluster.worker.process", self.id, *map(str, passed), *arguments),
                stdin=subprocess.DEVNULL,
                stdout=their_out,
                stderr=their_err,
                pass_fds=passed,
                env=environment,
                start_new_session=True,
            )
            self.pid = self._process.pid
            stacks.worker_started()
            system.kill_group_on_close(their_lifeline, self.pid)
            self._channels, self._lifeline = our_ends.pop_all(), lifeline.pop_all()

    # Its state.

    @property
    def state(self) -> WorkerState:
        return self._state

    @property
    def stopping(self) -> bool:
        return self._state in (WorkerState.EXITING, WorkerState.KILLED)

    @property
    def holds_values_for(self) -> float:
        return self.kept_for or max(self.warm_for, self.frames_for)

    @property
    def failed_to_start(self) -> bool:
        """For a dead worker: it finished no task, and crashed, sent nonsense or used too much memory."""
        if self.has_finished_a_task:
            return False
        return self.stop_reason is None or self._is_garbled or self.stop_reason.error == MEMORY_LIMIT_ERROR

    @property
    def rank(self) -> int | None:
        env = dict(self.key.env) if self.key else {}
        return int(env["RANK"]) if RUN_ID in env and env.get("RANK", "").isdecimal() else None

    def is_running(self, client: str, tasks: list[str]) -> bool:
        """Whether it has a lease of this client's with one of these tasks. Either may be left empty."""
        if not (self.lease and self.key) or client not in ("", self.key.client):
            return False
        return not tasks or any(task in self.tasks for task in tasks)

    def _change_state(self, state: WorkerState) -> None:
        self._state = checked_transition(WORKER_TRANSITIONS, self._state, state)

    def begin_lease(self, lease: str, key: WorkerKey, reason: str, actor: str) -> None:
        self._change_state(WorkerState.BUSY)
        self.lease, self.key, self.reason = lease, key, reason
        self._first_reason = self._first_reason or reason
        self.output.actor = actor

    def end_lease(self) -> None:
        self.lease, self.tasks = "", ()
        if not self.stopping:
            self._change_state(WorkerState.IDLE)
            self.idle_since = time.monotonic()

    def make_way(self, why: str) -> None:
        """End a worker that has no lease. A kept one may first close its files."""
        if self.kept_for:
            self.ask_to_exit(stopped_as(why))
        else:
            self.kill()

    def ask_to_exit(self, reason: StopReason = STOPPED) -> None:
        """Let a worker that runs nothing close its files and exit."""
        if self._state in (WorkerState.EXITING, WorkerState.KILLED, WorkerState.DEAD):
            self.stop_reason = self.stop_reason or reason
            return
        self._change_state(WorkerState.EXITING)
        self.stop_reason = reason
        self._exit_deadline = time.monotonic() + EXIT_GRACE
        with contextlib.suppress(OSError):
            self._assignments.send(b"")  # The worker takes an empty datagram for the end of its work.

    def kill(self, reason: StopReason = STOPPED) -> None:
        """A worker that is stopping already keeps its first reason."""
        if self._state is not WorkerState.KILLED:
            self._change_state(WorkerState.KILLED)
        self.stop_reason = self.stop_reason or reason
        kill_group_but_trackers(self.pid)

    def finalize(self, status: int, trackers: Trackers) -> list[str]:
        """After `waitpid`: read its last messages, and return the tasks that it never started."""
        self._change_state(WorkerState.DEAD)
        self._process.returncode = status  # Otherwise `subprocess` would wait for this pid again.
        # Closing the lifeline kills all that is left of its process group.
        trackers.wait_for(kill_group_but_trackers(self.pid), then=self._lifeline.close)
        while self._read_stream():
            pass
        self._read_output()
        self.output.release()
        unstarted = self.take_back()
        for fd in (self._assignments.fileno(), self._stream.fileno(), self.output.out, self.output.err):
            self._loop.ignore(fd)
        self._channels.close()
        return unstarted

    def tick(self, now: float) -> None:
        self.output.release(held_before=now - _OUTPUT_DELAY)
        self._write_assignments()
        if self._state is WorkerState.EXITING and now >= self._exit_deadline:
            self.kill()

    def describe(self) -> m.Process:
        """Its row in `nbc.workers()`."""
        reason = self.reason
        if self._state is WorkerState.IDLE:
            warm = "keeps a failure's frames for %debug, and is idle" if self.frames_for else "kept warm"
            warm = "keeps values on its GPU" if self.warm_for else warm
            reason = f"{'keeps values alive' if self.kept_for else warm} after {reason}"
        if self._first_reason not in ("", self.reason):
            reason += f"; first started for {self._first_reason}"
        return m.Process(self.pid, _STATES_IN_LISTINGS[self._state], reason, round(self.cpu, 2), self.memory)

    def pin(self, cores: tuple[int, ...]) -> None:
        if cores != self.cores:
            self.cores = cores
            for pid in self.process_tree() if system.CAN_PIN else ():  # Finding them is slow on macOS.
                system.pin(pid, cores)

    def process_tree(self) -> list[int]:
        return [self.pid, *system.descendants(self.pid)]

    # Its channels.

    def _read_output(self) -> None:
        for fd, _ in self._pipes.poll(0):
            if not self.output.read(fd):
                self._pipes.unregister(fd)
                self._loop.ignore(fd)

    def _stream_ready(self) -> None:
        if self._unsent:
            self._write_stream()
        self._read_stream()
        if self._was_refused:
            self._write_assignments()

    def _read_stream(self) -> bool:
        """Whether there was anything to read."""
        if self._is_garbled:
            return False
        try:
            data = self._stream.recv(pair.READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._loop.ignore(self._stream.fileno())
            return False
        self._read_output()  # What it printed before these messages must arrive before them.
        try:
            messages = self._reader.feed(data)
        except pair.GarbledStream as error:
            self._deliver(error.earlier)
            self._stop_listening(
                f"its worker sent its node bytes that are no message ({error}). "
                "Look for code that writes to a file descriptor that it did not open, or has closed"
            )
        else:
            self._deliver(messages)
        return True

    def _deliver(self, messages: list[m.AnyMessage]) -> None:
        try:
            self._on_messages(self, messages)
        except Exception as error:  # User code can send anything, and must not end its neighbours' work.
            log.exception("a message from worker %d could not be handled", self.pid)
            problem = f"{type(error).__name__}: {error}"
            self._stop_listening(f"its node could not handle a message from its worker ({problem})")

    def _stop_listening(self, why: str) -> None:
        self._is_garbled = True
        self._loop.ignore(self._stream.fileno())
        self.stop_reason = self.stop_reason or stopped_as(why)
        if self._state is not WorkerState.DEAD:
            self.kill()

    def send(self, message: m.Message) -> None:
        if self._is_garbled:
            return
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

    def assign(self, task: str, assignment: bytes) -> None:
        self._unsent_assignments.append((task, assignment))
        if len(self._unsent_assignments) == 1:
            self._write_assignments()

    def _write_assignments(self) -> None:
        assignments, self._was_refused = self._unsent_assignments, False
        try:
            while assignments and not self.stopping:  # `take_back` reads no further than the call to exit.
                pair.send_assignment(self._assignments, assignments[0][1])
                assignments.popleft()
        except BlockingIOError:
            self._loop.watch(self._assignments.fileno(), self._write_assignments, write=True)
            return
        except OSError:
            # The node is short of memory or descriptors, or the socket is full and this is macOS.
            self._was_refused = True  # The worker's next message tries again, or else the next tick.
        self._loop.ignore(self._assignments.fileno())

    def take_back(self) -> list[str]:
        """Remove and return the tasks that it has not started. This needs no help from the worker."""
        taken = []
        with contextlib.suppress(OSError):
            while assignment := pair.receive_assignment(self._their_assignments, socket.MSG_DONTWAIT):
                taken.append(assignment.run.id)
        taken += (task for task, _ in self._unsent_assignments)
        self._unsent_assignments.clear()
        return taken


def describe_exit(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    hint = "perhaps by the system, for lack of memory" if -code == signal.SIGKILL else signal.strsignal(-code)
    return f"was killed by {name} ({hint})"
