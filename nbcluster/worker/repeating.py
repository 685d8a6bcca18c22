"""Running a failed task again under the debugger, when the frames of its failure are gone."""

import sys
import types
from collections import deque
from collections.abc import AsyncIterator

import msgspec
from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.values import exceptions
from nbcluster.worker import process


async def _exhaust(items: AsyncIterator[object]) -> None:
    async for _ in items:
        pass


def run_again(recipe: bytes) -> bool:
    """Whether it failed again. Its debugger opens here and now, before other work can take its frames."""
    runner = process.runner
    task_spec, run = msgspec.msgpack.decode(recipe, type=tuple[m.TaskSpec, m.Run])
    # This task has brought the notebook's state, files and modules as they are now.
    request = replace(task_spec.request, time_limit=0)
    function, args, kwargs = runner.load(replace(task_spec, runtime_env="", request=request), run)
    try:
        result = function(*args, **kwargs)
        if type(result) is types.CoroutineType:
            runner.run_coroutine(result)
        elif type(result) is types.AsyncGeneratorType:
            runner.run_coroutine(_exhaust(result))
        elif task_spec.streams:
            deque(result, maxlen=0)
    except Exception as error:
        print(exceptions.describe(error).splitlines()[-1], file=sys.stderr)
        if tb := exceptions.own_frames(error.__traceback__):
            runner.open_debugger().post_mortem(error, tb)
        return True
    return False
