"""One process's use of a cluster. Every method is safe to call from many threads."""

import glob
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from nbcluster.client import loading, reporting, shipping
from nbcluster.client.frontend import Frontend
from nbcluster.client.garbage import Sweeper
from nbcluster.client.prompts import Prompts
from nbcluster.client.refs import Holds, Ref, Slot
from nbcluster.client.streams import Stream
from nbcluster.client.unread import UnreadFailures
from nbcluster.errors import ClusterLostError
from nbcluster.process_state import folders
from nbcluster.process_state.caveats import Caveats
from nbcluster.process_state.encoding import State
from nbcluster.process_state.registry import settings
from nbcluster.protocol import messages as m
from nbcluster.protocol.keys import Keys
from nbcluster.protocol.peers import Origin
from nbcluster.protocol.steering import QUESTION
from nbcluster.protocol.views import Story
from nbcluster.transport.replies import Replies
from nbcluster.values import pickling
from nbcluster.values.pickling import Pickled
from nbcluster.values.runtime_env import RuntimeEnv

T = TypeVar("T")
MAX_QUEUED = 2_000_000
BACKUP_LIMIT = 10 * 10**9
EXPLAIN_AFTER = 2.0
LOG_RECORD = "log_record"
"""The kind of output that is for one of this process's logging handlers."""


class _Waiter:
    """Opens its gate when enough slots have settled, or one has failed."""

    __slots__ = ("gate", "missing", "stop_at_error")

    def __init__(self, missing: int, stop_at_error: bool) -> None:
        self.missing, self.stop_at_error = missing, stop_at_error
        self.gate = threading.Lock()
        self.gate.acquire()

    def __call__(self, slot: Slot) -> None:
        if self.missing > 0:
            self.missing = 0 if self.stop_at_error and slot.value and slot.value.error else self.missing - 1
            if not self.missing:
                self.gate.release()


def _show(method: Callable[..., None], *what: object) -> None:
    """A closed or broken standard output loses what is printed, and must not end the connection too."""
    with suppress(OSError, ValueError):
        method(*what)


class Client:
    """Subclasses give it a channel: ZeroMQ to the head, or a worker's socket pair to its node."""

    node_store: m.Source | None = None
    """In a worker, the store of its own node, through which all its large values pass."""

    def __init__(self, process: str, frontend: Frontend) -> None:
        self.id = process
        self.pid = os.getpid()
        self.frontend = frontend
        self.max_queued, self.backup_limit = MAX_QUEUED, BACKUP_LIMIT
        self.lost = ""
        """Why the cluster cannot be reached; empty while it can."""
        self.ended = False
        self.absence = ""
        """What to say of a head that is away and may come back; empty while it answers."""
        self.holds = Holds(self, UnreadFailures(lambda text: _show(self.frontend.notice, text)).failed)
        self.replies = Replies(process, self.send)
        self.prompts = Prompts(process, self.replies, lambda: self.frontend)
        self._numbers = itertools.count(1)
        self.installations = 0
        """How often this environment's packages have changed since the process joined the cluster."""
        self._awaiter: object = None
        """The one `await` that says why it waits, as thousands may wait together."""
        self.awaits: dict[object, tuple[str, object]] = {}
        """For each asyncio task that awaits a Ref, that Ref's id and the task's timer."""
        self._sweeper = Sweeper(lambda ids: self.frontend.clear_tracebacks(ids))
        self._sent_runtime_env: tuple[State, Ref[Any], tuple[int, int], Ref[Any]] | None = None
        self._caveats = Caveats(lambda text: _show(self.frontend.notice, text))

    @property
    def in_worker(self) -> bool:
        return self.node_store is not None

    @property
    def is_embedded(self) -> bool:
        """Whether the head is this machine's own, and ends along with the notebook."""
        return self.way_to_head()[1] is None

    def send(self, message: m.Message) -> None:
        raise NotImplementedError

    def sources(self, with_data: bool) -> Ref[Any]:
        """The local modules that work submitted now should have. `with_data` reads their globals too."""
        raise NotImplementedError

    def origin(self) -> Origin:
        """The folder and the installation that work submitted now should see."""
        raise NotImplementedError

    def way_to_head(self) -> tuple[str, Keys | None]:
        """The address and the keys by which a forked child can connect."""
        raise NotImplementedError

    def next_number(self) -> int:
        """It is higher than that in any id made so far."""
        return next(self._numbers)

    def answer(self, message: m.Forward) -> None:
        raise NotImplementedError

    def choose_files(self, patterns: tuple[str, ...]) -> tuple[str, ...]:
        """The user's patterns, for the notebook's folder. After `%cd`, they may be meant for a subfolder."""
        root, directory = self.origin().root, folders.directory()
        if not directory.startswith(f"{root}/") or not root:
            return patterns
        inside = directory[len(root) + 1 :]
        return tuple(
            f"{inside}/{each}"
            if os.path.lexists(each) or next(glob.iglob(each, recursive=True), "")
            else each
            for each in patterns
        )

    def digest_of_folder(self, patterns: tuple[str, ...] | None) -> bytes:
        """For a cell's task spec."""
        return b""

    def runtime_env(self, state: State | None = None) -> Ref[Any]:
        """For work that is submitted now. `state` has its settings, if those are not this process's now."""
        sources = self.sources(with_data=state is None)
        state, sent = state or settings.read(), self._sent_runtime_env
        counts = len(sys.modules), self.installations
        if sent and sent[0] is state and sent[1] is sources and sent[2] == counts:
            return sent[3]
        if not self.in_worker:
            self._caveats.tell(state)
        imported = list(sys.modules)
        pickled = pickling.dumps(RuntimeEnv(sources, state, " ".join(imported), m.encode(self.origin())))
        counts = len(imported), self.installations
        sent = self._sent_runtime_env = (
            state,
            sources,
            counts,
            self.put(pickled, "process state", is_code=True),
        )
        return sent[3]

    @contextmanager
    def lending(self, ids: Sequence[str], count: int, forever: bool) -> Iterator[None]:
        """Surrounds each wait for `count` of these Refs. A worker lends its CPUs meanwhile."""
        yield

    def wait_briefly(self, slot: Slot) -> None:
        """Called before a wait for one Ref. A channel may have a quicker way to hear of it."""

    def report_awaits(self) -> None:
        """Called now and then from an `await`. A worker says if all its work waits for Refs."""

    def receive(self, messages: Sequence[m.Message]) -> None:
        printed = False
        for message in messages:
            if printed and isinstance(message, m.Settled | m.Item):
                _show(self.frontend.flush)
                printed = False
            if isinstance(message, m.Settled):
                self.holds.settle(message.id, message.value)
            elif isinstance(message, m.Item):
                self.holds.add_item(message)
            elif isinstance(message, m.Output) and message.kind == LOG_RECORD:
                _show(self.frontend.log, message)
            elif isinstance(message, m.Output) and message.kind == reporting.KIND:
                _show(self._take_reports, message)
            elif isinstance(message, m.Output) and message.kind == QUESTION:
                self.prompts.offer(message)
            elif isinstance(message, m.Output):
                _show(self.frontend.output, message)
                printed = True
            elif isinstance(message, m.Answer):
                self.replies.deliver(message)
            elif isinstance(message, m.Forward):
                self.answer(message)
            elif isinstance(message, m.Notice):
                _show(self.frontend.notice, message.text)
            elif isinstance(message, m.KeptWorkerEnded):
                _show(self.frontend.kept_worker_ended, message)
            elif isinstance(message, m.InTheWay):
                self._sweeper.sweep_soon(message.ids)
            elif isinstance(message, m.Stop):
                raise ClusterLostError(message.reason)
        if printed:
            _show(self.frontend.flush)

    def _take_reports(self, output: m.Output) -> None:
        self.frontend.take_reports(output.tag, reporting.decode(output.text))

    def set_lost(self, reason: str, for_good: bool = False) -> None:
        self.lost, self.ended = reason, self.ended or for_good
        self.replies.set_lost(reason)
        if for_good:
            self.holds.settle_all(m.failure("ClusterLostError", reason))

    def disown(self) -> None:
        """In a forked child, where the channel's thread does not exist."""
        self.lost = "A forked process cannot use its parent's connection to the cluster."
        self.ended = True
        self.replies.set_lost(self.lost)

    def new_ref(self, name: str, value: m.Value | None = None) -> Ref[Any]:
        if self.lost:
            raise ClusterLostError(self.lost)
        return Ref(self, self.holds.make(f"{self.id}-{next(self._numbers)}", name, value))

    def define(self, make: Callable[[str], m.TaskSpec]) -> Ref[Any]:
        ref = self.new_ref("a task spec", m.Value())
        self.send(make(ref.id))
        return ref

    def submit(
        self,
        task_spec: Ref[Any],
        name: str,
        args: Pickled | m.Value,
        deps: tuple[str, ...] = (),
        users: bool = False,
    ) -> Ref[Any]:
        """With `users`, the Ref goes to the user, who is told if it fails and is dropped unread."""
        if len(self.holds.unsettled) >= self.max_queued:
            self._wait_for_room()
        value = args if isinstance(args, m.Value) else shipping.pack(self, args)
        ref = self.new_ref(name)
        ref._slot.unread = users
        self.send(m.Submit(ref._slot.id, task_spec._slot.id, value, deps))
        return ref

    def submit_stream(
        self, task_spec: Ref[Any], name: str, args: Pickled, deps: tuple[str, ...] = (), users: bool = False
    ) -> Stream[Any]:
        """Likewise, for a generator."""
        if self.lost:
            raise ClusterLostError(self.lost)
        value = shipping.pack(self, args)
        stream: Stream[Any] = Stream(self, self.holds.make_stream(f"{self.id}-{next(self._numbers)}", name))
        stream._slot.unread = users
        self.send(m.Submit(stream.id, task_spec.id, value, deps))
        return stream

    def _wait_for_room(self) -> None:
        began = time.monotonic()
        with (
            self.lending(list(itertools.islice(self.holds.unsettled.copy(), 1)), 1, False),
            self.frontend.waiting_line() as say,
        ):
            while len(self.holds.unsettled) >= self.max_queued * 0.99 and not self.lost:
                time.sleep(0.02)
                if time.monotonic() - began > EXPLAIN_AFTER:
                    say(f"Submitting waits, as {self.max_queued:,} tasks (max_queued) are unfinished.")

    def put(self, pickled: Pickled, name: str, is_code: bool = False) -> Ref[Any]:
        value = shipping.pack(self, pickled, is_code)
        ref = self.new_ref(name, value)
        self.send(m.Put(ref.id, value))
        return ref

    def ask(self, query: m.Query[T], timeout: float | None = None) -> T:
        """Raises LookupError with the head's words if there is no such subject."""
        return self.replies.ask(query)(timeout)

    def why(self, subject: str) -> Story:
        return self.ask(m.Why(subject))

    def wait(
        self,
        refs: Sequence[Ref[Any]],
        count: int,
        timeout: float | None,
        lend: bool = True,
        stop_at_error: bool = False,
    ) -> list[Ref[Any]]:
        """Those that have settled, once `count` have or the time is up."""
        open_slots = list({ref._slot: None for ref in refs if ref._slot.value is None})
        missing = len(open_slots) if count == len(refs) else count - (len(refs) - len(open_slots))
        if stop_at_error and any(ref._slot.value and ref._slot.value.error for ref in refs):
            missing = 0
        if missing > 0:
            if self.ended:
                for slot in open_slots:
                    slot.value = slot.value or m.failure("ClusterLostError", self.lost)
            else:
                self.wait_for_slots(open_slots, missing, timeout, lend, stop_at_error)
        return [ref for ref in refs if ref._slot.value is not None]

    def wait_for_slots(
        self, slots: list[Slot], count: int, timeout: float | None, lend: bool, stop_at_error: bool
    ) -> None:
        if timeout is not None and timeout <= 0:
            if self.holds.subscribe(slots, None):
                # The head answers in order, so after this what was ready is here.
                self.ask(m.Ping())
            return
        waiter = _Waiter(count, stop_at_error)
        try:
            self.holds.subscribe(slots, waiter)
            if self.in_worker and lend and waiter.missing:
                with self.lending([slot.id for slot in slots], count, timeout is None):
                    self._pass(waiter, slots, timeout, lend)
            elif not waiter.gate.acquire(timeout=0.5 if timeout is None else min(timeout, 0.5)):
                self._pass(waiter, slots, None if timeout is None else timeout - 0.5, lend)
        finally:
            if waiter.missing or count < len(slots) or stop_at_error:
                self.holds.unsubscribe(slots, waiter)

    def _pass(self, waiter: _Waiter, slots: list[Slot], timeout: float | None, explain: bool) -> None:
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        with self._explaining() as explain_wait:
            while not waiter.gate.acquire(timeout=max(0, min(1, deadline - time.monotonic()))):
                if self.lost:
                    raise ClusterLostError(self.lost)
                self.prompts.answer()
                if time.monotonic() >= deadline:
                    return
                if explain:
                    explain_wait(next((slot.id for slot in slots if slot.value is None), ""))

    @contextmanager
    def _explaining(self) -> Iterator[Callable[[str], None]]:
        """A function to call now and then during a wait. It shows a line while that work is stalled."""
        began, say = time.monotonic(), None

        def explain(subject: str) -> None:
            nonlocal say
            if not self.in_worker and time.monotonic() - began > EXPLAIN_AFTER:
                story = self.glance(subject)
                if story and (say or story.stalled):
                    say = say or stack.enter_context(self.frontend.waiting_line())
                    say(self.frontend.tell(story) if story.stalled else "")

        with ExitStack() as stack:
            yield explain

    def glance(self, subject: str) -> Story | None:
        """`why`, for decoration: None if the head is slow to answer."""
        try:
            return self.ask(m.Why(subject), timeout=0.5)
        except (TimeoutError, ClusterLostError):
            return None

    async def settled(self, ref: Ref[Any]) -> None:
        import asyncio

        loop, event, task = asyncio.get_running_loop(), asyncio.Event(), asyncio.current_task()

        def callback(slot: Slot) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(event.set)

        self.holds.subscribe([ref._slot], callback)
        try:
            with self.lending([ref.id], 1, False), self._explaining() as explain:
                while ref._slot.value is None and not self.ended:
                    if self.lost:
                        raise ClusterLostError(self.lost)
                    self._awaiter = self._awaiter or event
                    if self._awaiter is event:
                        self.prompts.answer()
                        explain(ref.id)
                        if task in self.awaits:
                            self.report_awaits()
                    timer = loop.call_later(1, event.set)
                    self.awaits[task] = ref.id, timer
                    try:
                        await event.wait()
                    finally:
                        timer.cancel()
                    event.clear()
        finally:
            self.awaits.pop(task, None)
            if self._awaiter is event:
                self._awaiter = None
            self.holds.unsubscribe([ref._slot], callback)

    def get(self, refs: Sequence[Ref[Any]], timeout: float | None) -> list[Any]:
        """Raises the error of the first Ref that has one, as soon as all before it are known to have none."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if len(refs) == 1 and (timeout is None or timeout > 0.1):
            slot = refs[0]._slot
            slot.unread = False
            if slot.value is None:
                self.wait_briefly(slot)
            if (value := slot.value) and not (value.segment or value.withheld):
                return [loading.load(self, value, slot.name)]
        needed = refs
        for ref in refs:
            ref._slot.unread = False
        while unsettled := [ref for ref in needed if ref._slot.value is None]:
            if len(unsettled) < len(needed):
                failed = (n for n, ref in enumerate(needed) if ref._slot.value and ref._slot.value.error)
                if (first := next(failed, None)) is not None:
                    refs, needed = [*needed[:first], needed[first]], needed[:first]
                    continue
            left = None if deadline is None else deadline - time.monotonic()
            if not self.wait(unsettled, len(unsettled), left, stop_at_error=len(needed) > 1):
                raise self.timeout_error(f"No result after {timeout:g} s.", unsettled[0].id)
        return loading.load_all(self, refs, deadline)

    def timeout_error(self, text: str, subject: str) -> TimeoutError:
        story = None if self.absence else self.glance(subject)
        return TimeoutError(f"{text} {self.frontend.tell(story) if story else self.absence}".strip())
