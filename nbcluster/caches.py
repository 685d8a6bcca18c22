"""Folders that a node keeps between sessions. They are private, and the least recently used are removed."""

import contextlib
import fcntl
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

UNUSED_FOR = 30 * 24 * 3600.0
_LOCK_SUFFIX = ".lock"


def folder(kind: str) -> Path:
    from platformdirs import user_cache_path

    top = user_cache_path("nbcluster")
    for each in (top, top / kind):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
        each.chmod(0o700)
    return top / kind


def claim(entry: Path, shared: bool = False) -> BinaryIO | None:
    """Mark an entry as in use, until the file is closed. None if another process is in the way."""
    path = f"{entry}{_LOCK_SUFFIX}"
    with contextlib.ExitStack() as cleanup:
        lock = cleanup.enter_context(open(path, "a+b"))
        try:
            fcntl.flock(lock, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock.fileno()), os.stat(path)):
                return None  # It was removed between the opening and the locking.
        except (BlockingIOError, FileNotFoundError):
            return None
        os.utime(path)
        cleanup.pop_all()
        return lock


def trim(cache: Path, most_bytes: int, is_precious: Callable[[Path], bool] = lambda entry: False) -> None:
    """Remove the entries that have long been unused, and the oldest of the rest while there is too much."""
    used: dict[Path, float] = {}
    for lock in cache.glob(f"*{_LOCK_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            used[lock.with_suffix("")] = lock.stat().st_mtime
    total, counted = 0, set[int]()
    for entry in sorted(used, key=used.__getitem__, reverse=True):
        total += _size(entry, counted)
        is_surplus = total > most_bytes or time.time() > used[entry] + UNUSED_FOR
        if is_surplus and not is_precious(entry) and (claimed := claim(entry)):
            with claimed:
                doomed = entry.with_name(f"{entry.name}-removed")  # Half of one must not pass for whole.
                shutil.rmtree(doomed, ignore_errors=True)
                with contextlib.suppress(FileNotFoundError):
                    entry.rename(doomed)
                shutil.rmtree(doomed, ignore_errors=True)
                os.unlink(f"{entry}{_LOCK_SUFFIX}")


def _size(entry: Path, counted: set[int]) -> int:
    """A file with several links counts once."""
    size = 0
    for directory, _, names in os.walk(entry):
        for name in names:
            with contextlib.suppress(OSError):
                stat = os.lstat(os.path.join(directory, name))
                size += 0 if stat.st_ino in counted else stat.st_size
                counted.add(stat.st_ino)
    return size


def is_built_environment() -> bool:
    """Whether this process runs in an environment that `packages/bootstrap.py` made."""
    return os.path.exists(os.path.join(sys.prefix, "built-by-nbcluster-1"))
