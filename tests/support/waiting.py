"""Waiting on conditions instead of sleeping, and seeing that processes have ended."""

import time
from contextlib import suppress

import psutil


def until(condition, timeout=30):
    """The condition's first true value. The timeout only turns a hang into a failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value


def is_running(process):
    """Takes a psutil.Process or a pid. A zombie has ended."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def cluster_processes(pid=None):
    """Every head, node and worker below a process, and all that they have started."""
    found = set()
    for child in psutil.Process(pid).children():
        try:
            if any("from nbcluster." in word for word in child.cmdline()):
                found |= {child, *child.children(recursive=True)}
        except psutil.NoSuchProcess:
            pass
    return found


def named(name, processes):
    """Those with this name. Any of them may end while it is looked at."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.name() == name:
                found.append(process)
    return found
