"""Printing under a cell that has ended, on an ipykernel whose streams know only the latest cell.

From 6.29 on, a stream looks for its cell in the context. This teaches the earlier ones to do the same.
"""

import contextvars
import sys
from typing import Any

_late: contextvars.ContextVar["_LateStreams"] = contextvars.ContextVar("nbcluster_late_streams")


class _LateStreams:
    """One cell's own streams. Each is made when needed, and joins small prints as the kernel's does."""

    def __init__(self, parent: dict[str, Any]) -> None:
        self.parent = parent
        self.by_name: dict[str, Any] = {}


class _Router:
    """It stands between the kernel's stream and those who write to it."""

    def __init__(self, shell: Any, shared: Any) -> None:
        self._shared, self._write, self._flush = shared, shared.write, shared.flush
        # A stream that is dropped closes itself, which fails for one that watches no descriptor.
        self._late_type = type("LateStream", (type(shared),), {"close": lambda stream: None})
        self._is_in_a_cell = True
        shell.events.register("pre_run_cell", self._cell_begins)
        shell.events.register("post_run_cell", self._cell_ends)

    def _cell_begins(self, info: object) -> None:
        self._is_in_a_cell = True

    def _cell_ends(self, result: object) -> None:
        """The kernel flushes once more. What it is given later could go out as the next cell's."""
        self._is_in_a_cell = False

    def write(self, text: str) -> Any:
        late, shared = _late.get(None), self._shared
        if late is None or (self._is_in_a_cell and shared.parent_header == late.parent["header"]):
            return self._write(text)
        if shared.name not in late.by_name:
            stream = self._late_type(shared.session, shared.pub_thread, shared.name, watchfd=False)
            stream.set_parent(late.parent)
            late.by_name.setdefault(shared.name, stream)
        return late.by_name[shared.name].write(text)

    def flush(self) -> None:
        self._flush()
        if (late := _late.get(None)) and (stream := late.by_name.get(self._shared.name)):
            stream.flush()


def install(shell: Any) -> None:
    for stream in (sys.stdout, sys.stderr):
        # Where it depends on the context, it is a property.
        if "parent_header" in getattr(stream, "__dict__", ()):
            router = _Router(shell, stream)
            vars(stream).update(write=router.write, flush=router.flush)


def context_of(parent: dict[str, Any] | None) -> contextvars.Context:
    """A context in which prints go under the running cell, whose request is `parent`."""
    context = contextvars.copy_context()
    if parent:
        context.run(_late.set, _LateStreams(parent))
    return context
