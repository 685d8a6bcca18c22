import os
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import ExitStack, contextmanager

import pytest

import nbcluster as nbc
from tests.support import accelerator
from tests.support.gates import Gate
from tests.support.kernel import Kernel
from tests.support.lab import new_lab
from tests.support.needs import need
from tests.support.slurm import Slurm
from tests.support.waiting import cluster_processes, is_running, until

pytest.register_assert_rewrite("tests.support.differential")
LONG_FILES = """
    tests/jupyter/execution/test_cases.py
    tests/launch/test_kubernetes.py
    tests/launch/test_bare_machines.py
    tests/jupyter/execution/test_distributed_training.py
    tests/transport/test_faults.py
    tests/jupyter/execution/test_trainers.py
    tests/values/test_programs.py
    tests/test_examples_in_docs.py
    tests/launch/test_slurm_over_time.py
    tests/gpu/test_traffic.py
    tests/jupyter/execution/test_fine_tuning.py
    tests/test_short_storm.py
    tests/jupyter/panel/test_in_a_browser.py
    tests/launch/test_ray.py
    tests/jupyter/output/test_output_in_a_browser.py
    tests/scheduler/test_simulation.py
    tests/launch/test_ssh.py
    tests/jupyter/execution/test_differential.py
    tests/launch/test_slurm.py
    tests/jupyter/execution/test_stopping.py
    tests/files/test_returning.py
    tests/gpu/test_errors.py
    tests/jupyter/execution/test_workspaces.py
    tests/store/test_other_machines.py
    tests/jupyter/execution/test_generated.py
    tests/node/test_limits.py
    tests/api/test_recomputing.py
    tests/gpu/test_arrays.py
""".split()  # noqa: SIM905
"""They start first, so that no core idles at the end. Those that mostly wait are between those that work."""


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would order the files by their number of tests.
    # Idle threads of torch and numpy spin by default. With more processes than cores, they spin while the
    # thread that they wait for has no core, and training takes several times as long.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test reads or writes the settings, cluster files or logs of whoever runs it."""
    home = tmp_path_factory.mktemp("home")
    for name in ("JUPYTER_CONFIG_DIR", "IPYTHONDIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        os.environ[name] = str(home / name.lower())
    for name in ("NBCLUSTER_CLUSTER", "NBCLUSTER_CONFIG"):
        os.environ.pop(name, None)
    return home


@contextmanager
def leaving_nothing():
    """Shut this process's cluster down afterwards, and see that all its processes end."""
    nbc.shutdown(discard=True)
    try:
        yield
    finally:
        processes = cluster_processes()
        nbc.shutdown(discard=True)
        until(lambda: not any(map(is_running, processes)))


@pytest.fixture
def cluster():
    """`cluster(cpus=2)` starts a cluster of this test's own. It takes `nbc.init`'s options."""
    with leaving_nothing():
        yield nbc.init


@pytest.fixture(scope="module")
def _module_cluster():
    with leaving_nothing():
        yield


@pytest.fixture
def shared_cluster(_module_cluster):
    """Two CPUs and two simulated GPUs, kept between the tests of a module. A test must give all back."""
    options = {"cpus": 2, "simulate_gpus": 2, "gpu_ids": []}
    nbc.init(**options)
    yield
    until(lambda: (resources := nbc.resources()).free == resources.total)


@pytest.fixture
def new_kernel(tmp_path):
    """`new_kernel()` starts a real kernel in `tmp_path`, with the extension loaded and `nbc` imported."""
    with ExitStack() as stack:

        def start(cwd=tmp_path, env=None):
            kernel = Kernel(cwd, env)
            stack.callback(kernel.close)
            kernel.run("%load_ext nbcluster\nimport nbcluster as nbc")
            return kernel

        yield start


@pytest.fixture(scope="module")
def _module_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(_module_kernel):
    """A kernel with `shared_cluster`'s cluster, kept between the tests of a module. It has no variables."""
    _module_kernel.run(
        "%load_ext nbcluster\nimport nbcluster as nbc\nnbc.init(cpus=2, simulate_gpus=2, gpu_ids=[])"
    )
    _module_kernel.until_all_is_free()
    yield _module_kernel
    _module_kernel.clean_up()


@pytest.fixture
def new_gate(tmp_path):
    """`new_gate()` makes a Gate that opens when the test ends, so a failure leaves no work behind."""
    gates = []

    def make():
        gates.append(Gate(tmp_path, f"gate{len(gates)}"))
        return gates[-1]

    yield make
    for gate in gates:
        gate.open()


@pytest.fixture
def gate(new_gate):
    return new_gate()


@pytest.fixture
def interrupt():
    """`interrupt()` is Ctrl-C for this process, even if it was started in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def script(tmp_path):
    """`script(source)` starts a plain Python program in `tmp_path`, with `nbc` imported."""
    started = []

    def start(source, env=None, prefix=()):
        path = tmp_path / f"program{len(started)}.py"
        path.write_text("import nbcluster as nbc\n" + textwrap.dedent(source))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*prefix, sys.executable, str(path)]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, env=os.environ | (env or {}), text=True, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_script(script):
    """Runs a program to its end, which must be clean, and returns what it printed."""

    def run(*args, **kwargs):
        process = script(*args, **kwargs)
        out, err = process.communicate(timeout=120)
        assert (process.returncode, err) == (0, "")
        return out

    return run


@pytest.fixture
def with_small_tmpfs():
    """A command prefix that gives a program its own view of a folder, as a tmpfs of some size."""
    need("unshare", "mount")
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    mount = 'mount -t tmpfs -o "size=$1" tmpfs "$2" && shift 2 && exec "$@"'
    return lambda folder, size: ["unshare", "-rm", "sh", "-c", mount, "sh", size, str(folder)]


@pytest.fixture
def lab():
    """Nothing runs in it yet. The test's own process may connect; it is disconnected afterwards."""
    nbc.shutdown(discard=True)
    with new_lab() as lab:
        yield lab
        nbc.shutdown(discard=True)


@pytest.fixture(scope="module")
def _module_lab():
    with new_lab() as lab:
        lab.the_head, lab.the_node = lab.head(), lab.node("a")
        yield lab


@pytest.fixture
def running_lab(_module_lab):
    """A head and node `a`, with one CPU, that the tests of a module share."""
    nbc.shutdown(discard=True)
    yield _module_lab
    nbc.shutdown(discard=True)


@pytest.fixture(scope="module")
def _module_slurm():
    with new_lab() as lab:
        slurm = Slurm(lab)
        slurm.kernel = slurm.notebook()
        yield slurm


@pytest.fixture
def slurm(_module_slurm):
    """Its `kernel` has a cluster with no node. No job, process or key file may be left afterwards."""
    _module_slurm.kernel.run("nbc.init(local_nodes=0)")
    yield _module_slurm
    _module_slurm.kernel.run("nbc.shutdown(discard=True)")
    _module_slurm.wait_until_clean()


@pytest.fixture(scope="module", params=accelerator.DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def _module_gpu_kernel(device, tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"), accelerator.environment(device))
    yield kernel
    kernel.close()


@pytest.fixture
def gpu_kernel(_module_gpu_kernel, device):
    """Like `kernel`, with torch, a device and `accelerator.prelude`'s names."""
    start = f"%load_ext nbcluster\nimport nbcluster as nbc\n{accelerator.init(device)}"
    _module_gpu_kernel.run(f"{start}\n{accelerator.prelude(device)}", timeout=170)
    _module_gpu_kernel.until_all_is_free()
    yield _module_gpu_kernel
    _module_gpu_kernel.clean_up()
