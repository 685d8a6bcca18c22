"""The device that GPU tests run on: the stand-in, or a real card for those marked `gpu`."""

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
