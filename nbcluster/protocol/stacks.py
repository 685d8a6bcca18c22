"""A worker's stacks, as the worker writes them and its node passes them on."""

import signal

from nbcluster.protocol.messages import Record

DUMP_SIGNAL = signal.SIGURG
"""It makes a worker write its stacks without the GIL. A process that does not expect it ignores it."""
ANSWER_MARK = b"stacks "
"""What starts the line of JSON that a worker writes when it has the GIL."""
MAIN_THREAD = "MainThread"


class Frame(Record):
    file: str
    line: int
    function: str
    code: str = ""


class Thread(Record):
    """A thread, or an asyncio task that is suspended."""

    name: str
    frames: tuple[Frame, ...]
    """The outermost comes first."""
    is_task: bool = False


class WorkerStacks(Record):
    threads: list[Thread] = []  # noqa: RUF012
    holds_gil: bool = False
    """No Python code could run, so the threads have no names and the tasks are missing."""
    rank: int | None = None
    problem: str = ""
    """Why there are no threads, as the rest of a sentence that starts with the work's name."""
