"""Telling whether an event loop can go on only once a Ref settles, which is what finds its deadlocks.

asyncio has no public way to ask what a task waits for. Where a private name is missing, the answer is no.
"""

import asyncio
from collections.abc import Collection
from typing import Any

_JOINING = {("asyncio.tasks", "_wait"), ("asyncio.tasks", "_wait_for_one"), ("asyncio.taskgroups", "_aexit")}
_JOINING |= {("asyncio.taskgroups", "__aexit__")}
"""Where a task is while it waits for others in `wait`, `as_completed` or a `TaskGroup`."""


def is_stuck(awaiters: Collection[object], own_timers: Collection[object]) -> bool:
    """`awaiters` are the running loop's tasks that await Refs, and `own_timers` are theirs."""
    timers = getattr(asyncio.get_running_loop(), "_scheduled", None)
    if timers is None or any(not timer.cancelled() and timer not in own_timers for timer in timers):
        return False
    return all(task in awaiters or _waits_for_tasks(task) for task in asyncio.all_tasks())


def _waits_for_tasks(task: "asyncio.Task[Any]") -> bool:
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is None:
        return False
    if all(isinstance(each, asyncio.Task) for each in getattr(awaited, "_children", [awaited])):
        return True
    coroutine: Any = task.get_coro()
    while hasattr(getattr(coroutine, "cr_await", None), "cr_frame"):
        coroutine = coroutine.cr_await
    frame = getattr(coroutine, "cr_frame", None)
    return frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _JOINING
