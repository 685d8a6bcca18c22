"""What loaded libraries add to a trivial cell, whose process state must be checked on both sides."""

import statistics
import tempfile
from contextlib import ExitStack, closing

from benchmarks import cells
from benchmarks.sampling import check
from benchmarks.scale import Finding
from tests.support.kernel import Kernel

PACKAGES = ("numpy", "pandas", "matplotlib", "torch")
IMPORT = "import numpy.random, pandas, matplotlib.pyplot, torch"
COUNT = f"len(__import__('sys').modules.keys() & {PACKAGES})"
MAGIC = cells.MAGICS["nbcluster"]
WARM_UP, REPEATS = 20, 500
MOST_ADDED = 2


def _check_loaded(kernel, count):
    check([kernel.value(code) for code in (COUNT, f"{MAGIC.line}\n{COUNT}")], [str(count)] * 2)


def measure():
    """The kernels take turns. Each has one worker, so every cell meets the same imports."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        kernels = bare, loaded = [stack.enter_context(closing(Kernel(folder))) for _ in range(2)]
        for kernel in kernels:
            kernel.run("%load_ext nbcluster\n%cluster start --cpus 1")
        loaded.run(IMPORT)
        loaded.run(f"{MAGIC.line}\n{IMPORT}")
        turns = [[cells.cell(kernel, MAGIC, n) for kernel in kernels] for n in range(WARM_UP + REPEATS)]
        _check_loaded(bare, 0)
        _check_loaded(loaded, len(PACKAGES))
    without, with_all = map(statistics.median, zip(*turns[WARM_UP:], strict=True))
    return Finding(
        "A trivial cell with numpy, pandas, matplotlib and torch loaded",
        f"{with_all:.1f} ms against {without:.1f} ms with none",
        f"at most {MOST_ADDED} ms more",
        with_all - without <= MOST_ADDED,
    )
