"""What a remote cell adds to evaluating a fine-tuned transformer that it has evaluated before."""

import statistics
import tempfile
import time
from contextlib import closing

from benchmarks.sampling import check
from benchmarks.scale import Finding
from benchmarks.workloads import WORKERS
from tests.support.fine_tuning import EVALUATE, LOAD, START, TRAIN
from tests.support.kernel import Kernel

PLACES = {"a plain cell": "%%remote --gpus 1\n", "a workspace": "%%remote -w fit --gpus 1\n"}
MOST_ADDED = 0.5


def _evaluation_seconds(kernel, header):
    for code in (LOAD, header + START, header + TRAIN, header + EVALUATE):
        kernel.run(code, timeout=600)
    samples = []
    for _ in range(9):
        began = time.perf_counter()
        kernel.run(header + EVALUATE)
        samples.append(time.perf_counter() - began)
    return statistics.median(samples), kernel.value("predicted")


def measure():
    with tempfile.TemporaryDirectory() as folder, closing(Kernel(folder)) as kernel:
        kernel.run(f"%load_ext nbcluster\n%cluster start --cpus {WORKERS} --simulate-gpus 1")
        local, expected = _evaluation_seconds(kernel, "")
        for place, header in PLACES.items():
            remote, predicted = _evaluation_seconds(kernel, header)
            check(predicted, expected)
            yield Finding(
                f"Evaluating again in {place}",
                f"{remote:.2f} s against {local:.2f} s locally",
                f"at most {MOST_ADDED} s more",
                remote - local <= MOST_ADDED,
            )
