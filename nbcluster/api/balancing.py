"""One `map` of an actor pool: which actor gets the next call, and what becomes of a dead one's."""

import math
import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbcluster.api import calls
from nbcluster.api.actors import ActorMethod
from nbcluster.client import shipping
from nbcluster.client.client import Client
from nbcluster.client.refs import Ref, cancel_all, mark_read, value_of, when_settled
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import a_kind, plural

Outcome = tuple[int, list[Any], Exception | None]
"""A call's number, a result for each of its items, and the error that stands in their places if it failed."""
_DEATHS = ("ActorDiedError", m.ACTOR_ENDED, m.ACTOR_NOT_MADE)
_LIMITS = ("MemoryLimitError", "TimeLimitError")
"""These end the actor too, but are the call's own fault."""
_SLACK = 0.005
_LONG_CALL = 1.0
_DEEPEST = 64
_BRIEF = 0.2


@dataclass(eq=False)
class _Call:
    number: int
    arguments: Sequence[Any]
    packed: tuple[m.Value, tuple[str, ...], list[Any]] | None = None
    """With its inputs and what it holds. A second attempt must not see what the caller has changed since."""
    sent_at: float = 0.0
    deaths: int = 0


@dataclass(eq=False)
class _Member:
    method: ActorMethod
    calls: dict[Ref[Any], _Call] = field(default_factory=dict)
    """In the order sent."""
    probe: Ref[Any] | None = None
    """Until it answers this, it may be starting, restarting, busy or dead, and is given nothing."""
    depth: int = 1
    quickest: float = math.inf
    """The fewest seconds from a call to its result."""
    pace: float = 0.0
    """Seconds from one result to the next, while it has calls."""
    answered_at: float = 0.0

    def note_answer(self, call: _Call, now: float) -> None:
        """It is sent enough ahead to cover a round trip. A long call is not worth queueing behind."""
        self.quickest = min(self.quickest, now - call.sent_at)
        gap = max(1e-6, now - max(self.answered_at, call.sent_at))
        self.pace, self.answered_at = (3 * (self.pace or gap) + gap) / 4, now
        ahead = 0 if self.pace > _LONG_CALL else math.ceil((self.quickest + _SLACK) / self.pace)
        self.depth = min(_DEEPEST, 1 + ahead)


class Balancer:
    def __init__(
        self,
        client: Client,
        methods: list[ActorMethod],
        arguments: Iterator[Sequence[Any]],
        kwargs: dict[str, Any],
        is_batched: bool,
        ahead: int | None,
        concurrency: int,
        retries: int,
        on_loss: Callable[[Ref[Any]], None],
    ) -> None:
        """`on_loss` hears of each actor that has ended for good, but the last."""
        self._on_loss = on_loss
        self._client, self._kwargs, self._is_batched = client, kwargs, is_batched
        self._ahead, self._concurrency, self._retries = ahead or math.inf, concurrency, retries
        self._name = methods[0]._name
        self._members = list(map(_Member, methods))
        self._arguments: Iterator[Sequence[Any]] | None = arguments
        self._failure: Exception | None = None
        """Why no more items are taken. It comes after the results of those before."""
        self.sizes: list[int] = []
        """How many items each call so far has."""
        self._again: deque[_Call] = deque()
        self._suspects: deque[_Call] = deque()
        """Those that were running when their actors died."""
        self.finished: dict[int, Outcome] = {}
        """Those that have yet to be yielded."""
        self._yielded = 0
        self._settled: queue.SimpleQueue[tuple[_Member, Ref[Any], float]] = queue.SimpleQueue()

    def run(self, ordered: bool) -> Generator[Outcome, None, None]:
        try:
            for member in self._members:
                self._probe(member)
            while self._arguments is not None or self._yielded < len(self.sizes):
                while not self._settled.empty():
                    self._take(*self._settled.get())
                has_sent = self._send_next()
                number = self._yielded if ordered else next(iter(self.finished), -1)
                if number in self.finished:
                    self._yielded += 1
                    yield self.finished.pop(number)
                elif not has_sent and (self._arguments is not None or self._yielded < len(self.sizes)):
                    self._wait()
        finally:
            cancel_all(self._client, self._awaited())
        if self._failure:
            raise self._failure

    def _awaited(self) -> list[Ref[Any]]:
        return [ref for member in self._members for ref in (*member.calls, member.probe) if ref]

    def _watch(self, member: _Member, ref: Ref[Any]) -> Ref[Any]:
        settled = self._settled
        when_settled(ref, lambda: settled.put((member, ref, time.monotonic())))
        return ref

    def _probe(self, member: _Member) -> None:
        """Call a method that every object has, which is answered once the actor is ready."""
        actor, label = member.method._actor, member.method._label
        ref = ActorMethod(actor, label, "__sizeof__", "", options={"name": f"{label}.ready"}).remote()
        mark_read(ref)
        member.probe = self._watch(member, ref)

    def _send_next(self) -> bool:
        """To the least busy actor, if one has room. One at a time, as an item may be long in coming."""
        extra = self._concurrency - 1
        free = [it for it in self._members if not it.probe and len(it.calls) < it.depth + extra]
        call = self._choose_call() if free else None
        if call is None:
            return False
        member = min(free, key=lambda it: (len(it.calls), it.answered_at))
        client, call.sent_at = self._client, time.monotonic()
        try:
            if call.packed is None:
                pickled, deps = calls.arguments(self._name, call.arguments, self._kwargs)
                call.packed, call.arguments = (shipping.pack(client, pickled), deps, pickled.refs), ()
        except Exception as error:
            self._finish(call, error)
        else:
            ref = client.submit(member.method._task_spec(client), self._name, *call.packed[:2])
            member.calls[self._watch(member, ref)] = call
        return True

    def _choose_call(self) -> _Call | None:
        """One that may have killed an actor goes last, so that it cannot cost the others their results.

        That is unless results are taken as they come, when there may be no last.
        """
        if self._again:
            return self._again.popleft()
        call = None if self._suspects and self._ahead < math.inf else self._next_call()
        return call or (self._suspects.popleft() if self._suspects else None)

    def _next_call(self) -> _Call | None:
        if self._arguments is None or len(self.sizes) - self._yielded >= self._ahead:
            return None
        try:
            arguments = next(self._arguments)
        except Exception as error:
            self._arguments, self._failure = None, None if isinstance(error, StopIteration) else error
            return None
        self.sizes.append(len(arguments[0]) if self._is_batched else 1)
        return _Call(len(self.sizes) - 1, arguments)

    def _wait(self) -> None:
        try:
            self._take(*self._settled.get(timeout=_BRIEF))
        except queue.Empty:
            # By now a full wait, which explains itself and lends CPUs, is worth its cost.
            self._client.wait(self._awaited(), 1, None)

    def _take(self, member: _Member, ref: Ref[Any], now: float) -> None:
        value = value_of(ref)
        assert value
        if ref is member.probe:
            member.probe = None
            if value.error:
                self._lose(member, ref)
            return
        if (call := member.calls.pop(ref, None)) is None:
            return  # It was taken away from a dead actor.
        if value.error in _DEATHS or value.error in _LIMITS:
            self._take_all_from(member)
        else:
            member.note_answer(call, now)
        call.deaths += value.error in _DEATHS
        if value.error in _DEATHS and call.deaths <= self._retries:
            return self._suspects.append(call)
        try:
            result = ref.result()
            self.finished[call.number] = call.number, self._unbatched(call, result), None
        except Exception as error:
            self._finish(call, error)

    def _finish(self, call: _Call, error: Exception) -> None:
        self.finished[call.number] = call.number, [error] * self.sizes[call.number], error

    def _unbatched(self, call: _Call, result: Any) -> list[Any]:
        if not self._is_batched:
            return [result]
        size = self.sizes[call.number]
        is_list = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | set | tuple)
        results = list(result) if is_list and not hasattr(result, "columns") else None
        if results is None or len(results) != size:
            given = a_kind(result) if results is None else plural(len(results), "result")
            raise ValueError(
                f"{self._name} took a batch of {plural(size, 'item')}, and returned {given}. With "
                "batch_size=, it must return a list or an array with one result for each item."
            )
        return results

    def _take_all_from(self, member: _Member) -> None:
        """Its process has ended. Only the first of its calls was running, and the rest are not to blame."""
        cancel_all(self._client, list(member.calls))
        self._again.extendleft(reversed(member.calls.values()))
        member.calls.clear()
        member.depth = 1
        self._probe(member)

    def _lose(self, member: _Member, probe: Ref[Any]) -> None:
        self._members.remove(member)
        try:
            probe.result()
        except Exception as error:
            if self._members:
                self._on_loss(member.method._actor)
                left = plural(len(self._members), "actor")
                return self._client.frontend.notice(f"{error} The pool goes on with {left}.")
            for call in (*self._again, *self._suspects):
                self._finish(call, error)
            if self._arguments is not None:
                self._arguments, self._failure = None, error
