"""Functions that a process offers to the work that it submits, which calls them as if they were there."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nbcluster.client import refs
from nbcluster.errors import ClusterError
from nbcluster.protocol import peers
from nbcluster.values import layout, pickling

_numbers = itertools.count()
_offered: dict[int, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Service:
    """Arguments and results must be small, and hold no Refs."""

    process: str
    number: int

    def __call__(self, /, *args: Any) -> Any:
        query = peers.Call(self.number, layout.inline(pickling.dumps(args, "An argument", "args")))
        try:
            answer = refs.current[0].replies.ask_peer(self.process, query)(None)
        except LookupError as error:
            raise ClusterError(f"The process that started this work cannot be asked: {error}") from None
        result, raised = pickling.loads(layout.from_inline(answer))
        if raised is not None:
            raise raised
        return result


@contextmanager
def offering(process: str, function: Callable[..., Any]) -> Iterator[Service]:
    """Each call comes on a thread of its own."""
    number = next(_numbers)
    _offered[number] = function
    try:
        yield Service(process, number)
    finally:
        del _offered[number]


def serve(call: peers.Call) -> bytes:
    try:
        if (function := _offered.get(call.service)) is None:
            raise ClusterError("The process that started this work no longer answers it.")
        outcome = pickling.dumps((function(*pickling.loads(layout.from_inline(call.arguments))), None))
    except Exception as error:
        outcome = pickling.dumps((None, error))
    return layout.inline(outcome)
