"""nbcluster's private cluster, with its defaults."""

import sys
from pathlib import Path

import nbcluster as nbc

get, put, stop = nbc.get, nbc.put, nbc.shutdown


def forget_this_repository():
    """Else it would watch and ship all of it as the notebook's local modules, as no peer does.

    The `benchmarks` package has been imported, and so is watched all the same.
    """
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).parents[2]]


def start(workers):
    forget_this_repository()
    nbc.init(cpus=workers)


def task(function):
    return nbc.remote(function).remote


def method(cls, name):
    return getattr(nbc.remote(cls).remote(), name).remote


def actor_pool(cls, size):
    pool = nbc.ActorPool(cls, size)
    return lambda name, items: pool.map(items, method=name, progress=False)
