"""Getting a worker's stacks, also while its work holds the GIL. `worker/stacks.py` is the other half.

Nothing here traces the process, so it needs no privilege.
"""

import contextlib
import linecache
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from typing import ClassVar, Protocol

import msgspec
from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.protocol import peers as p
from nbcluster.protocol.stacks import ANSWER_MARK, DUMP_SIGNAL, MAIN_THREAD, Frame, Thread, WorkerStacks

_GIL_PATIENCE = 1.0
"""Seconds until the signal. It is the last resort, as reading frames that are changing can crash a worker."""
_PATIENCE = 4.0
_POLL = 0.02
_LONGEST_CODE = 300
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_DUMPED_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_ENDED = WorkerStacks(problem="has just ended")


class Worker(Protocol):
    """What is needed of a `WorkerHandle`."""

    pid: int

    def is_running(self, client: str, tasks: list[str]) -> bool: ...

    @property
    def rank(self) -> int | None: ...

    def send(self, message: m.Message) -> None: ...


class StackFile:
    """The nameless file to which one worker writes its stacks. Unlike a pipe, it never blocks the writer."""

    by_pid: ClassVar[dict[int, "StackFile"]] = {}

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._reading = threading.Lock()
        self._has_written = False
        """Until then the worker is starting, and its silence says nothing about the GIL."""

    def fileno(self) -> int:
        return self._file.fileno()

    def worker_started(self) -> None:
        self.by_pid[self.worker.pid] = self

    def close(self) -> None:
        self.by_pid.pop(getattr(self.worker, "pid", 0), None)
        self._file.close()

    def read(self, post: Callable[[Callable[[], None]], None]) -> WorkerStacks:
        """It waits for the worker, so it is not for the node's loop. `post` has that loop make a call."""
        with self._reading:
            try:
                if self._has_written:
                    self._file.truncate(0)
                    self._file.seek(0)  # The worker's descriptor shares this position.
                post(self._ask)
                return self._wait(post)
            except (OSError, ValueError):  # The file was closed.
                return _ENDED

    def _ask(self) -> None:
        if not self._file.closed:
            self.worker.send(m.Forward("", "", m.encode(p.GetStacks(self.worker.pid))))

    def _signal(self) -> None:
        """On the loop, which alone reaps workers, so the id cannot be another process's by now."""
        if not self._file.closed:
            with contextlib.suppress(OSError):
                os.kill(self.worker.pid, DUMP_SIGNAL)

    def _wait(self, post: Callable[[Callable[[], None]], None]) -> WorkerStacks:
        began = silent_since = time.monotonic()
        has_signalled, earlier = False, b""
        while time.monotonic() < began + _PATIENCE:
            time.sleep(_POLL)
            written = os.pread(self.fileno(), os.fstat(self.fileno()).st_size, 0)
            if not self._has_written:
                self._has_written, silent_since = bool(written), time.monotonic()
            for line in written.split(b"\n")[:-1]:
                if line.startswith(ANSWER_MARK):
                    return WorkerStacks(msgspec.json.decode(line[len(ANSWER_MARK) :], type=list[Thread]))
            # A dump ends with the main thread's outermost frame, or with dots if it was cut short.
            if written == earlier and written.endswith((b"line 1 in <module>\n", b"...\n")):
                return WorkerStacks(parse_dump(written.decode(errors="replace")), holds_gil=True)
            if not has_signalled and time.monotonic() > silent_since + _GIL_PATIENCE:
                if _is_stopped(self.worker.pid):
                    return WorkerStacks(problem="did not answer, as a signal or a debugger has stopped it")
                has_signalled = True
                post(self._signal)
            earlier = written
        silence = f"did not answer within {_PATIENCE:g} s"
        return WorkerStacks(problem=silence if self._has_written else "is still starting")


def _is_stopped(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def parse_dump(text: str) -> list[Thread]:
    """`faulthandler` lists the newest thread first, and the innermost frame first."""
    threads: list[Thread] = []
    for part in reversed(_DUMPED_THREAD.split(text)[1:]):
        frames = [
            Frame(_unescaped(file), int(line) if line.isdecimal() else 0, _unescaped(function))
            for file, line, function in reversed(_DUMPED_FRAME.findall(part))
        ]
        threads.append(Thread("" if threads else MAIN_THREAD, tuple(frames)))
    return threads


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), text)
    return text.encode(errors="replace").decode()


def _with_code(thread: Thread) -> Thread:
    frames = (
        replace(each, code=(each.code or linecache.getline(each.file, each.line).strip())[:_LONGEST_CODE])
        for each in thread.frames
    )
    return replace(thread, frames=tuple(frames))


def answer(
    question: str,
    query: p.GetStacks,
    reply: Callable[[m.Message], None],
    post: Callable[[Callable[[], None]], None],
) -> None:
    """On the node's loop, which it does not hold up."""
    file = StackFile.by_pid.get(query.pid)
    if file is None or not file.worker.is_running(query.client, query.tasks):
        return reply(m.Answer(question, m.encode(None)))
    worker = file.worker

    def read() -> None:
        stacks = file.read(post)
        stacks = replace(stacks, threads=list(map(_with_code, stacks.threads)))
        linecache.clearcache()  # A file may be edited before the next question.
        post(lambda: finish(stacks))

    def finish(stacks: WorkerStacks) -> None:
        # A worker that has gone on to other work has shown that work's stack.
        stacks = stacks if worker.is_running(query.client, query.tasks) else _ENDED
        reply(m.Answer(question, m.encode(replace(stacks, rank=worker.rank))))

    threading.Thread(target=read, name="nbcluster-stacks", daemon=True).start()
