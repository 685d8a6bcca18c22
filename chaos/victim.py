"""The storm's cluster, which replaces the processes that faults end.

With namespaces there are four machines: the notebook's, the head's with node a, node b's and node c's.
Node c cannot see the notebook's folder, so its work runs in a mirror.
"""

import contextlib
import itertools
import shutil
import subprocess

import psutil

from tests.support.lab import NBCLUSTER
from tests.support.waiting import is_running, until

NODES = ("a", "b", "c")
GRACE = 30
_OFFER = ["--cpus", 2, "--gpu-ids", "", "--simulate-gpus", 1, "--store-memory", "5MB"]
_OFFER += ["--resource", "seat=100"]
_REASONS_NOT_TO_JOIN = ("is in the cluster already", "No head answers", "If a tunnel leads there")
"""The last is said of connections that are reset again and again."""


def has_joined(node):
    return "has joined" in node.printed()


class Victim:
    def __init__(self, lab, has_namespaces):
        self.lab, self.has_namespaces = lab, has_namespaces
        self.disk = lab.folder / "disk"
        self.disk.mkdir()
        self.hosts = dict.fromkeys(("notebook", "head", *NODES), lab.here)
        if has_namespaces:
            self._make_machines()
        self.nodes, self.ended = {}, set()
        """`ended` has the processes that a fault was to end."""
        self._all, self._numbers = [], itertools.count(1)
        self.start_head()
        until(lambda: self.head_listens, 60)
        for place in NODES:
            self._start_node(place, place)

    def _make_machines(self):
        lab = self.lab
        for folder in (self.disk, "/dev/shm"):
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "storm", folder], check=True)
            lab.stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        self.hosts = {name: lab.network.host(name) for name in ("notebook", "head", "b", "c")}
        self.hosts["a"] = self.hosts["head"]
        self.hosts["c"].run("mount", "-t", "tmpfs", "elsewhere", lab.here.folder)

    def _start(self, place, *arguments):
        self._all.append(self.lab.start(*NBCLUSTER, *arguments, on=self.hosts[place]))
        return self._all[-1]

    def start_head(self):
        flags = ["--name", "lab", "--listen", self.hosts["head"].address, "--grace", f"{GRACE}s"]
        self.head = self._start("head", "head", *flags, "--spill-dir", self.lab.folder / "head-store")

    def restart_head(self):
        self.head.kill()
        self.head.wait()
        self._keep_the_state_file()
        self.start_head()

    def _keep_the_state_file(self):
        """The next head replaces it, even if it cannot use it."""
        if "Starting afresh" not in self.head.printed():
            for path in self.lab.folder.glob("state/nbcluster/heads/*.state"):
                path.with_suffix(".before").unlink(missing_ok=True)
                path.with_suffix(".before").hardlink_to(path)

    @property
    def head_listens(self):
        return "listens at" in self.head.printed()

    def _start_node(self, place, name):
        folder = self.disk / f"{place}{next(self._numbers)}"
        flags = ["--name", name, "--label", f"place={place}", *_OFFER, "--spill-dir", folder]
        node = self.nodes[place] = self._start(place, "node", "lab", *flags)
        node.node_name, node.spill_dir = name, folder

    def workers(self):
        found = []
        for node in self.nodes.values():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += filter(is_running, node.children())
        return found

    def is_in_service(self, node):
        return node not in self.ended and has_joined(node)

    def replace_ended_nodes(self):
        """A node that said goodbye leaves its name free. The head may still count on any other."""
        for place, node in list(self.nodes.items()):
            if node.poll() is not None:
                said = node.printed()
                was_kept_out = not has_joined(node) and any(it in said for it in _REASONS_NOT_TO_JOIN)
                assert was_kept_out or node in self.ended, f"Node {node.node_name} ended:\n{said}"
                shutil.rmtree(node.spill_dir, ignore_errors=True)
                name = node.node_name if "has stopped" in said else f"{place}{next(self._numbers)}"
                self._start_node(place, name)
        assert self.head in self.ended or self.head.poll() is None, f"The head ended:\n{self.head.printed()}"

    def complaints(self):
        """What any process of the cluster has printed, if it had a traceback or a head lost its state."""
        texts = [process.printed() for process in self._all]
        self._all = [process for process in self._all if process.poll() is None]
        return [text for text in texts if "Traceback" in text or "Starting afresh" in text]
