import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import accelerator
from tests.support.needs import need

pytestmark = pytest.mark.slow


def doctor(folder, env):
    env = os.environ | env
    command = [sys.executable, "-m", "nbcluster", "doctor", "--gpu"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=170)
    verdicts = [line for line in done.stdout.splitlines() if line.startswith(("Passed", "Failed"))]
    return done.returncode, verdicts


def test_every_check_passes_on_a_device(tmp_path):
    need("cc")
    source = Path(accelerator.__file__).with_name("nvml_standin.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", source], check=True)
    code, verdicts = doctor(tmp_path, accelerator.environment("standin") | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert (code, [line.split()[0] for line in verdicts]) == (0, ["Passed"] * 6), verdicts


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    need(modules=["torch"])
    code, (*_, last) = doctor(tmp_path, {"CUDA_VISIBLE_DEVICES": ""})
    assert code == 1 and last.startswith("Failed") and "there is none" in last
