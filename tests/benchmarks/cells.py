"""The rows that need a notebook: a real kernel, timed from a cell's request until the kernel is idle."""

import tempfile
import time
from contextlib import closing
from typing import NamedTuple

from tests.benchmarks.sampling import check, repeat
from tests.benchmarks.workloads import FLOATS, WORKERS
from tests.support.kernel import Kernel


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


def cell(kernel, magic):
    def sample(number):
        return _milliseconds(kernel, magic, [f"{magic.line}\nanswer = {number} + 1"], number + 1)

    sample(-1)
    return repeat(sample, 50, 300)


def rerun(kernel, magic):
    def sample(number):
        code = f"{magic.line}\nanswer = int(array.sum()) + {number}"
        return _milliseconds(kernel, magic, [magic.send_array, code], FLOATS + number)

    kernel.run(f"import numpy\narray = numpy.ones({FLOATS})")
    sample(-1)
    return repeat(sample)


ROWS = {"cell": cell, "rerun": rerun}


def measure(name, rows):
    if name not in MAGICS or not rows & set(ROWS):
        return {}
    with tempfile.TemporaryDirectory() as folder, closing(Kernel(folder)) as kernel:
        try:
            kernel.run(MAGICS[name].start)
            return {key: row(kernel, MAGICS[name]) for key, row in ROWS.items() if key in rows}
        finally:
            kernel.attempt(MAGICS[name].stop)
