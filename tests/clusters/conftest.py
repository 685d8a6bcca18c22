import pytest

import nbcluster as nbc
from tests.support.lab import new_lab
from tests.support.slurm import Slurm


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
