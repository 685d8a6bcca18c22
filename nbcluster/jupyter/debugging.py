"""`%debug` and `%pdb on` for a remote error: the debugger opens in the worker that has its frames."""

import contextlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Any

import msgspec
from msgspec.structs import replace

from nbcluster.api import calls, session
from nbcluster.client.client import Client
from nbcluster.errors import ClusterError, ClusterLostError
from nbcluster.protocol import messages as m
from nbcluster.protocol import steering
from nbcluster.values import exceptions
from nbcluster.values.exceptions import Whereabouts

_WHY_GONE = (
    "A worker keeps them for 10 minutes, and gives them up when it ends, or when other work needs its GPU, "
    "its memory or an actor that they hold."
)


def install(shell: Any) -> None:
    usual = shell.debugger

    def debugger(force: bool = False) -> None:
        error = getattr(sys, "last_value", None)
        if error is None or not (force or shell.call_pdb):
            return usual(force)  # type: ignore[no-any-return]
        steps = list(exceptions.steps_of(sys.last_traceback))
        if not steps:
            print(f"The last error, a {type(error).__name__}, has no frames of your code to debug.")
        elif exceptions.is_stand_in(steps[-1].tb_frame):
            _debug(shell, steps)
        else:
            shell.InteractiveTB.tb = sys.last_traceback  # Else it has the last one that it has drawn.
            usual(force)

    shell.debugger = debugger


def _debug(shell: Any, steps: list[TracebackType]) -> None:
    """Start in the process that raised the error. `up` leads on to each that passed it on."""
    steps = list(exceptions.steps_of(exceptions.users_frames(steps[0])))
    parts = [(where, list(part)) for where, part in itertools.groupby(steps, _process_of)]
    while parts:
        where, part = parts.pop()
        if not exceptions.is_stand_in(part[0].tb_frame):
            return _debug_here(shell, part)
        client = session.active.client if session.active else None
        ending = _debug_there(client, where, has_callers=bool(parts)) if client and where else "gone"
        if ending == "gone":
            print(f"The frames of {where.name if where else 'that error'} are gone. {_WHY_GONE}")
            return _offer_to_repeat(client, where) if client and where else None
        if ending == "done":
            return


def _process_of(step: TracebackType) -> Whereabouts | None:
    return exceptions.whereabouts_of(step.tb_frame)


def _debug_here(shell: Any, steps: list[TracebackType]) -> None:
    debugger = shell.InteractiveTB.debugger_cls()
    debugger.reset()
    debugger.botframe = steps[0].tb_frame
    debugger.interaction(None, exceptions.joined(steps))


def _debug_there(client: Client, where: Whereabouts, has_callers: bool) -> steering.DebugEnding:
    if where.failure is None:
        return "gone"
    if refusal := client.frontend.refusal(client.frontend.origin(client.id).tag, is_secret=False):
        raise refusal
    query = steering.Debug(where.failure, client.frontend.console(client.id), has_callers)
    waiter = ThreadPoolExecutor(1, "nbcluster-debug")
    ending = waiter.submit(client.replies.ask_peer(where.worker, query), None)
    waiter.shutdown(wait=False)
    try:
        while not ending.done():
            client.prompts.answer(where.worker, patience=0.05)
        return ending.result()
    except KeyboardInterrupt:
        client.replies.ask_peer(where.worker, steering.StopDebugging(where.failure))
        with contextlib.suppress(Exception):
            ending.result(timeout=2)
        return "done"
    except ClusterLostError:
        return "gone"
    except LookupError as error:
        if str(error) != m.PEER_GONE:
            raise ClusterError(str(error)) from None
        return "gone"


def _offer_to_repeat(client: Client, where: Whereabouts) -> None:
    if not (where.recipe and client.holds.has_all(where.needs)):
        again = "Run the cell again" if where.kind == "cell" else "If it is safe to repeat, call it again"
        return print(f"{again}, after `%pdb on` or with a breakpoint() in it.")
    if input(f"Run {where.name} again under the debugger? [y/N] ").strip().lower() not in ("y", "yes"):
        return
    from nbcluster.worker import repeating

    task_spec, _ = msgspec.msgpack.decode(where.recipe, type=tuple[m.TaskSpec, m.Run])
    request = replace(task_spec.request, retries=0, time_limit=0)
    origin = client.frontend.origin(client.id)
    again_spec = calls.define(client, "task", where.name, request, origin, client.runtime_env())
    arguments = calls.arguments(where.name, (where.recipe,), {}, repeating.run_again)
    ref = client.submit(again_spec, where.name, *arguments)
    try:
        if not ref.result():
            print(f"This time {where.name} raised no error. Its result was not kept.")
    finally:
        ref.cancel()
