"""Telling the node where this worker's threads are.

Both ways write to a file that the node reads. Asked in a message, a thread of ours looks at the frames. That
needs the GIL, so the node falls back on a signal, at which `faulthandler` writes them without it.
"""

import contextlib
import faulthandler
import linecache
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import msgspec

from nbcluster.protocol.stacks import ANSWER_MARK, DUMP_SIGNAL, MAIN_THREAD, Frame, Thread

_MOST_THREADS = 200
_file = -1


def write_to(file: int) -> None:
    """Call it before the thread that reads the node's messages starts, as a question may be waiting."""
    global _file
    _file = file
    os.set_inheritable(file, False)


def listen() -> None:
    """Call it on the main thread, once that other thread has started."""
    faulthandler.register(DUMP_SIGNAL, _file, all_threads=True)
    # That leaves only the reading thread to take the signal, which would cut short a system call of the work.
    signal.pthread_sigmask(signal.SIG_BLOCK, {DUMP_SIGNAL})
    os.register_at_fork(after_in_child=_stop_listening)
    with contextlib.suppress(OSError):
        os.write(_file, b"\n")  # The node sends no signal until the file has had something in it.


def _stop_listening() -> None:
    faulthandler.unregister(DUMP_SIGNAL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {DUMP_SIGNAL})


def write() -> None:
    """On the thread that reads the node's messages, so it opens no file and runs no code of the user's."""
    try:
        os.write(_file, ANSWER_MARK + msgspec.json.encode(_threads()) + b"\n")
    except Exception:  # The disk may be full. The node says that there was no answer, and the work goes on.
        return


def _threads() -> list[Thread]:
    names = {each.ident: each.name for each in threading.enumerate()}
    names[threading.main_thread().ident] = MAIN_THREAD
    threads, tasks = [], []
    for ident, innermost in sys._current_frames().items():
        if ident != threading.get_ident():
            frames = list(_callers(innermost))[::-1]
            threads.append(Thread(_printable(names.get(ident, "")), tuple(map(_describe, frames))))
            tasks += [task for loop in _event_loops(frames) for task in _suspended_tasks(loop)]
    threads.sort(key=lambda each: each.name != MAIN_THREAD)
    return (threads + tasks)[:_MOST_THREADS]


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _event_loops(frames: list[FrameType]) -> Iterator[Any]:
    for frame in frames:
        if frame.f_code.co_name == "run_forever" and frame.f_globals.get("__name__") == "asyncio.base_events":
            yield frame.f_locals["self"]


def _suspended_tasks(loop: Any) -> Iterator[Thread]:
    """A coroutine that awaits something is on no thread's stack."""
    for task in sys.modules["asyncio"].all_tasks(loop):
        coroutine, frames = task.get_coro(), []
        while (frame := getattr(coroutine, "cr_frame", None)) and not coroutine.cr_running:
            frames.append(_describe(frame))
            coroutine = coroutine.cr_await
        if frames:
            yield Thread(_printable(task.get_name()), tuple(frames), is_task=True)


def _describe(frame: FrameType) -> Frame:
    """With its code if that is in memory, as it is for cells and local modules."""
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    cached: Any = linecache.cache.get(file, ())
    lines = cached[2] if len(cached) > 2 else []
    code = lines[line - 1].strip() if 0 < line <= len(lines) else ""
    return Frame(_printable(file), line, _printable(frame.f_code.co_name), _printable(code))


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
