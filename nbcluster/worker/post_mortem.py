"""The frames of work that has failed, kept for `%debug` for as long as they are in nobody's way."""

import contextlib
import ctypes
import io
import itertools
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from nbcluster.client import garbage
from nbcluster.errors import ClusterError
from nbcluster.protocol import messages as m
from nbcluster.protocol import steering
from nbcluster.values import exceptions
from nbcluster.worker.channel import WorkerClient
from nbcluster.worker.gpu import Gpus

KEEP_FOR = 600.0
_MOST = 4
_TICK = 1.0
_HEAVY = 1_000_000_000
"""Frames in a process with more bytes than this are not kept while other work runs there."""


@dataclass(eq=False)
class Failure:
    error: BaseException
    tb: TracebackType
    """The user's frames that ran in this process."""
    work: tuple[m.TaskSpec, m.Run]
    variables: dict[str, Any] | None
    """A plain cell's, which its worker forgets."""
    expires: float
    is_heavy: bool
    debugger: threading.Thread | None = None


def _flush_files(tb: TracebackType) -> None:
    """Else a file's buffer would be written minutes later, over what other work has put there since."""
    for frame, _ in traceback.walk_tb(tb):
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    value.flush()


def _clear_our_frames(tb: TracebackType) -> None:
    """The user's oldest frame leads to ours, which have the work's pickles and stored results."""
    frame = tb.tb_frame.f_back
    while frame:
        if exceptions.is_ours(frame):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
        frame = frame.f_back


def _hang_up() -> None:
    """To the other ranks, which may be waiting for this one in a collective, it must seem to have exited."""
    import psutil

    process = psutil.Process()
    # Before psutil 6 it had the shorter name.
    for connection in (getattr(process, "net_connections", None) or process.connections)("tcp"):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(connection.fd, connection.family, connection.type) as it,
        ):
            it.shutdown(socket.SHUT_RDWR)


class PostMortems:
    def __init__(self, client: WorkerClient, gpus: Gpus) -> None:
        self._client, self._gpus = client, gpus
        self.failures: dict[int, Failure] = {}
        self.namespace: dict[str, Any] = {}
        """The shell's, in which all of a notebook's cells and functions find their globals."""
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._has_thread = self._cell_is_running = False
        self._borrowed: tuple[int, dict[str, Any]] | None = None
        """The failure whose variables are in the namespace for a debugger, and what was there before."""
        client.steering[steering.StopDebugging] = self._stop_debugging
        client.slow_steering[steering.Debug] = self._debug
        client.work.drop_failures = self._drop_holders

    # Keeping them, and letting them go.

    def keep(self, error: BaseException, variables: dict[str, Any] | None, has_gpus: bool) -> int | None:
        """Returns the number that `Debug` takes. Only a notebook has a `%debug`."""
        task_spec, run = self._client.work.current()
        tb = exceptions.own_frames(error.__traceback__)
        if tb is None or not task_spec.origin:
            return None
        import psutil

        _flush_files(tb)
        is_heavy = has_gpus or bool(task_spec.request.memory) or psutil.Process().memory_info().rss > _HEAVY
        work = task_spec, m.Run(run.lease, run.id, run.task_spec, m.Value(), attempt=run.attempt)
        with self._lock:
            self._make_room(task_spec.tag)
            number = next(self._numbers)
            self.failures[number] = Failure(error, tb, work, variables, time.monotonic() + KEEP_FOR, is_heavy)
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._watch, name="nbcluster-frames", daemon=True).start()
            self._tell_node()
        if task_spec.request.single_use:
            _hang_up()
        return number

    def _make_room(self, tag: str) -> None:
        """Of many from one cell, the first are kept, as `get` raises the first, and so is the latest."""
        spare = [number for number, each in self.failures.items() if not each.debugger]
        if len(self.failures) >= _MOST and spare:
            older = (number for number in spare if self.failures[number].work[0].tag != tag)
            del self.failures[next(older, spare[-1])]

    def _drop_holders(self, ids: set[str]) -> None:
        """Work waits for these actors, groups and streams."""
        self._drop(
            [
                number
                for number, each in self.failures.copy().items()
                if garbage.held_by_error(each.error, ids)
                or garbage.held_by([*(each.variables or {}).values()], ids)
            ]
        )

    def make_way(self) -> None:
        """Other work is about to run here."""
        self._drop([number for number, each in self.failures.copy().items() if each.is_heavy])

    @contextlib.contextmanager
    def cell_is_running(self) -> Iterator[None]:
        """It needs the namespace for itself."""
        with self._lock:
            self._cell_is_running = True
            if self._borrowed:
                self._drop([self._borrowed[0]])
        try:
            yield
        finally:
            self._cell_is_running = False

    def _drop(self, numbers: list[int]) -> None:
        if not numbers:
            return
        with self._lock:
            for number in numbers:
                self._stop_debugging(steering.StopDebugging(number))
                self._give_back_namespace(number)
                self.failures.pop(number, None)
            self._tell_node()
        self._gpus.free_garbage()

    def _tell_node(self) -> None:
        is_debugged = any(each.debugger for each in self.failures.values())
        self._client.send(m.HoldsFrames(KEEP_FOR * bool(self.failures), is_debugged))

    def _watch(self) -> None:
        while self._has_thread:
            time.sleep(_TICK)
            self._drop(self._due())
            with self._lock:
                if not self.failures:
                    self._has_thread = False
                    return

    def _due(self) -> list[int]:
        """A frame may have the last handle to an actor, which must not keep other work waiting."""
        try:
            is_in_the_way = self._client.ask(m.HoldsUpWork(), timeout=5)
        except (TimeoutError, ClusterError):
            is_in_the_way = False
        due = []
        for number, each in self.failures.copy().items():
            _clear_our_frames(each.tb)
            if is_in_the_way or (time.monotonic() > each.expires and not each.debugger):
                due.append(number)
        return due

    # Debugging them.

    def _debug(self, query: steering.Debug) -> steering.DebugEnding:
        """On a thread of its own, so that an actor goes on taking calls."""
        number, work = query.failure, self._client.work
        with self._lock:
            failure = self.failures.get(number)
            if not failure or failure.debugger or not self._borrow_namespace(number, failure.variables):
                return "gone"
            failure.debugger = threading.current_thread()
            self._tell_node()
        work.in_context.set(failure.work)
        work.is_post_mortem.set(True)
        has_gone_up = False
        try:
            try:
                from nbcluster.worker.debugger import Debugger

                debugger = Debugger(work, query.console, query.has_callers)
                debugger.post_mortem(failure.error, failure.tb)
                has_gone_up = debugger.has_gone_up
            finally:
                with self._lock:
                    failure.debugger = None
        except KeyboardInterrupt:
            pass
        finally:
            with self._lock:
                failure.expires = time.monotonic() + KEEP_FOR
                self._give_back_namespace(number)
                self._tell_node()
        return "gone" if number not in self.failures else "up" if has_gone_up else "done"

    def _stop_debugging(self, query: steering.StopDebugging) -> None:
        with self._lock:
            if (failure := self.failures.get(query.failure)) and failure.debugger:
                thread = ctypes.c_ulong(failure.debugger.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))

    def _borrow_namespace(self, number: int, variables: dict[str, Any] | None) -> bool:
        if variables is None:
            return True
        if self._cell_is_running or self._borrowed:
            return False
        self._borrowed = number, self.namespace.copy()
        self.namespace.update(variables)
        return True

    def _give_back_namespace(self, number: int) -> None:
        if self._borrowed and self._borrowed[0] == number:
            (_, before), self._borrowed = self._borrowed, None
            for name in self.namespace.keys() - before.keys():
                del self.namespace[name]
            self.namespace.update(before)
