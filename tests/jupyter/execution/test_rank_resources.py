"""What each of `--ranks` is given: cores, and the surroundings that torchrun would give it."""

import os

import pytest

CORES = "import os\nseen = len(nbc.context().cpu_ids), int(os.environ['OMP_NUM_THREADS'])"
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@needs_two_cores
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--ranks 1", "{(2, 2)}"),
        ("--ranks 2", "{(2, 1)}"),
        ("--ranks 1 --gpus 1 -w gang", "{(2, 2)}"),
        ("--ranks 1 --cpus 1", "{(1, 1)}"),
    ],
)
def test_ranks_divide_their_nodes_cores_unless_they_ask_for_their_own(kernel, flags, expected):
    kernel.run(f"%%remote {flags}\n{CORES}")
    assert kernel.value("set(seen.values())") == expected


def test_a_rank_needs_a_cpu_only_if_it_has_no_gpu(kernel):
    assert "UnschedulableError" in kernel.attempt("%%remote --ranks 4\npass").error
    kernel.run(f"%%remote --ranks 4 --gpus 0.5\n{CORES}")
    assert kernel.value("len(seen), {threads for _, threads in seen.values()}") == "(4, {1})"


@pytest.mark.slow
def test_only_a_rank_looks_like_a_script_under_torchrun(new_kernel):
    kernel = new_kernel()
    kernel.run("import os, sys\nnbc.init(local_nodes=2, cpus=1)")
    code = "seen = hasattr(sys, 'ps1'), 'TORCHELASTIC_RUN_ID' in os.environ, os.environ.get('GROUP_RANK')"
    kernel.run(f"%%remote --ranks 2\n{code}")
    assert kernel.value("list(seen.values())") == "[(False, True, '0'), (False, True, '1')]"
    kernel.run(f"%%remote\n{code}")
    assert kernel.value("seen") == "(True, False, None)"
