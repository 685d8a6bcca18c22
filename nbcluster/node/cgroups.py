"""The limits that control groups (v1, v2 or a mix) put on this process."""

import contextlib
import os
from collections.abc import Iterator

_UNLIMITED = 2**60


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path)) as file:
            return file.read().strip()
    except OSError:
        return ""


def _folders(controller: str, root: str) -> Iterator[str]:
    """This process's group and each one above it. A container may see only some of them."""
    for line in _read(root, "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        parts = [part for part in path.split("/") if part]
        for mount in dict.fromkeys((controllers, controller) if controllers else ("", "unified")):
            for depth in range(len(parts), -1, -1):
                yield os.path.join(root, "sys/fs/cgroup", mount, *parts[:depth])


def cpu_quota(root: str = "/") -> float | None:
    quotas = []
    for folder in _folders("cpu", root):
        both = _read(folder, "cpu.max").split() or [
            _read(folder, f"cpu.cfs_{n}_us") for n in ("quota", "period")
        ]
        with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):
            quotas.append(int(both[0]) / int(both[1]))
    return min((quota for quota in quotas if quota > 0), default=None)


def memory_limits(root: str = "/") -> dict[str, int]:
    """The limit of each group that has one, by its folder."""
    texts = {f: _read(f, "memory.max") or _read(f, "memory.limit_in_bytes") for f in _folders("memory", root)}
    return {
        folder: int(text) for folder, text in texts.items() if text.isdecimal() and int(text) < _UNLIMITED
    }


def memory_in_use(folder: str) -> int:
    """What a group uses that the system cannot simply drop, as it can drop cached files."""
    used = int(_read(folder, "memory.current") or _read(folder, "memory.usage_in_bytes") or 0)
    stat = dict(line.split() for line in _read(folder, "memory.stat").splitlines())
    return used - sum(
        int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("inactive_file", "active_file")
    )
