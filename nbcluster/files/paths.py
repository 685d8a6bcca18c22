"""Paths relative to the notebook's folder, and telling whether a file has changed."""

import fnmatch
import os
import posixpath
import time
from collections.abc import Iterable, Iterator

import xxhash

from nbcluster.protocol.amounts import listed
from nbcluster.protocol.messages import CHUNK
from nbcluster.protocol.peers import Stamp

_SECOND = 10**9
_UNSETTLED, _UNSETTLED_IF_COARSE = _SECOND // 20, 2 * _SECOND
"""A file this new may change again within one tick of its file system's clock."""


def stamp(size: int, modified: int, changed: int, now: int) -> Stamp:
    """That of a file which has only just changed is like no other, so its content gets compared."""
    is_settled = abs(now - modified) >= (_UNSETTLED if modified % _SECOND else _UNSETTLED_IF_COARSE)
    return size, modified, changed if is_settled else -now


def stamp_of(stat: os.stat_result, now: int = 0) -> Stamp:
    return stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, now or time.time_ns())


def digest_of(path: str, size: int | None = None) -> bytes:
    """Of the whole file, or of its first `size` bytes. Empty if it cannot be read."""
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb", buffering=0) as file:
            while data := file.read(CHUNK if size is None else min(CHUNK, size - file.tell())):
                digest.update(data)
    except OSError:
        return b""
    return digest.digest()


def join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def split(path: str) -> tuple[str, str]:
    directory, _, name = path.rpartition("/")
    return directory, name


def parents(path: str) -> Iterator[str]:
    """From the nearest to the notebook's folder."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def is_outside(path: str) -> bool:
    return path == ".." or path.startswith("../")


def is_normal(path: str) -> bool:
    return not path or (posixpath.normpath(path) == path and path[0] != "/" and "\0" not in path)


def is_text(name: str) -> bool:
    """False for a name whose bytes are not UTF-8."""
    return name.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in name)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether one of these is the path, a folder above it, or a glob for either."""
    lineage = (path, *parents(path))
    return any(each == it or fnmatch.fnmatchcase(each, it) for it in patterns for each in lineage)


def shown(paths: Iterable[str]) -> str:
    return listed(f"`{path}`" for path in sorted(paths))


def probe_name(token: str) -> str:
    return f".nbcluster-probe-{xxhash.xxh3_64_hexdigest(token.encode())}"
