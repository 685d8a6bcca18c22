"""A private cluster's head that fails leaves its traceback to the program that used it."""

import pytest

FAULT = """
import os, sys, time

if "nbcluster.head.server" in str(sys.orig_argv):
    monotonic, flag = time.monotonic, {flag!r}

    def faulty_clock():
        if os.path.exists(flag):
            {fault}
        return monotonic()

    time.monotonic = faulty_clock
"""
PROGRAM = """
    import time
    nbc.init(cpus=1)
    ref = nbc.remote(time.sleep).remote(600)
    open("flag", "w").close()
    try:
        ref.result()
    except nbc.ClusterLostError as error:
        print(error)
"""


@pytest.mark.parametrize("fault", ["os.remove(flag); 1 / 0", "os.abort()"])
def test_the_error_has_its_frames(tmp_path, script, fault):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(FAULT.format(flag=str(tmp_path / "flag"), fault=fault))
    printed, _ = script(PROGRAM, env={"PYTHONPATH": str(site)}).communicate(timeout=60)
    assert "faulty_clock" in printed
