"""`Executor.map` with a `chunksize`. An error still comes in its place, after the results before it."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from nbcluster.api import calls

_EARLIER = "_nbcluster_earlier_results"


class Chunked:
    """The calls' arguments come one after another, so that a Ref among them arrives as its value."""

    def __init__(self, function: Callable[..., Any], arguments_each: int) -> None:
        self.__name__ = calls.name_of(function)
        self._function, self._width = function, arguments_each

    def __call__(self, *arguments: Any) -> list[Any]:
        done: list[Any] = []
        try:
            for start in range(0, len(arguments), self._width):
                done.append(self._function(*arguments[start : start + self._width]))
        except Exception as error:
            vars(error)[_EARLIER] = done
            raise
        return done


def results(futures: list[Future[list[Any]]], timeout: float | None) -> Iterator[Any]:
    return _results(deque(futures), None if timeout is None else time.monotonic() + timeout)


def _results(left: deque[Future[list[Any]]], deadline: float | None) -> Iterator[Any]:
    try:
        while left:
            error = left[0].exception(None if deadline is None else deadline - time.monotonic())
            if error is not None:
                yield from vars(error).pop(_EARLIER, ())
            yield from left.popleft().result()
    finally:
        for future in reversed(left):
            future.cancel()
