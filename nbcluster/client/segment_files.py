"""Writing large values into memory files, and using those again when a loop stores one after another.

A new file costs several times the copy, as the system must find and zero its pages. So the writer keeps a
recent one for a moment, with the only mapping through which it can be changed. Everyone else gets a second,
locked opening of it. That lock lasts as long as any descriptor or mapping of theirs does, in any process or
forked child, so it is the system that says when the pages are free.
"""

import fcntl
import functools
import os
import threading
from dataclasses import dataclass
from typing import Any

from nbcluster import system
from nbcluster.node import hardware
from nbcluster.values import layout

_WORTH_IT = 8 * 1024 * 1024
_KEPT_FOR = 3.0
"""Seconds after a write. Until then, freeing or spilling the value gives no memory back."""
_MOST_KEPT = 3


@dataclass(eq=False)
class _Kept:
    fd: int
    pages: memoryview
    timer: threading.Timer | None = None

    def is_free(self) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        return True

    def open_for_readers(self) -> int:
        fd = os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)
        fcntl.flock(fd, fcntl.LOCK_SH)
        return fd

    def __del__(self, close: Any = os.close) -> None:
        close(self.fd)


_kept: dict[object, _Kept] = {}
"""The oldest first. Whoever removes one has it to itself."""
os.register_at_fork(after_in_child=_kept.clear)


@functools.cache
def _most_bytes() -> int:
    return min(hardware.memory_limits().values()) // 10


def write(parts: list[Any]) -> int:
    """Returns a descriptor of a sealed file, which the caller must close."""
    size = sum(map(len, parts))
    if not (_WORTH_IT <= size <= _most_bytes() and system.can_seal_against_others()):
        return layout.write_segment(parts)
    kept = _rewrite(parts, size) or _write_new(parts)
    system.unmap_pages(kept.pages)  # Or they would count as this process's own memory.
    fd = kept.open_for_readers()
    _keep(kept)
    return fd


def _keep(kept: _Kept) -> None:
    key = object()
    timer = kept.timer = threading.Timer(_KEPT_FOR, _take, [key])
    timer.name, timer.daemon = "nbcluster-pages", True
    _kept[key] = kept
    timer.start()
    total = 0
    for count, (old, each) in enumerate(reversed(list(_kept.items())), 1):
        total += len(each.pages)
        if count > _MOST_KEPT or total > _most_bytes():
            _take(old)


def _take(key: object) -> bool:
    kept = _kept.pop(key, None)
    if kept and kept.timer:
        kept.timer.cancel()
    return kept is not None


def _rewrite(parts: list[Any], size: int) -> _Kept | None:
    for key, kept in list(_kept.items()):
        if len(kept.pages) == size and kept.is_free() and _take(key):
            offset = 0
            for part in parts:
                kept.pages[offset : offset + len(part)] = part
                offset += len(part)
            return kept
    return None


def _write_new(parts: list[Any]) -> _Kept:
    with layout.filled_file(parts) as fd:
        pages = system.map_shared(fd)
        system.seal(fd, against_others=True)
        return _Kept(os.dup(fd), pages)
