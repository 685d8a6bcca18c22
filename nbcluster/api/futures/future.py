"""A `concurrent.futures.Future` for a call that is, or will be, a Ref."""

import concurrent.futures
import threading
import time
from typing import Any, Protocol, TypeVar

from nbcluster.client.client import Client
from nbcluster.client.refs import Ref, value_of
from nbcluster.errors import ClusterLostError
from nbcluster.protocol import messages as m
from nbcluster.protocol.states import Status

T = TypeVar("T")
_LONG_ENOUGH_TO_EXPLAIN = 10.0


class Queue(Protocol):
    """The executor, in which a call waits for room."""

    def _withdraw(self, future: "Future[Any]") -> bool:
        """False if it has left already."""

    def _ahead(self) -> list[Ref[Any]]:
        """What must settle to make room."""


class Future(concurrent.futures.Future[T]):
    """Only the head knows whether a task has started, so `running` and `cancel` ask it."""

    def __init__(self, client: Client, call: Any, queue: Queue) -> None:
        super().__init__()
        self._client = client
        self._queue: Queue | None = queue
        self._call = call
        self._ref: Ref[T] | None = None
        self._has_left_queue = threading.Event()

    def _is_waiting(self, ref: Ref[Any]) -> bool:
        try:
            return not ref.done() and self._client.why(ref.id).state is Status.WAITING
        except ClusterLostError:
            return False

    def running(self) -> bool:
        ref = self._ref
        return ref is not None and not self.done() and not self._is_waiting(ref) and not _is_cancelled(ref)

    def cancel(self) -> bool:
        if (queue := self._queue) and queue._withdraw(self):
            self._end_unsent(None)
        elif (ref := self._ref) and not self.done():
            while not ref.done():
                self._client.send(m.Cancel(ref.id, "unless running"))
                if not self._is_waiting(ref):
                    break
                time.sleep(0.005)  # It was sent ahead to a worker, which will soon start it or give it back.
            if not _is_cancelled(ref):
                return False
        return super().cancel()

    def _lend_until_settled(self, timeout: float | None) -> float | None:
        """Returns what is left of the timeout."""
        deadline = None if timeout is None else time.monotonic() + timeout

        def left() -> float | None:
            return None if deadline is None else max(0, deadline - time.monotonic())

        def at_most(seconds: float) -> float:
            return seconds if deadline is None else min(seconds, max(0, deadline - time.monotonic()))

        while (queue := self._queue) and left() != 0:
            with self._client.lending([""], 1, False):
                if self._has_left_queue.wait(at_most(1)):
                    break
            if (ahead := queue._ahead()) and self._queue:
                self._client.wait(ahead, 1, at_most(_LONG_ENOUGH_TO_EXPLAIN))
        if ref := self._ref:
            self._client.wait([ref], 1, left())
        return left()

    def _leave_queue(self) -> None:
        self._queue = None
        self._has_left_queue.set()

    def result(self, timeout: float | None = None) -> T:
        return super().result(self._lend_until_settled(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._lend_until_settled(timeout))

    def _end_unsent(self, error: BaseException | None) -> None:
        """With no error, it is cancelled."""
        self._call = None
        self._leave_queue()  # First, as a callback may ask for the result.
        if error is None:
            super().cancel()
        if self.set_running_or_notify_cancel():
            self.set_exception(error)

    def _finish(self) -> None:
        ref, self._call = self._ref, None
        assert ref
        if _is_cancelled(ref):
            super().cancel()
        if self.set_running_or_notify_cancel():
            try:
                result = ref.result()
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(result)
        self._ref = None


def _is_cancelled(ref: Ref[Any]) -> bool:
    value = value_of(ref)
    return value is not None and value.error == m.CANCELLED
