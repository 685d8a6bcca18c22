"""Asking a real Slurm for nodes."""

import json
import os
import signal
import stat

import pytest

from tests.support import engine_suite
from tests.support.hosts import command_lines_and_environments
from tests.support.waiting import until

OFFERS = "[[n.name, n.cpus, len(n.cpu_ids), n.memory, [gpu.index for gpu in n.gpus]] for n in nbc.nodes()]"


@pytest.mark.slow
def test_nodes_offer_exactly_their_allocation(slurm):
    kernel = slurm.kernel
    kernel.run(
        "nbc.add_nodes('slurm', nodes=2, cpus=1, gpus=1, memory='500MiB', time='1.5h', partition='main',\n"
        "              account='lab', setup=DRIVER, sbatch_args=['--comment', 'a; $(b) \"c\"'])\n"
        "nbc.wait_for_nodes(2, timeout=80)"
    )
    assert slurm.jobs("%D|%l|%P|%a|%k") == ['2|1:30:00|main|lab|a; $(b) "c"']
    assert kernel.get(OFFERS) == [[name, 1, 1, 500 * 2**20, [0]] for name in ("n1", "n2")]
    assert kernel.get("nbc.on_each_node(lambda: os.environ['SLURMD_NODENAME'])") == {"n1": "n1", "n2": "n2"}

    (file,) = (slurm.lab.folder / "state").glob("nbcluster/slurm-*/cluster.json")
    assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(file.parent.stat().st_mode)) == (0o600, 0o700)
    (job,) = slurm.jobs("%i")
    seen = [slurm.login.run("scontrol", "write", "batch_script", job, "-")]
    seen += [log.read_text() for log in file.parent.glob("*.log")]
    seen += command_lines_and_environments(slurm.login.cluster_processes())
    assert not [text for text in seen for key in json.loads(file.read_text())["keys"].values() if key in text]

    kernel.run("nbc.remove_nodes('n2')")
    assert kernel.get("nbc.on_each_node(lambda: 1)") == {"n1": 1}
    kernel.run("nbc.remove_nodes('slurm')")
    until(lambda: not slurm.jobs())


def test_a_rejected_job_shows_slurms_message(slurm):
    error = slurm.kernel.attempt("nbc.add_nodes('slurm', partition='nope')").error
    assert error.startswith("ClusterError: Pool slurm could not start") and "invalid partition" in error


@pytest.mark.slow
def test_why_gives_the_pending_reason_and_a_killed_kernel_leaves_no_job(slurm):
    kernel = slurm.notebook()
    kernel.run("nbc.init(local_nodes=0); nbc.add_nodes('slurm', partition='closed', name='never', gpus=1)")
    kernel.run("ref = nbc.remote(abs).options(gpus=1).remote(-1)")
    kernel.wait("'is pending (PartitionDown)' in nbc.why(ref)")
    assert "Pool never: Slurm job" in kernel.attempt("nbc.wait_for_nodes(1, timeout=0.1)").error
    assert (
        "no node has more than 1 GPU"
        in kernel.attempt("nbc.remote(abs).options(gpus=2).remote(1).result()").error
    )

    kernel.run("nbc.add_nodes('slurm', setup=DRIVER); nbc.wait_for_nodes(1)")
    assert kernel.get(OFFERS)[0][-1] == []  # It sees the machine's GPUs, but was given none.
    assert sorted(slurm.jobs()) == ["PENDING", "RUNNING"]
    os.kill(kernel.pid, signal.SIGKILL)
    until(lambda: not slurm.jobs())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("setup='echo no such module >&2; exit 3'", "no such module"),
        (
            "gpus=1, setup=DRIVER + ' STANDIN_INIT=9'",
            "allocated 1 GPU, but no",
        ),
    ],
    ids=["setup", "driver"],
)
def test_a_failed_job_shows_its_state_and_log(slurm, options, words):
    slurm.kernel.run(f"nbc.add_nodes('slurm', {options}); ref = nbc.remote(abs).remote(-1)")
    for code, kind in (("ref.result()", "UnschedulableError"), ("nbc.wait_for_nodes(1)", "ClusterError")):
        error = slurm.kernel.attempt(code).error
        assert error.startswith(kind) and "ended as FAILED" in error and words in error


@pytest.mark.slow
def test_it_passes_the_tests_of_every_engine(slurm):
    engine_suite.check(slurm.login, "slurm", {"cpus": 1}, "squeue -h -o %i")
