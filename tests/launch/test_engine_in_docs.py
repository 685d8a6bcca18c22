"""The engine that the docs show passes the public suite, and one that is at fault does not."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import engine_suite

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
ENGINE, TESTS = re.findall(r"^```python\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)


def run_suite(folder, engine, *arguments):
    metadata = folder / "my_engine-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-engine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[nbcluster.engines]\nprocesses = my_engine:Processes\n")
    (folder / "my_engine.py").write_text(engine)
    (folder / "test_it.py").write_text(TESTS)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    command = [*engine_suite.command("test_it.py"), *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


def test_the_example_passes(tmp_path):
    printed = run_suite(tmp_path, ENGINE)
    assert "3 passed" in printed, printed


def test_an_engine_that_shows_the_keys_fails(tmp_path):
    careless = ENGINE.replace('["bash", f"{path}.sh"]', '["bash", "-c", f"bash {path}.sh; :", order.keys]')
    printed = run_suite(tmp_path, careless, "-k", "settings")
    assert "1 failed" in printed
    assert "keys are among a process's arguments" in printed
