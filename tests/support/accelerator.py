"""The device that GPU tests run on: the stand-in, or a real card for those marked `gpu`."""

import ast
import os
from pathlib import Path

import pytest

from tests.support.needs import need

STANDIN = Path(__file__).with_name("standin_device")
DEVICES = [pytest.param("standin", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


def _need_a_card():
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        pytest.skip("needs a GPU")


def environment(device):
    """For a process that is to have this device, and whose workers are."""
    need(modules=["torch"])
    if device == "cuda":
        _need_a_card()
        return {}
    need("g++")
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(STANDIN), os.environ.get("PYTHONPATH"))))}


def init(device, gpus=2):
    """The code that starts a cluster with it."""
    return "nbc.init(cpus=2)" if device == "cuda" else f"nbc.init(cpus=2, simulate_gpus={gpus}, gpu_ids=[])"


COUNTERS = {
    "standin": """
def traffic():
    import os, standin_device
    return os.getpid(), standin_device.bytes_to_device(), standin_device.bytes_to_host()
""",
    # A card has no counters, so the copies that go through Python are counted, from the first call on.
    "cuda": """
def traffic():
    import os, torch
    def counting(method):
        def call(tensor, *args, **kwargs):
            copy = method(tensor, *args, **kwargs)
            if copy.is_cuda != tensor.is_cuda:
                torch.crossed[tensor.is_cuda] += tensor.nbytes
            return copy
        return call
    if not hasattr(torch, "crossed"):
        torch.crossed = [0, 0]
        for name in ("to", "cpu", "cuda"):
            setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
    return os.getpid(), *torch.crossed
""",
}
BREAK = {
    "standin": "def break_gpu():\n    import standin_device\n    standin_device.fail()",
    "cuda": "def break_gpu():\n    torch.ones(2, device='cuda')[torch.tensor([5], device='cuda')]",
}
"""Like any kernel that asserts, it returns before the error shows."""
LIMIT = {
    "standin": "def limit_memory(size):\n    import standin_device\n    standin_device.set_capacity(size)",
    "cuda": """
def limit_memory(size):
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info()[1]))
""",
}


def prelude(device):
    """A local cell that defines `DEVICE`, `traffic`, `break_gpu` and `limit_memory`."""
    return "\n".join(
        ["import os, torch\nfrom torch import nn", f"DEVICE = {device!r}"]
        + [each[device] for each in (COUNTERS, BREAK, LIMIT)]
    )


def bytes_moved(kernel, header, code):
    """To the device and to the host, for a cell of the process that has `model`."""

    def count():
        return ast.literal_eval(kernel.value(f"{header}\nmodel\ntraffic()"))

    before = count()
    kernel.run(f"{header}\n{code}")
    after = count()
    assert after[0] == before[0], "the model has moved to another process"
    return after[1] - before[1], after[2] - before[2]
