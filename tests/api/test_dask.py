import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import need

SCRIPT = """
import os, dask, dask.array, nbcluster as nbc

nbc.init(cpus=2)
total = dask.array.arange(1_000_000, chunks=100_000).sum()
with nbc.Executor() as pool:
    total, pid = dask.compute(total, dask.delayed(os.getpid)(), scheduler=pool)
    print(total, pid in [worker.pid for worker in nbc.workers()])
    try:
        dask.delayed(divmod)(1, 0).compute(scheduler=pool)
    except ZeroDivisionError:
        print("raised")
"""


@pytest.mark.slow
def test_dask_computes_on_an_executor(tmp_path):
    need("unshare", "ip", root=True, modules=["dask"])
    command = [Path(__file__).parents[1] / "bin" / "loopback-only", sys.executable, "-c", SCRIPT]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "499999500000 True\nraised\n"
