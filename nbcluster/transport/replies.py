"""Matching answers to the questions that threads have sent."""

import itertools
import queue
from collections.abc import Callable
from typing import TypeVar, cast

from nbcluster.errors import ClusterLostError
from nbcluster.protocol import messages as m

T = TypeVar("T")


class Replies:
    def __init__(self, process: str, send: Callable[[m.Message], None]) -> None:
        self._process = process
        self._send = send
        self._numbers = itertools.count()
        self._open: dict[str, queue.SimpleQueue[m.Answer | str]] = {}
        self._lost = ""

    def request(self, make: Callable[[str], m.Message]) -> Callable[[float | None], bytes]:
        """Send a message made with a new id. The function returned waits for its answer."""
        question = f"{self._process}-q{next(self._numbers)}"
        box = self._open[question] = queue.SimpleQueue()
        if self._lost:
            box.put(self._lost)
        else:
            self._send(make(question))

        def wait(timeout: float | None) -> bytes:
            try:
                answer = box.get(timeout=timeout)
            except queue.Empty:
                raise TimeoutError("it did not answer") from None
            finally:
                self._open.pop(question, None)
            if isinstance(answer, str):
                raise ClusterLostError(answer)
            if answer.error:
                raise LookupError(answer.error)
            return answer.data

        return wait

    def ask(self, query: m.Query[T]) -> Callable[[float | None], T]:
        """Send a query. The function returned waits for its answer, so that several can be under way."""
        wait = self.request(lambda id: m.Ask(id, cast(m.AnyQuery, query)))
        return lambda timeout: query.decode_answer(wait(timeout))

    def ask_peer(self, to: str, query: m.Query[T]) -> Callable[[float | None], T]:
        """Likewise, for one of the queries in `protocol.peers`."""
        wait = self.request(lambda id: m.Forward(id, to, m.encode(query)))
        return lambda timeout: query.decode_answer(wait(timeout))

    def deliver(self, answer: m.Answer) -> None:
        if box := self._open.pop(answer.id, None):
            box.put(answer)

    def set_lost(self, reason: str) -> None:
        """Fail every question until this is called again with no reason."""
        self._lost = reason
        for box in list(self._open.values()) if reason else ():
            box.put(reason)
