"""With torch on a real NVIDIA card. These skip without one."""

import os
import shutil
import subprocess

import pytest

import nbcluster as nbc
from tests.support.waiting import until

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def card(cluster):
    if not shutil.which("nvidia-smi") or not pytest.importorskip("torch").cuda.device_count():
        pytest.skip("needs an NVIDIA GPU")
    cluster(cpus=2)
    return nbc.nodes()[0].gpus[0]


@nbc.remote
def devices():
    import torch

    return [str(torch.cuda.get_device_properties(n).uuid) for n in range(torch.cuda.device_count())]


@nbc.remote
class Holder:
    def fill(self, size):
        import torch

        self.tensor = torch.ones(size, dtype=torch.uint8, device="cuda")
        return os.getpid()


def test_cuda_sees_the_card_that_nvidia_smi_gives_that_number(card):
    query = ["nvidia-smi", f"--id={card.index}", "--query-gpu=uuid", "--format=csv,noheader"]
    assert subprocess.check_output(query, text=True).strip() == card.uuid
    assert devices.options(gpu_ids=card.index).remote().result() == [card.uuid.removeprefix("GPU-")]


def test_work_that_asked_for_no_gpu_sees_none():
    assert devices.remote().result() == []


def test_a_result_computed_on_the_card_comes_back():
    @nbc.remote(gpus=1)
    def square():
        import torch

        return torch.arange(4.0, device="cuda") ** 2

    assert square.remote().result().tolist() == [0, 1, 4, 9]


def test_halves_share_a_card(card):
    holders = [Holder.options(gpus=0.5, gpu_ids=card.index).remote() for _ in range(2)]
    assert len(set(nbc.get([holder.fill.remote(1) for holder in holders]))) == 2


def test_our_own_use_is_not_taken_for_other_programs_and_is_freed(card):
    def now():
        return nbc.nodes()[0].gpus[0]

    holder = Holder.options(gpu_ids=card.index).remote()
    holder.fill.remote(2**30).result()
    until(lambda: now().used > card.used + 2**30)
    assert now().others < card.others + 2**30
    nbc.kill(holder)
    until(lambda: now().used < card.used + 2**30)
