"""The storm's cluster, and what can be done to it. Only processes that were started here get signals."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import time

import psutil

from nbcluster.transport.hub import NODE_SILENCE
from tests.support.lab import NBCLUSTER
from tests.support.waiting import is_running

NODES = ("a", "b", "c")
_OFFER = ["--cpus", 2, "--gpu-ids", "", "--simulate-gpus", 1, "--store-memory", "5MB"]


def _is_in_service(node):
    return "has joined" in node.printed() and "expected_to_end" not in vars(node)


class Victim:
    def __init__(self, lab, own_mounts):
        self.lab, self.head = lab, lab.head()
        self.nodes, self.started = {}, set()
        self._spill_dirs = {}
        self._numbers = itertools.count()
        self._repairs = []
        self._disk = lab.folder / "disk"
        self._disk.mkdir()
        self.faults = {
            self.kill_a_worker: 30,
            self.freeze_a_worker: 12,
            self.kill_a_node: 6,
            self.stop_a_node: 2,
            self.freeze_a_node: 8,
            self.freeze_a_node_until_it_is_dropped: 2,
            self.freeze_the_head: 3,
        }
        if own_mounts:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "spill", self._disk], check=True)
            lab.stack.callback(subprocess.run, ["umount", "--lazy", self._disk], check=True)
            self.faults[self.fill_the_spill_disk] = 8
        lab.stack.callback(self.repair, everything=True, restart=False)
        for name in NODES:
            self._start(name)

    def _start(self, name):
        folder = self._spill_dirs[name] = self._disk / f"{name}{next(self._numbers)}"
        flags = ["--name", name, *_OFFER, "--spill-dir", folder]
        self.nodes[name] = self.lab.start(*NBCLUSTER, "node", "lab", *flags)

    def workers(self):
        found = []
        for node in self.nodes.values():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += filter(is_running, node.children())
        self.started.update(found)
        return found

    def _signal(self, process, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)

    def _later(self, seconds, repair):
        self._repairs.append((time.monotonic() + seconds, repair))

    def _freeze(self, process, seconds):
        if not is_running(process) or process.status() == psutil.STATUS_STOPPED:
            return False
        self._signal(process, signal.SIGSTOP)
        self._later(seconds, lambda: self._signal(process, signal.SIGCONT))
        return True

    def _a_node(self, dice):
        return self.nodes[dice.choice(NODES)]

    def _end_a_node(self, dice, number):
        name = dice.choice(NODES)
        node = self.nodes[name]
        if not _is_in_service(node):
            return False
        self.workers()
        self._signal(node, number)
        node.expected_to_end = True
        return True

    # Each fault returns whether there was anything to do it to.

    def kill_a_worker(self, dice):
        workers = self.workers()
        if workers:
            self._signal(dice.choice(workers), dice.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM]))
        return bool(workers)

    def freeze_a_worker(self, dice):
        workers = self.workers()
        with contextlib.suppress(psutil.NoSuchProcess):
            return bool(workers) and self._freeze(dice.choice(workers), dice.choice([0.2, 1, 7]))
        return False

    def kill_a_node(self, dice):
        return self._end_a_node(dice, signal.SIGKILL)

    def stop_a_node(self, dice):
        return self._end_a_node(dice, signal.SIGTERM)

    def freeze_a_node(self, dice):
        return self._freeze(self._a_node(dice), 3 * dice.random())

    def freeze_a_node_until_it_is_dropped(self, dice):
        return self._freeze(self._a_node(dice), NODE_SILENCE + 3)

    def freeze_the_head(self, dice):
        return self._freeze(self.head, 2 * dice.random())

    def fill_the_spill_disk(self, dice):
        ballast = self._disk / f"ballast{next(self._numbers)}"
        free = shutil.disk_usage(self._disk).free
        with ballast.open("wb") as file, contextlib.suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, free)
        self._later(1 + 3 * dice.random(), ballast.unlink)
        return free > 0

    def repair(self, everything=False, restart=True):
        """Undo the faults whose time is up, and replace the nodes that were ended."""
        now = time.monotonic()
        for entry in [entry for entry in self._repairs if everything or entry[0] <= now]:
            self._repairs.remove(entry)
            entry[1]()
        for name, node in list(self.nodes.items()) if restart else ():
            if node.poll() is not None:
                # The head refuses the name until it has noticed that the node before has gone.
                too_soon = (
                    "is in the cluster already" in node.printed() and "has joined" not in node.printed()
                )
                assert too_soon or "expected_to_end" in vars(node), f"Node {name} ended:\n{node.printed()}"
                shutil.rmtree(self._spill_dirs[name], ignore_errors=True)
                self._start(name)
        if restart:
            assert self.head.poll() is None, f"The head ended:\n{self.head.printed()}"

    @property
    def whole(self):
        return not self._repairs and all(map(_is_in_service, self.nodes.values()))

    def stored(self):
        """Every segment that a node still keeps, in memory or on disk, as the system sees it."""
        found = [path for folder in self._spill_dirs.values() for path in folder.glob("*/*")]
        for name, node in self.nodes.items():
            for fd in os.scandir(f"/proc/{node.pid}/fd"):
                with contextlib.suppress(OSError):
                    found += [f"{name}: {fd.name}"] * ("memfd:" in os.readlink(fd.path))
        return list(map(str, found))

    def tracebacks(self):
        return [text for it in (self.head, *self.nodes.values()) if "Traceback" in (text := it.printed())]
