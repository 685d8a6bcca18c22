"""GPUs through the real NVML bindings, against a stand-in for the driver's library. CUDA is not involved."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nbcluster as nbc
from tests.support.needs import need
from tests.support.waiting import until

pytestmark = pytest.mark.slow

GIB = 2**30
STRANGER = 1


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    need("cc")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).parents[1] / "support" / "nvml_standin.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def driver(library, monkeypatch, tmp_path):
    """Four GPUs for the processes that the test starts. `driver((gpu, pid, gib), ...)` says who uses them."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_USER", str(tmp_path / "user"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def fill(*users):
        (tmp_path / "next").write_text("".join(f"{gpu} {pid} {int(gib * 1024)}\n" for gpu, pid, gib in users))
        (tmp_path / "next").replace(tmp_path / "user")

    return fill


@nbc.remote
def seen(gate=None):
    devices = os.environ["CUDA_VISIBLE_DEVICES"]
    return gate.pause(devices) if gate else devices


def readings():
    """The GiB in use on each GPU, in all and by other programs."""
    return [(gpu.used / GIB, gpu.others / GIB) for gpu in nbc.nodes()[0].gpus]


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
    driver((0, STRANGER, 14))
    cluster(cpus=2, gpu_ids=[0, 1])
    assert seen.options(gpus=1).remote().result() == "1"
    assert seen.options(gpu_memory="8GB").remote().result() == "1"
    assert seen.options(gpu_ids=0).remote().result() == "0"
    assert seen.options(gpu_ids=0, gpu_memory="1GB").remote().result() == "0"
    both = seen.options(gpus=2).remote()
    assert "other programs fill 15 GB of GPU 0's 17.2 GB" in nbc.why(both)
    driver()
    assert both.result(timeout=60) == "0,1"
    assert readings() == [(0, 0), (0, 0)]


def test_the_notebooks_own_use_counts_but_never_makes_a_whole_gpu_wait(driver, cluster):
    driver((0, os.getpid(), 14))
    cluster(cpus=2, gpu_ids=[0, 1])
    assert readings() == [(14, 14), (0, 0)]
    assert seen.options(gpus=1).remote().result() == "1"
    assert seen.options(gpus=2).remote().result() == "0,1"
    too_large = seen.options(gpu_ids=0, gpu_memory="8GB").remote()
    assert "other programs, the notebook with 15 GB among them, fill 15 GB of GPU 0's" in nbc.why(too_large)
    driver()
    assert too_large.result(timeout=60) == "0"


@pytest.mark.parametrize("old_driver", ["0", "1"])
def test_the_drivers_reserve_takes_no_share_of_a_gpu(driver, cluster, gate, monkeypatch, old_driver):
    monkeypatch.setenv("STANDIN_OLD", old_driver)
    driver((0, STRANGER, 4 / 1024))  # As an idle display server does.
    cluster(cpus=2, gpu_ids=0)
    assert nbc.nodes()[0].gpus[0].others == 0
    for _ in range(2):
        seen.options(gpu_memory="8GiB").remote(gate)
    gate.reached(2)


@pytest.mark.parametrize("listing", ["exact", "host-pids", "no-sizes", "nothing"])
def test_an_idle_worker_never_looks_like_another_program(driver, cluster, gate, monkeypatch, listing):
    @nbc.remote(gpus=1)
    def load_model():
        from nbcluster.api import session
        from nbcluster.protocol import messages

        session.client().send(messages.Warm(1800))
        gate.pause(os.getpid())

    monkeypatch.setenv("STANDIN_LISTING", listing)
    driver((0, STRANGER, 1))
    cluster(cpus=1, gpu_ids=0)
    loading = load_model.remote()
    worker = int(gate.reached()[0])
    driver((0, STRANGER, 1), (0, worker, 10))
    gate.open()
    loading.result()
    until(lambda: any("keeps values on its GPU" in each.reason for each in nbc.workers()))
    until(lambda: readings()[0][0] == 11)
    assert readings() == [(11, 1)]

    driver((0, STRANGER, 1), (0, worker, 10), (0, os.getpid(), 3))
    until(lambda: readings()[0][0] == 14)
    assert readings() == [(14, 4)]

    os.kill(worker, signal.SIGKILL)
    seen_since = set()
    until(lambda: seen_since.update(readings()) or any(used == 4 for used, _ in seen_since))
    assert {others for _, others in seen_since} == {4}


def test_mig_instances_are_found_without_being_named(driver):
    card = "GPU-{}abcdef0-0000-0000-0000-000000000000".format
    mig = {"STANDIN_GPUS": "3", "STANDIN_MIG": "1"}
    mixed, only, other, empty = discover(
        mig,
        mig | {"CUDA_VISIBLE_DEVICES": "1"},
        mig | {"CUDA_VISIBLE_DEVICES": "2"},
        {"STANDIN_GPUS": "1", "STANDIN_MIG": "0", "STANDIN_INSTANCES": "0"},
    )
    assert mixed[:2] == [[0, 1, 2, 3, 4], f"{card(0)},MIG-1-0,{card(2)},MIG-1-2,MIG-1-4"]
    assert only[:2] == [[1, 3, 4], "MIG-1-0,MIG-1-2,MIG-1-4"]
    assert other[:2] == [[2], card(2)]
    assert empty[0] == [] and "MIG is enabled, but has no instance" in empty[2]


def test_each_mig_instance_serves_its_own_work(driver, cluster, gate, monkeypatch):
    monkeypatch.setenv("STANDIN_GPUS", "1")
    monkeypatch.setenv("STANDIN_MIG", "0")
    cluster(cpus=3)
    assert [(gpu.index, gpu.memory) for gpu in nbc.nodes()[0].gpus] == [(n, 4 * GIB) for n in range(3)]
    for _ in range(3):
        seen.options(gpus=1).remote(gate)
    assert sorted(gate.reached(3)) == ["MIG-0-0", "MIG-0-2", "MIG-0-4"]


OLD_BINDINGS = """
import sys, types
new = sys.modules["new"] = types.ModuleType("new")
exec(open({path!r}).read(), vars(new))
nvmlInit, nvmlDeviceGetCount = new.nvmlInit, new.nvmlDeviceGetCount
nvmlDeviceGetHandleByIndex = new.nvmlDeviceGetHandleByIndex
def nvmlDeviceGetName(handle): return new.nvmlDeviceGetName(handle).encode()
def nvmlDeviceGetUUID(handle): return new.nvmlDeviceGetUUID(handle).encode()
def nvmlDeviceGetMemoryInfo(handle): return new.nvmlDeviceGetMemoryInfo(handle)
"""


@pytest.mark.parametrize("replaces_ours", [False, True])
def test_old_bindings_of_the_same_name_do_no_harm(driver, cluster, monkeypatch, tmp_path, replaces_ours):
    """They give bytes for text and lack calls. `pynvml` 11.4.1 hides our file; others overwrite it."""
    source = OLD_BINDINGS.format(path=importlib.util.find_spec("pynvml").origin)
    files = {"pynvml/__init__.py": source}
    if replaces_ours:
        files = {"pynvml.py": source, "nvidia_ml_py-13.0.dist-info/METADATA": "Name: nvidia-ml-py"}
    for name, text in files.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-2")
    cluster(cpus=1)
    (gpu,) = nbc.nodes()[0].gpus
    assert (gpu.name, gpu.memory, gpu.others) == ("Stand-in 16GB", 16 * GIB, 0)
    assert gpu.utilization == (None if replaces_ours else 0)
    assert seen.options(gpus=1).remote().result() == "2"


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
