"""A standing nbcluster head with nodes of one CPU, with its defaults."""

import os
from contextlib import contextmanager

import nbcluster as nbc
from benchmarks.systems.nbcluster import forget_this_repository
from tests.support.hosts import Host, end
from tests.support.lab import new_lab

APART = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
"""Else the head would see a node's process end, which it cannot on another machine."""


class Machines:
    get = staticmethod(nbc.get)

    def __init__(self, lab):
        self._lab, self.folder, self._count = lab, lab.folder, 0

    def task(self, function):
        return nbc.remote(function, cpus=1).remote

    def add_node(self):
        self._count += 1
        return self._lab.node(f"node{self._count}", on=Host(self._lab.here.folder, prefix=APART))

    def wait_without_reading(self, ref):
        nbc.wait([ref])

    def kill(self, node):
        end([*node.children(recursive=True), node])

    def count_nodes(self):
        return sum(node.alive for node in nbc.nodes())


@contextmanager
def started():
    forget_this_repository()
    with new_lab() as lab:
        os.chdir(lab.here.folder)
        lab.head(on=lab.here)
        nbc.connect(lab.file)
        try:
            yield Machines(lab)
        finally:
            nbc.shutdown()
