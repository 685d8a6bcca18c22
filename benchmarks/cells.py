"""The rows that need a notebook: a real kernel, timed from a cell's request until the kernel is idle."""

import itertools
import tempfile
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

from benchmarks.sampling import check
from benchmarks.workloads import FLOATS, WORKERS
from tests.support.kernel import Kernel

LOCAL = "local"
"""Stands for a system: the cell without its magic, in nbcluster's kernel."""


class Magic(NamedTuple):
    start: str
    line: str
    send_array: str
    answer: str
    stop: str


MAGICS = {
    "nbcluster": Magic(
        f"%load_ext nbcluster\nimport nbcluster as nbc\nnbc.init(cpus={WORKERS})",
        "%%remote",
        "",
        "answer",
        "nbc.shutdown(discard=True)",
    ),
    "ipyparallel": Magic(
        f"import ipyparallel as ipp\ncluster = ipp.Cluster(n={WORKERS}, delay=0)\n"
        "view = cluster.start_and_connect_sync()[0]\nview.block = True\nview.activate()",
        "%%px",
        "view.push({'array': array})",
        "view['answer']",
        "cluster.stop_cluster_sync()",
    ),
}


def _milliseconds(kernel, magic, cells, expected):
    began = time.perf_counter()
    for code in filter(None, cells):
        kernel.run(code)
    seconds = time.perf_counter() - began
    check(kernel.value(magic.answer), str(expected))
    return 1000 * seconds


def cell(kernel, magic, number):
    return _milliseconds(kernel, magic, [f"{magic.line}\nanswer = {number} + 1"], number + 1)


def rerun(kernel, magic, number):
    if number < 0:
        kernel.run(f"import numpy\narray = numpy.ones({FLOATS})")
    code = f"{magic.line}\nanswer = int(array.sum()) + {number}"
    return _milliseconds(kernel, magic, [magic.send_array, code], FLOATS + number)


ROWS = {"cell": (cell, 200), "rerun": (rerun, 3)}


def measure(systems, rows):
    """Yields `(row, system, figure)`. The kernels take turns, so that the machine's drift falls on both."""
    rows, kernels = [row for row in ROWS if row in rows], {}
    with ExitStack() as stack:
        for name in (name for name in MAGICS if name in systems and rows):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            kernel = kernels[name] = stack.enter_context(closing(Kernel(folder)))
            stack.callback(kernel.attempt, MAGICS[name].stop)
            kernel.run(MAGICS[name].start)
        for row in rows:
            sample, repeats = ROWS[row]
            for number, name in itertools.product(range(-1, repeats), kernels):
                figure = sample(kernels[name], MAGICS[name], number)
                if number >= 0:  # The first run only warms up.
                    yield row, name, figure
                    if (row, name) == ("cell", "nbcluster"):
                        plain = MAGICS[name]._replace(line="")
                        yield row, LOCAL, cell(kernels[name], plain, repeats + number)
