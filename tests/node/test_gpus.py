"""GPUs through the real NVML bindings, against a stand-in for the driver's library. CUDA is not involved."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import nbcluster as nbc
from tests.support.needs import need
from tests.support.waiting import until

GIB = 2**30


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    need("cc")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).parents[1] / "support" / "nvml_standin.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def driver(library, monkeypatch, tmp_path):
    """Four GPUs for the processes that the test starts. `driver(gpu, pid)` has a process fill one."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_USER", str(tmp_path / "user"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def fill(gpu, pid=1):
        (tmp_path / "next").write_text(f"{gpu} {pid}")
        (tmp_path / "next").replace(tmp_path / "user")

    return fill


@nbc.remote
def seen(gate=None):
    devices = os.environ["CUDA_VISIBLE_DEVICES"]
    return gate.pause(devices) if gate else devices


SPELLINGS = {
    None: [0, 1, 2, 3],
    "": [],
    "-1": [],
    "NoDevFiles": [],
    "2": [2],
    "3,1": [1, 3],
    " 0, 2 ": [0, 2],
    "0,2,": [0, 2],
    "0,2,-1,1": [0, 2],
    "1,9,2": [1],
    "1gpu": [1],
    "1,1": [],
    "GPU-2abcdef0-0000-0000-0000-000000000000": [2],
    "GPU-3a,GPU-1": [1, 3],
    "GPU-": [],
    "GPU-1,GPU-9,GPU-2": [1],
    "GPU-1,2": [1],
    "2,GPU-1": [2],
    "MIG-aaaa,MIG-bbbb": [0, 1],
    "MIG-GPU-0abcdef0/1/0": [0],
}
DISCOVER = """
import json, os, sys
from nbcluster.node.gpus import Devices
for env in json.loads(sys.argv[1]):
    os.environ.update(env)
    devices = Devices(None, 0)
    ids = [gpu.index for gpu in devices.gpus]
    print(json.dumps([ids, devices.environment(ids)["CUDA_VISIBLE_DEVICES"], devices.problem]))
    for name in env:
        del os.environ[name]
"""


def discover(*environments):
    out = subprocess.check_output([sys.executable, "-c", DISCOVER, json.dumps(environments)], text=True)
    return [json.loads(line) for line in out.splitlines()]


def test_every_spelling_of_an_inherited_setting(driver):
    found = discover(*({} if text is None else {"CUDA_VISIBLE_DEVICES": text} for text in SPELLINGS))
    assert {text: ids for text, (ids, _, _) in zip(SPELLINGS, found, strict=True)} == SPELLINGS
    for text, (ids, exported, problem) in zip(SPELLINGS, found, strict=True):
        assert exported == (text if "MIG" in str(text) else ",".join(map(str, ids)))
        assert ("CUDA_VISIBLE_DEVICES" in problem) == (not ids)


def test_a_driver_that_is_not_loaded_or_refuses_a_card_is_normal(driver):
    unloaded, refusing, empty = discover(
        {"STANDIN_INIT": "9"}, {"STANDIN_REFUSED": "1"}, {"STANDIN_GPUS": "0"}
    )
    assert unloaded[0] == empty[0] == [] and "no usable NVIDIA driver" in unloaded[2]
    assert refusing[0] == [0, 2, 3]


def test_inherited_gpus_keep_the_numbers_of_nvidia_smi(driver, cluster, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-3,GPU-1")
    with pytest.raises(ValueError, match="GPU 0, but this process may use GPU 1,3"):
        cluster(gpu_ids=[0])
    cluster(cpus=2, simulate_gpus=4)
    gpus = [(gpu.index, gpu.uuid[:5], gpu.name, gpu.memory, gpu.simulated) for gpu in nbc.nodes()[0].gpus]
    assert gpus == [(n, f"GPU-{n}", "Stand-in 16GB", 16 * GIB, False) for n in (1, 3)]
    requests = [{}, {"gpus": 2}, {"gpu_ids": 3}, {"gpu_ids": [3, 1]}]
    assert [seen.options(**request).remote().result() for request in requests] == ["", "1,3", "3", "3,1"]
    assert nbc.remote(os.getenv).remote("CUDA_DEVICE_ORDER").result() == "PCI_BUS_ID"


def test_a_gpu_that_another_program_fills_is_skipped_until_it_is_freed(driver, cluster):
    driver(0)
    cluster(cpus=2, gpu_ids=[0, 1])
    assert seen.options(gpus=1).remote().result() == "1"
    assert seen.options(gpu_memory="8GB").remote().result() == "1"
    assert seen.options(gpu_ids=0).remote().result() == "0"
    assert seen.options(gpu_ids=0, gpu_memory="1GB").remote().result() == "0"
    both = seen.options(gpus=2).remote()
    assert "other programs fill 15 GB of GPU 0's 17.2 GB" in nbc.why(both)
    driver(0, os.getpid())  # The notebook's own use does not count.
    assert both.result(timeout=60) == "0,1"
    assert [(gpu.used, gpu.others) for gpu in nbc.nodes()[0].gpus] == [(14 * GIB, 0), (0, 0)]


def test_gpus_without_metrics_can_still_be_granted(driver, cluster, monkeypatch):
    monkeypatch.setenv("STANDIN_SPARSE", "1")
    cluster(cpus=1, gpu_ids=2)
    assert [(gpu.memory, gpu.utilization) for gpu in nbc.nodes()[0].gpus] == [(None, None)]
    assert seen.options(gpus=0.5).remote().result() == "2"
    with pytest.raises(nbc.UnschedulableError, match="no GPU here reports its memory"):
        seen.options(gpu_memory="1GB").remote().result()


def test_a_simulated_gpu_never_exposes_a_real_one(driver, cluster, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cluster(cpus=1, simulate_gpus=1)
    exported = seen.options(gpus=1).remote().result()
    assert discover({"CUDA_VISIBLE_DEVICES": exported})[0][0] == []


def test_fractions_and_gpu_memory_share_a_gpu_up_to_its_whole(driver, cluster, gate):
    cluster(cpus=4, gpu_ids=[0, 1])
    halves = [seen.options(gpus=0.5).remote(gate) for _ in range(2)]
    assert sorted(gate.reached(2)) == ["0", "1"]
    fits, too_large = (seen.options(gpu_memory=size).remote(gate) for size in ("8GiB", "9GiB"))
    gate.reached(3)
    assert "GPU 0-1 are held by" in nbc.why(too_large) and nbc.resources().free["gpus"] == 0.5
    gate.open()
    nbc.get([*halves, fits, too_large])
    until(lambda: nbc.resources().free["gpus"] == 2)


def test_a_warm_worker_is_reused_and_gone_before_another_process_gets_its_gpu(driver, cluster):
    cluster(cpus=2, gpu_ids=0)
    pid = nbc.remote(os.getpid, gpus=1)
    warm = pid.remote().result()
    assert pid.remote().result() == warm != nbc.remote(os.getpid).remote().result()
    assert not nbc.remote(os.path.exists, gpus=1, env={"OTHER": 1}).remote(f"/proc/{warm}").result()
