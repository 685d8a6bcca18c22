"""The rows that need a notebook: a real kernel, timed from a cell's request until the kernel is idle."""

import tempfile
from contextlib import closing
from typing import NamedTuple

from tests.benchmarks.sampling import check, repeat, timed
from tests.benchmarks.workloads import FLOATS, WORKERS
from tests.support.kernel import Kernel


class Magic(NamedTuple):
    start: str
    line: str
    send_array: str
    stop: str


MAGICS = {
    "nbcluster": Magic(
        f"%load_ext nbcluster\nimport nbcluster as nbc\nnbc.init(cpus={WORKERS})",
        "%%remote",
        "",
        "nbc.shutdown(discard=True)",
    ),
    "ipyparallel": Magic(
        f"import ipyparallel as ipp\ncluster = ipp.Cluster(n={WORKERS}, delay=0)\n"
        "view = cluster.start_and_connect_sync()[0]\nview.block = True\nview.activate()",
        "%%px",
        "view.push({'array': array})",
        "cluster.stop_cluster_sync()",
    ),
}


def cell(kernel, magic):
    def sample(number):
        seconds = timed(lambda: kernel.run(f"{magic.line}\nanswer = {number} + 1").error, None)
        if number % 25 == 0:
            check(_printed(kernel, magic, "answer"), str(number + 1))
        return 1000 * seconds

    kernel.run(f"{magic.line}\nanswer = 0")
    return repeat(sample, 50, 300)


def rerun(kernel, magic):
    def run():
        if magic.send_array:
            kernel.run(magic.send_array)
        return _printed(kernel, magic, "int(array.sum())")

    kernel.run(f"import numpy\narray = numpy.ones({FLOATS})")
    run()
    return repeat(lambda _: 1000 * timed(run, str(FLOATS)))


def _printed(kernel, magic, expression):
    """`%%px` puts a label before what an engine prints, and may send it after the cell has ended."""
    shown = kernel.run(f"{magic.line}\nprint('=', {expression}, '=')")
    kernel.until(lambda: shown.stdout.count("=") == 2)
    return shown.stdout.split("=")[1].strip()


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
