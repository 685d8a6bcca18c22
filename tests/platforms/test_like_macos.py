"""The notebook's machine needs nothing of Linux. These run on a stand-in for macOS, not on a Mac."""

import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import macos
from tests.support.waiting import cluster_processes, is_running, until

pytestmark = pytest.mark.slow

LINUX_ONLY = [
    "open('/proc/self/stat')",
    "os.stat('/sys/fs/cgroup')",
    "os.listdir('/proc')",
    "os.memfd_create('a')",
    "os.sched_getaffinity(0)",
    "ctypes.CDLL(None).prctl",
    "fcntl.fcntl(os.pipe()[0], 10, 9)",
    "socket.socketpair(type=socket.SOCK_SEQPACKET)",
    "socket.socket(socket.AF_UNIX).bind(f'\\0nbcluster-test-{os.getpid()}')",
    "socket.socketpair(type=socket.SOCK_DGRAM)[0].send(bytes(3000))",
]
ALLOWED = f"""
import ctypes, fcntl, os, socket

def allowed():
    found = []
    for call in {LINUX_ONLY!r}:
        try:
            eval(call, dict(ctypes=ctypes, fcntl=fcntl, os=os, socket=socket))
            found.append(call)
        except (AttributeError, FileNotFoundError):
            pass
        except OSError as error:
            assert error.strerror in ("Invalid argument", "Protocol not supported", "Message too long"), error
    return found
"""


@pytest.fixture
def run(run_script):
    return lambda source, **env: run_script(source, env=macos.environment() | env)


def test_cells_run_where_the_kernel_and_its_workers_have_none_of_linuxs_calls(new_kernel):
    kernel = new_kernel(env=macos.environment())
    kernel.run(f"{ALLOWED}\nnbc.init(cpus=1)\ndata = bytes(3_000_000)")
    assert kernel.value("allowed()") == kernel.value("%%remote\nallowed()") == "[]"
    cell = kernel.run("%%remote --cpus 1 --memory 1GB\ntwice = data * 2\nprint('é' * 5000)")
    assert (cell.stdout, kernel.value("len(twice)")) == ("é" * 5000 + "\n", "6000000")


def test_a_process_has_ended_before_it_is_reaped_and_setting_the_clock_ends_none(run):
    source = """
        import os, subprocess, psutil
        from nbcluster.protocol.settings import Parent

        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        known = Parent.of(child.pid)
        print("lives", known.lives())
        print("another with its id", Parent(child.pid, Parent.of(os.getppid()).birth).lives())
        before = psutil.Process(child.pid).create_time()
        psutil._psplatform.boot_time = lambda booted=psutil.boot_time(): booted + 3600
        assert psutil.Process(child.pid).create_time() != before
        print("an hour on", known.lives())
        child.stdin.close()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        print("zombie", known.lives())
        child.wait()
        print("reaped", known.lives())
    """
    assert (
        run(source) == "lives True\nanother with its id False\nan hour on True\nzombie False\nreaped False\n"
    )


def test_a_machine_is_the_same_under_another_name(run):
    source = """
        import os, socket
        from nbcluster import system
        socket.gethostname = lambda: os.environ["NAME"]
        print(system.machine_id())
    """
    assert run(source, NAME="laptop.local") == run(source, NAME="dhcp-7.example.org") != "\n"


def test_the_limit_on_open_files_is_raised_as_far_as_the_system_lets_it(run):
    source = """
        import resource
        from nbcluster import system
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        print(system.raise_descriptor_limit())
    """
    assert 4096 <= int(run(source)) <= 10240


def test_a_temporary_folder_whose_name_takes_many_bytes_leaves_room_for_sockets(run):
    with tempfile.TemporaryDirectory(prefix="é" * 35, dir="/tmp") as folder:
        source = "nbc.init(cpus=1); print(len(nbc.remote(bytes).remote(10**6).result()))"
        assert run(source, TMPDIR=folder) == "1000000\n"


def test_work_that_overfills_a_workers_socket_goes_on_without_a_tick(run):
    source = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[2])!r})
        from tests.node.test_worker_pool import Node

        node = Node()
        lease = node.open()
        worker = node.worker_of(lease)
        tasks = [node.run(lease, len, bytes(size)) for size in [20_000, 3_000, 50_000] * 40]
        print(bool(worker._unsent_assignments), sum(map(node.result, tasks)))
        node.end()
    """
    assert run(source) == f"True {73_000 * 40}\n"


@pytest.mark.parametrize("killed", ["owner", "node"])
def test_a_worker_that_holds_the_gil_ends_with_its_owner_or_its_node(script, killed):
    source = """
        import subprocess, sys

        @nbc.remote(retries=0)
        def work():
            subprocess.Popen(["sleep", "600"])
            print("started", flush=True)
            sum(range(10**12))

        nbc.init(cpus=1)
        print(nbc.nodes()[0].pid, flush=True)
        ref = work.remote()
        sys.stdin.readline()
    """
    owner = script(source, env=macos.environment())
    node = psutil.Process(int(owner.stdout.readline()))
    assert owner.stdout.readline() == "started\n"
    ending = cluster_processes(owner.pid) if killed == "owner" else node.children(recursive=True)
    until(lambda: any(each.cpu_times().user > 1 for each in node.children()))
    os.kill(owner.pid if killed == "owner" else node.pid, signal.SIGKILL)  # The owner stays a zombie.
    try:
        until(lambda: not any(map(is_running, ending)), timeout=10)
    finally:
        for process in filter(is_running, ending):
            process.kill()
