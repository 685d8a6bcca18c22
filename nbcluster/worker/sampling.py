"""Sampling a cell's main thread with pyinstrument, into a tree of bounded size.

It needs no privilege, and it sees calls that hold the GIL. Its `Profiler` keeps every sample, which an hour
of training has no room for, so the samples are taken from the `StackSampler` beneath that.
"""

import ast
import bisect
import functools
import itertools
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import TracebackType
from typing import NamedTuple

from pyinstrument import stack_sampler
from pyinstrument.frame_info import parse_frame_info

from nbcluster.api.own_frames import users_frames
from nbcluster.cells.profile import Call, Place

_INTERVAL = 0.005
"""Linux has a cheap clock for intervals of more than 4 ms."""
_MOST_CALLS = 50_000
_DEEPEST = 30
_DEEPEST_IN_A_LIBRARY = 5
_LEAST_SHARE = 0.003
_LONGEST_GAP = 0.1
_COMPILED = "<built-in>"
_LIBRARY = re.compile(r"^<(built-in|string|frozen .*)>$|/(site-packages|dist-packages|lib/python3[^/]*)/")
_SAMPLER = os.path.dirname(stack_sampler.__file__)
_MARK = "''.isprintable()"
_AWAITING, _NOT_SAMPLED = Place("(awaiting)"), Place("(not sampled)")


class _Frame(NamedTuple):
    name: str
    file: str
    first_line: int
    line: int


@functools.lru_cache(10_000)
def _parse(frame_info: str) -> _Frame:
    identifier, attributes = parse_frame_info(frame_info)
    name, file, first_line = identifier.split("\0")
    found = {each[0]: each[1:] for each in attributes}
    name = f"{found['c']}.{name}" if "c" in found else name
    return _Frame(name, file, int(first_line), int(found.get("l", 0)))


def with_marks(tree: ast.Module) -> ast.Module:
    """The cell, with a call that does nothing at the end of each statement.

    A sample is taken only at a call or a return. Without these, the time of `a @ b` would go to the next
    statement that calls something.
    """
    futures = [
        n for n, it in enumerate(tree.body) if isinstance(it, ast.ImportFrom) and it.module == "__future__"
    ]
    unmarked = futures[-1] if futures else 0  # Nothing may come before those.
    body = tree.body[:unmarked]
    for statement in tree.body[unmarked:-1]:
        mark = ast.parse(_MARK).body[0]
        for node in ast.walk(mark):
            ast.copy_location(node, statement)
        body += (statement, mark)
    return ast.Module(body + tree.body[-1:], [])


class Sampler:
    def __init__(self, tree: ast.Module, filename: str, code: str) -> None:
        self._filename = filename
        lines = code.split("\n")
        self._statements = {
            min(each.lineno for each in [statement, *getattr(statement, "decorator_list", ())]): Place(
                lines[statement.lineno - 1].strip(), filename, statement.lineno, is_statement=True
            )
            for statement in tree.body
        }
        """By the line on which each begins."""
        self._starts = list(self._statements)
        self._root, self._size = Call(), 0
        self._sampled_at = 0.0

    def start(self) -> None:
        sampler = stack_sampler.get_stack_sampler()
        sampler.has_warned_about_timing_overhead = True  # Its advice is about options that a cell lacks.
        self._sampled_at = time.perf_counter()
        sampler.subscribe(self._take, desired_interval=_INTERVAL, use_async_context=False)

    def stop(self, error: BaseException | None) -> Call:
        """`error` is what ended the cell. A cell that is killed is stopped from another thread."""
        gap = time.perf_counter() - self._sampled_at
        sys.setprofile(None)
        sampler = stack_sampler.get_stack_sampler()
        for each in list(sampler.subscribers):  # The cell may have left a profiler of its own running.
            sampler.unsubscribe(each.target)
        is_killed = threading.current_thread() is not threading.main_thread()
        if error and (_cut_off_the_sampler(error.__traceback__) or is_killed):
            # A long C call has not returned, or an interrupt that waited for it was raised in its sample.
            self._add(self._places(_frames_of(error.__traceback__)), gap)
        elif gap > _LONGEST_GAP:  # Another profiler took over, or the cell caught such an interrupt.
            self._add([_NOT_SAMPLED], gap)
        calls = Call()
        calls.add(self._root, 1)
        calls.drop_shorter_than(calls.seconds * _LEAST_SHARE)
        return calls

    def _take(self, stack: list[str], seconds: float, async_state: object) -> None:
        frames = list(map(_parse, stack[1:]))  # The first stands for the thread.
        places = self._places(frames)
        if not places and any(each.file.endswith("asyncio/base_events.py") for each in frames):
            places = [_AWAITING]
        now = time.perf_counter()
        self._add(places, now - self._sampled_at)
        self._sampled_at = now

    def _places(self, frames: list[_Frame]) -> list[Place]:
        compiled = frames.pop() if frames and frames[-1].file == _COMPILED else None
        kept = list(users_frames(frames))
        if compiled and kept and kept[-1] is frames[-1] and compiled.name != "str.isprintable":
            kept.append(compiled)
        distinct = (place for place, _ in itertools.groupby(map(self._place, kept)))  # Recursion is one bar.
        runs = [list(run) for _, run in itertools.groupby(distinct, lambda place: place.is_library)]
        places: list[Place] = []
        for run in runs:
            # A library that calls the user's code back is shown only by the function that was called.
            most = _DEEPEST_IN_A_LIBRARY if run is runs[-1] else 1
            places += run[:most] if run[0].is_library else run
        return places[:_DEEPEST]

    def _place(self, frame: _Frame) -> Place:
        if frame.file == self._filename and frame.name == "<module>" and self._starts:
            return self._statements[self._starts[max(0, bisect.bisect(self._starts, frame.line) - 1)]]
        file = "" if frame.file == _COMPILED else frame.file
        return Place(frame.name, file, frame.first_line, is_library=bool(_LIBRARY.search(frame.file)))

    def _add(self, places: Iterable[Place], seconds: float) -> None:
        call = self._root
        call.seconds += seconds
        for place in places:
            if place not in call.callees:
                if self._size >= _MOST_CALLS:
                    return
                self._size += 1
                call.callees[place] = Call()
            call = call.callees[place]
            call.seconds += seconds


def _frames_of(tb: TracebackType | None) -> list[_Frame]:
    return [
        _Frame(frame.f_code.co_name, frame.f_code.co_filename, frame.f_code.co_firstlineno, line)
        for frame, line in traceback.walk_tb(tb)
    ]


def _cut_off_the_sampler(tb: TracebackType | None) -> bool:
    """Whether the traceback went on into pyinstrument. It no longer does."""
    while tb and (step := tb.tb_next):
        if step.tb_frame is tb.tb_frame and step.tb_next and _is_sampler(step.tb_next):
            step = step.tb_next  # pyinstrument adds the frame that it was sampling once more.
        if _is_sampler(step):
            tb.tb_next = None
            return True
        tb = step
    return False


def _is_sampler(tb: TracebackType) -> bool:
    return tb.tb_frame.f_code.co_filename.startswith(_SAMPLER)
