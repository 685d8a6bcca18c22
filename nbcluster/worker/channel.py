"""A worker as a client: its own `remote`, `get` and `put` go through its node."""

import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from nbcluster.client import reporting, services
from nbcluster.client.client import Client
from nbcluster.client.curves import Batch
from nbcluster.client.frontend import Frontend, Origin
from nbcluster.client.refs import Ref
from nbcluster.protocol import messages as m
from nbcluster.protocol import peers as p
from nbcluster.protocol import steering
from nbcluster.store import store_server
from nbcluster.transport import pair
from nbcluster.transport.loop import Loop
from nbcluster.transport.replies import Replies
from nbcluster.worker import stacks
from nbcluster.worker.interrupts import Interrupts

_FLUSH_INTERVAL = 0.5
"""The most seconds until the head hears of Refs that were dropped."""
_LONG = 3600.0
_MOST_BLOCKED_IDS = 100_000
_NO_HEAD = (
    "This detached workspace's notebook has gone, and with it the cluster. Until one attaches, its cells "
    "cannot use tasks, actors or Refs. On a standing cluster they can."
)


class WorkerFrontend(Frontend):
    """Work that a task submits is that task's child, and prints under the same cell."""

    def __init__(self, send: Callable[[m.Message], None]) -> None:
        self._send = send
        self.latest: tuple[m.TaskSpec, m.Run] | None = None
        """The task that started last. It serves the main thread, and threads that user code starts."""
        self.in_context: ContextVar[tuple[m.TaskSpec, m.Run] | None] = ContextVar(
            "nbcluster_work", default=None
        )
        """The call that this thread or coroutine runs, in an actor that runs several at once."""
        self.arguments: Sequence[Any] | None = None
        """Those of the running task."""
        self._reporter: tuple[str, int, reporting.Source] | None = None
        self.console_tag = ContextVar("nbcluster_console", default="")
        """Where this thread prints instead, as the user is debugging it from there."""
        self.is_post_mortem = ContextVar("nbcluster_post_mortem", default=False)
        self.drop_failures: Callable[[set[str]], None] = lambda ids: None

    def current(self) -> tuple[m.TaskSpec, m.Run]:
        work = self.in_context.get() or self.latest
        assert work
        return work

    def tag(self) -> str:
        work = self.in_context.get() or self.latest
        return self.console_tag.get() or (work[0].tag if work else "")

    def origin(self, client_id: str) -> Origin:
        task_spec, run = self.current()
        return Origin(task_spec.tag, task_spec.origin, run.id)

    def reporter(self) -> reporting.Source:
        """All calls on an actor are one run, and each attempt at a task is another."""
        task_spec, run = self.current()
        known = self._reporter
        if known is None or known[:2] != (run.id, run.attempt):
            if task_spec.kind == "call":
                key, name = task_spec.actor, task_spec.name.rsplit(".", 1)[0]
            else:
                key, name = f"{run.id} {run.attempt}", reporting.label(task_spec.name, self.arguments or ())
            source = reporting.Source(f"{key} {os.getpid()}", name, task_spec.tag)
            known = self._reporter = run.id, run.attempt, source
        return known[2]

    def take_reports(self, tag: str, batch: Batch) -> None:
        self._send(m.Output(tag, reporting.KIND, reporting.encode(batch)))

    def clear_tracebacks(self, ids: set[str]) -> None:
        self.drop_failures(ids)


class WorkerClient(Client):
    def __init__(
        self, process: str, stream: socket.socket, node_store: m.Source, interrupts: Interrupts
    ) -> None:
        self.work = WorkerFrontend(self.send)
        super().__init__(process, self.work)
        self.node_store = node_store
        self.local_modules: Ref[Any] | None = None
        """Their source, which the work that it submits inherits."""
        self.clients_origin: p.Origin | None = None
        """The work that it submits inherits this too."""
        self.node_replies = Replies(f"{process}-n", self.send)
        """For what its node answers, also when there is no head."""
        self.sequential = True
        """The worker runs one task at a time, so nothing in it can go on while its main thread waits."""
        self.calls_on_loop: Callable[[], int] = lambda: int(self._is_only_work())
        """How many calls the running event loop has. 0 if the worker has work that is not on it."""
        self.on_taken: dict[str, Callable[[int], None]] = {}
        """By task, what hears how far the reader of its stream has got."""
        self.on_cool: Callable[[], None] = lambda: None
        self.on_interrupt: Callable[[m.Interrupt], None] = lambda message: None
        self.steering: dict[type, Callable[[Any], object]] = {}
        """What answers each of a notebook's queries at once, on the reader's thread."""
        self.slow_steering: dict[type, Callable[[Any], object]] = {p.Call: services.serve}
        """Likewise, each on a thread of its own."""
        self._stream, self._interrupts = stream, interrupts
        self._outbox: deque[m.Message] = deque()
        self._writing = threading.RLock()
        self._waits: dict[object, m.Blocked] = {}

    def listen(self) -> None:
        """Only once all that answers is in place, as a query may be waiting already."""
        threading.Thread(target=self._read, name="nbcluster-reader", daemon=True).start()

    def sources(self, with_data: bool) -> Ref[Any]:
        assert self.local_modules
        return self.local_modules

    def origin(self) -> p.Origin:
        assert self.clients_origin
        return self.clients_origin

    def way_to_head(self) -> store_server.WayToHead:
        assert self.node_store
        return store_server.find_head(self.node_store.path)

    def answer(self, message: m.Forward) -> None:
        query = steering.decode(message.query)
        if isinstance(query, p.GetStacks):
            stacks.write()  # Its node reads them from a file.
        elif serve := self.steering.get(type(query)):
            self._answer(message.id, serve, query)
        else:
            args = message.id, self.slow_steering[type(query)], query
            threading.Thread(target=self._answer, args=args, name="nbcluster-steering", daemon=True).start()

    def _answer(self, question: str, serve: Callable[[Any], object], query: object) -> None:
        try:
            answer = m.Answer(question, m.encode(serve(query)))
        except BaseException as error:  # Whatever happens, the notebook must not be left waiting.
            answer = m.Answer(question, error=f"The worker could not answer: {error!r}")
        self.send(answer)

    def _head_changed(self, is_there: bool) -> None:
        """What needs a head fails. Packing a cell's results must not, so the client is not lost."""
        self.replies.set_lost("" if is_there else _NO_HEAD)
        if is_there:
            self.holds.reopen()
        else:
            self.holds.settle_all(m.failure("ClusterLostError", _NO_HEAD))

    def send(self, message: m.Message) -> None:
        if self.ended:
            return
        self._outbox.append(message)
        if self._interrupts.running:
            with self._interrupts.shielded():
                self.flush()
        else:
            self.flush()

    def flush(self) -> None:
        outbox = self._outbox
        with self._writing:
            if not self.holds.dropped.empty():
                self.holds.release_dropped(outbox.append)
            if outbox:
                self._stream.sendall(pair.stream_frame([outbox.popleft() for _ in range(len(outbox))]))

    def _read(self) -> None:
        reader, loop, holds = pair.StreamReader(), Loop(), self.holds
        loop.watch(self._stream.fileno())
        flush_at = 0.0
        try:
            while True:
                if not flush_at and not holds.on_drop:
                    flush_at = time.monotonic() + _FLUSH_INTERVAL
                if loop.wait(bool, flush_at - time.monotonic() if flush_at else _LONG, 0):
                    data = self._stream.recv(pair.READ_SIZE)
                    if not data:
                        break
                    messages = reader.feed(data)
                    for message in messages:
                        if isinstance(message, m.Interrupt):
                            # First, as starting a thread can take a pending signal from the main one.
                            if message.how in ("ask", "abort"):
                                self.on_interrupt(message)
                            self._interrupts.request(message.id, aborts=message.how == "abort")
                        elif isinstance(message, m.Taken):
                            if hear := self.on_taken.get(message.id):
                                hear(message.count)
                        elif isinstance(message, m.Cool):
                            self.on_cool()
                        elif isinstance(message, m.Answer):
                            self.node_replies.deliver(message)
                        elif isinstance(message, m.HeadChanged):
                            self._head_changed(message.is_there)
                    self.receive(messages)
                if 0 < flush_at <= time.monotonic():
                    flush_at, holds.on_drop = 0.0, loop.wake
                    self.flush()
        except OSError:
            pass
        # The node has gone. The lifeline kills this process group too, even while a task holds the GIL.
        os.killpg(0, signal.SIGKILL)

    def _is_only_work(self) -> bool:
        return self.sequential and threading.current_thread() is threading.main_thread()

    def report_awaits(self) -> None:
        """It holds until any wait begins or ends, as the head then hears of that one instead."""
        from nbcluster.client import awaiting

        awaits = self.awaits.copy()
        ids = list({object_id for object_id, _ in awaits.values()})
        calls = self.calls_on_loop() if len(ids) <= _MOST_BLOCKED_IDS else 0
        if calls and awaiting.is_stuck(awaits, {timer for _, timer in awaits.values()}):
            self.send(m.Blocked(ids, 1, True, calls))

    @contextmanager
    def lending(self, ids: Sequence[str], count: int, forever: bool) -> Iterator[None]:
        """Tell the head what this worker waits for, so that it can lend its CPUs and find deadlocks."""
        if not ids:
            yield
            return
        stuck = forever and self._is_only_work()
        reported = list(ids[:_MOST_BLOCKED_IDS])
        key = object()
        try:
            with self._writing:
                self._waits[key] = m.Blocked(reported, max(0, count - len(ids) + len(reported)), stuck)
                self.send(self._waits[key])
            yield
        finally:
            with self._writing:
                self._waits.pop(key, None)
                # If another thread still waits, the worker is still blocked.
                self.send(next(iter(self._waits.values()), m.Blocked([])))
