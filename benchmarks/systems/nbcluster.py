"""nbcluster's private cluster, with its defaults."""

import sys
from pathlib import Path

import nbcluster as nbc

get, put, stop = nbc.get, nbc.put, nbc.shutdown


def start(workers):
    # Else it would watch and ship this whole repository as the notebook's local modules, as no peer does.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).parents[2]]
    nbc.init(cpus=workers)


def task(function):
    return nbc.remote(function).remote


def method(cls, name):
    return getattr(nbc.remote(cls).remote(), name).remote
