"""Pools in the actors of a real Ray. The kernel, and so all of Ray, runs under tests/bin/loopback-only."""

import os
import signal
import sys

import pytest

from tests.support import engine_suite
from tests.support.hosts import BIN, Host, end, need_namespaces
from tests.support.lab import new_lab
from tests.support.waiting import is_running, until

pytestmark = pytest.mark.slow
START = (
    "start --head --block --port=6379 --node-ip-address=127.0.0.2 --num-cpus=3 --num-gpus=1 "
    "--include-dashboard=false --object-store-memory=100000000 --disable-usage-stats"
)
RAY = [sys.executable, "-u", "-m", "ray.scripts.scripts"]
FREE = "[ray.available_resources().get(name, 0) for name in ('CPU', 'GPU')]"


@pytest.fixture(scope="module")
def _site():
    need_namespaces(modules=["ray"])
    with new_lab() as lab:
        kernel = lab.notebook(Host(lab.here.folder, prefix=[str(BIN / "loopback-only")]))
        host = Host(lab.here.folder, holder=kernel.get("os.getpid()"))
        lab.stack.callback(lambda: end([each for each in host.processes() if each.pid != host.holder]))
        kernel.run(f"import subprocess, sys; RAY, START = {RAY!r}, {START.split()!r}")
        # Newer releases want a token. It goes into the throw-away home that loopback-only made.
        kernel.run("subprocess.run([*RAY, 'get-auth-token', '--generate'], capture_output=True);")
        kernel.run(
            "starter = subprocess.Popen(RAY + START, stdout=(out := open('ray.out', 'w')), stderr=out)"
        )
        printed = (lab.here.folder / "ray.out").read_text
        until(lambda: "will now block" in printed() or kernel.get("starter.poll() is not None"), 100)
        assert "will now block" in printed(), printed()
        kernel.run("import ray; ray.init('127.0.0.2:6379', log_to_driver=False)")
        yield kernel, host


@pytest.fixture
def kernel(_site):
    kernel, host = _site
    kernel.run("nbc.init(local_nodes=0)")
    yield kernel
    kernel.run("nbc.shutdown(discard=True)")
    until(lambda: not host.cluster_processes())
    kernel.wait(f"{FREE} == [3, 1]")


def test_nodes_run_in_actors_that_hold_their_resources(kernel):
    kernel.run("nbc.add_nodes('ray', address='127.0.0.2:6379', nodes=2, cpus=1); nbc.wait_for_nodes(2, 80)")
    kernel.wait(f"{FREE} == [1, 1]")
    assert kernel.get("[[node.cpus, len(node.gpus)] for node in nbc.nodes()]") == [[1, 0], [1, 0]]
    assert len(set(kernel.get("nbc.on_each_node(os.getpid)").values())) == 2
    kernel.run("nbc.remove_nodes('ray')")
    kernel.wait(f"{FREE} == [3, 1]")


def test_a_pool_waits_for_ray_visibly_and_gives_its_gpu_back(kernel):
    kernel.run("rival = ray.remote(type('Rival', (), {})).options(num_gpus=1, num_cpus=0).remote()")
    kernel.wait(f"{FREE} == [3, 0]")
    kernel.run("nbc.add_nodes('ray', gpus=1, simulate_gpus=1, max_nodes=1, idle='3s')")
    kernel.run("ref = nbc.remote(lambda: nbc.context().gpu_ids).options(gpus=1).remote()")
    kernel.wait("'Ray has been asked for an actor with 1 CPU and 1 GPU' in nbc.why(ref)")
    kernel.run("ray.kill(rival)")
    assert kernel.get("ref.result()") == [0]
    kernel.wait(f"not nbc.nodes() and {FREE} == [3, 1]")


def test_when_an_actor_dies_its_node_ends_and_the_work_gets_another(kernel):
    kernel.run("nbc.add_nodes('ray')")
    kernel.run("ref = nbc.remote(lambda: nbc.context().attempt or time.sleep(600)).remote()")
    kernel.wait("[task.state for task in nbc.tasks()] == ['running'] and nbc.tasks()[0].pid", 90)
    node, actor = kernel.get("import psutil\n[pid := nbc.nodes()[0].pid, psutil.Process(pid).ppid()]")
    os.kill(actor, signal.SIGKILL)
    until(lambda: not is_running(node))
    assert kernel.get("ref.result()") == 1


def test_no_actor_outlives_a_killed_program(kernel):
    script = "import nbcluster as n, time; n.init(local_nodes=0); n.add_nodes('ray'); n.wait_for_nodes(1)"
    script += "; print(flush=True); time.sleep(600)"
    kernel.run(f"program = subprocess.Popen([sys.executable, '-c', {script!r}], stdout=subprocess.PIPE)")
    kernel.run("program.stdout.readline()")
    kernel.wait(f"{FREE} == [2, 1]")
    kernel.run("program.kill(); program.wait()")
    kernel.wait(f"{FREE} == [3, 1]")


def test_an_address_without_a_ray_is_refused_at_once(kernel):
    error = kernel.attempt("nbc.add_nodes('ray', address='127.0.0.1:1')").error
    assert "Ray cannot be reached at 127.0.0.1:1" in error


def test_it_passes_the_tests_of_every_engine(_site):
    kernel, host = _site
    prefix = ["nsenter", "--net", f"--target={host.holder}"]
    beside = Host(host.folder, prefix=prefix, env=kernel.get("dict(os.environ)"))
    listing = f"pgrep --ns {host.holder} --nslist net -f '^ray::NodeActor'"
    engine_suite.check(beside, "ray", {"address": "127.0.0.2:6379"}, listing)
