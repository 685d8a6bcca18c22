"""How the scheduler's sentences name work and quote its failures."""

from nbcluster.protocol.amounts import show_size
from nbcluster.scheduler.state.records import Segment, TaskDefinition


def label(definition: TaskDefinition) -> str:
    """What a sentence calls this work."""
    task_spec = definition.task_spec
    if task_spec.kind == "cell" and not task_spec.request.name:
        return f"cell {task_spec.name}"
    return f"{task_spec.kind} {task_spec.name!r}"


def headline(note: str) -> str:
    """What went wrong, on one line: the exception at a traceback's end, whose message may have many."""
    _, frame, rest = note.rpartition('\n  File "')
    lines = rest.splitlines()[bool(frame) :]
    start = next((number for number, line in enumerate(lines) if not line.startswith(" ")), 0)
    return " ".join(" ".join(lines[start:]).split())[:500]


def loss_of(segment: Segment) -> str:
    return (
        f"The only copy of this value ({show_size(segment.size)}) is gone: {segment.lost}. "
        f"It is not computed again, as {segment.unrepeatable}. Run what made it once more."
    )


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
