"""Letting go of what work waits for, where only garbage or an old traceback holds its handle or stream."""

import contextlib
import gc
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import FrameType, ModuleType, TracebackType
from typing import Any

from nbcluster.client.refs import Ref

_MOST_LOOKED_AT = 200_000
_REST_PER_SECOND_OF_WORK = 20


class Sweeper:
    """It has its own thread, as finalizers may use the cluster, and takes little of the process's time."""

    def __init__(self, clear_tracebacks: Callable[[set[str]], None]) -> None:
        self._clear_tracebacks = clear_tracebacks
        self._free_at = 0.0

    def sweep_soon(self, ids: list[str]) -> None:
        """The head asks again for as long as the work waits."""
        if time.monotonic() >= self._free_at:
            self._free_at = float("inf")
            threading.Thread(target=self._sweep, args=(ids,), name="nbcluster-sweeper", daemon=True).start()

    def _sweep(self, ids: list[str]) -> None:
        began = time.thread_time()
        try:
            self._clear_tracebacks(set(ids))
            gc.collect()
        finally:
            self._free_at = time.monotonic() + _REST_PER_SECOND_OF_WORK * (time.thread_time() - began)


def held_by(roots: Iterable[Any], ids: set[str], besides: BaseException | None = None) -> set[str]:
    """Those of the ids whose Refs these objects lead to, other than through globals, classes or frames."""
    todo, seen, found = deque(roots), set(map(id, _chain(besides))), set()
    while todo:
        value = todo.popleft()
        kind = type(value)
        if issubclass(kind, Ref):
            found.add(value.id)
        elif id(value) not in seen and not issubclass(kind, (type, ModuleType, FrameType)):
            seen.add(id(value))
            if not (kind is dict and "__builtins__" in value):
                room = max(0, _MOST_LOOKED_AT - len(seen) - len(todo))
                todo += islice(filter(gc.is_tracked, gc.get_referents(value)), room)
    return found & ids


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    todo: list[BaseException | None] = [error]
    seen = set()
    while todo:
        if (each := todo.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            todo += each.__cause__, each.__context__


def _function_frames(tb: TracebackType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(tb) if frame.f_locals is not frame.f_globals]


def held_by_error(error: BaseException, ids: set[str]) -> set[str]:
    frames = (frame for each in _chain(error) for frame in _function_frames(each.__traceback__))
    return held_by([error, *(value for frame in frames for value in frame.f_locals.values())], ids)


def clear_error(error: BaseException, ids: set[str]) -> None:
    """Empty the frames that hold any of these. The others stay whole, for a debugger."""
    for each in _chain(error):
        if isinstance(each, AttributeError) and held_by([each.obj], ids):
            each.obj = None
        for frame in _function_frames(each.__traceback__):
            if held_by(list(frame.f_locals.values()), ids):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
                    frame.f_locals  # noqa: B018 (before Python 3.13 it is a copy, which this refreshes)
        _cut_traceback(each, ids)


def _cut_traceback(error: BaseException, ids: set[str]) -> None:
    """An emptied frame still has its function's closure, and the frames after it still have it."""
    before, tb = None, error.__traceback__
    while tb and not held_by(gc.get_referents(tb.tb_frame), ids):
        before, tb = tb, tb.tb_next
    if before:
        before.tb_next = None
    else:
        error.__traceback__ = None
