import os
from contextlib import ExitStack, contextmanager

import pytest

import nbcluster as nbc
from tests.support.kernel import Kernel
from tests.support.waiting import cluster_processes, is_running, until

pytest.register_assert_rewrite("tests.support.differential")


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
    yield _module_kernel
    _module_kernel.run(
        "%cluster cancel\n"
        "from nbcluster.jupyter import workspaces\n"
        "for name in list(workspaces.current[0].by_name): workspaces.close(name, discard=True)\n"
        "%reset -f"
    )
