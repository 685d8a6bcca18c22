"""What a test needs from the machine. Without it the test skips, except in CI, where it fails."""

import importlib.util
import os
import shutil

import pytest


def need(*programs, root=False, modules=()):
    missing = [program for program in programs if not shutil.which(program)]
    missing += [module for module in modules if not importlib.util.find_spec(module)]
    missing += ["root"] * (root and os.geteuid() != 0)
    if missing:
        refuse = pytest.fail if os.environ.get("NBCLUSTER_TEST_NO_SKIPS") else pytest.skip
        refuse(f"needs {', '.join(missing)}")
