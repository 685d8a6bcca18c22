"""The embedded cluster: it starts on first use, stays private, and leaves nothing behind."""

import os
import re
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import nbcluster as nbc
from tests.support.waiting import cluster_processes, is_running, named, until

pytestmark = pytest.mark.slow


@pytest.fixture
def private_tmp():
    """Short enough for the cluster to keep its sockets in."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield folder


def test_a_plain_script_needs_no_guard_and_no_init(run_script, tmp_path, private_tmp):
    (tmp_path / "beside.py").write_text("FACTOR = 3\n")
    source = """
        import dataclasses, sys
        import beside
        print("top of the script")

        @dataclasses.dataclass
        class Point:
            x: int

        @nbc.remote
        def scale(point):
            print("in a task")
            return Point(point.x * beside.FACTOR)

        print(scale.remote(Point(2)).result() == Point(6), {"IPython", "ipywidgets"} & set(sys.modules))
    """
    assert run_script(source, env={"TMPDIR": private_tmp}) == "top of the script\nin a task\nTrue set()\n"
    assert os.listdir(private_tmp) == []


BUSY = """
    import os, subprocess, sys, time

    @nbc.remote
    def work(data):
        subprocess.Popen(["sleep", "600"])
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        os.system("setsid sleep 600 &")
        print("started", flush=True)
        sum(range(10**12))  # It never lets go of the GIL.

    nbc.init(cpus=1, store_memory="1MB")
    refs = [nbc.put(bytes(700_000)), work.remote(bytes(700_000))]
    sys.stdin.readline()
"""


@pytest.mark.parametrize("ending", ["SIGKILL", "exit"])
def test_nothing_is_left_five_seconds_after_the_owner_ends(script, private_tmp, ending):
    owner = script(BUSY, env={"TMPDIR": private_tmp})
    assert owner.stdout.readline() == "started\n"
    until(lambda: len(named("sleep", cluster_processes(owner.pid))) == 3)
    processes = cluster_processes(owner.pid)
    assert os.listdir(private_tmp)
    assert not [
        each
        for process in (*processes, psutil.Process(owner.pid))
        for each in process.net_connections("inet")
    ]
    owner.kill() if ending == "SIGKILL" else owner.stdin.close()
    owner.wait()
    # Shared memory is nameless, so it ends with the last process that has it.
    until(lambda: not any(map(is_running, processes)) and not os.listdir(private_tmp), timeout=5)


def test_interrupting_the_owners_process_group_spares_the_cluster(run_script):
    source = """
        import os, signal, time
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        nbc.init(cpus=1)
        ref = nbc.put("kept")
        worker = nbc.remote(os.getpid).remote().result()
        try:
            os.killpg(0, signal.SIGINT)
            time.sleep(60)
        except KeyboardInterrupt:
            print(nbc.remote(lambda text: (text, os.getpid() == worker)).remote(ref).result())
    """
    assert run_script(source) == "('kept', True)\n"


def test_init_again_does_nothing_or_says_how_to_restart(cluster):
    cluster(cpus=1, resources={"licence": 2}, labels={"zone": "a"}, memory="1GB")
    (node,) = nbc.nodes()
    assert (node.labels, nbc.resources().total) == (
        {"zone": "a"},
        {"cpus": 1, "gpus": len(node.gpus), "memory": 10**9, "licence": 2},
    )
    nbc.init(cpus="1", resources={"licence": 2.0}, labels={"zone": "a"}, memory=10**9)
    nbc.init()
    with pytest.raises(nbc.ClusterError, match=r"nbc\.shutdown\(\)"):
        nbc.init(cpus=2)
    assert nbc.nodes()[0].pid == node.pid


def test_shutdown_fails_what_was_pending_and_a_new_cluster_refuses_old_refs(cluster):
    cluster(cpus=1)
    length = nbc.remote(len)
    done, pending = length.remote("ab"), nbc.remote(time.sleep).remote(600)
    assert done.result() == 2
    nbc.shutdown()
    nbc.shutdown()
    assert not cluster_processes()
    with pytest.raises(nbc.ClusterLostError, match="shut down"):
        pending.result()
    assert length.remote("abc").result() == 3
    with pytest.raises(nbc.ClusterLostError, match="shut down"):
        length.remote(done)


def test_with_no_local_node_nothing_runs_here(cluster):
    cluster(local_nodes=0)
    assert nbc.nodes() == []
    with pytest.raises(nbc.UnschedulableError, match="no nodes"):
        nbc.remote(len).remote("").result()


@pytest.mark.parametrize(
    ("options", "error"),
    [({"num_cpus": 1}, TypeError), ({"cpus": 0}, ValueError), ({"cpu_ids": "9999"}, ValueError)],
)
def test_bad_settings_start_nothing(cluster, options, error):
    with pytest.raises(error, match="cpu"):
        cluster(**options)
    assert not cluster_processes()


def test_killing_a_node_ends_its_workers_and_their_subprocesses(cluster, gate):
    cluster(cpus=1)
    ref = nbc.remote(lambda: os.system("sleep 600 &") or gate.pause(), retries=0).remote()
    gate.reached()
    node = psutil.Process(nbc.nodes()[0].pid)
    below = node.children(recursive=True)
    node.send_signal(signal.SIGKILL)
    until(lambda: not any(map(is_running, below)))
    with pytest.raises(nbc.WorkerLostError, match="lost with node local"):
        ref.result(timeout=60)


def test_the_examples_in_the_manual_run(run_script):
    page = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 4 and run_script("\n".join(examples)) == ""
