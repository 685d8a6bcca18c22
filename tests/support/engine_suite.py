"""Running `nbcluster.engines.testing` in a process of its own, as an engine's author would."""

import sys

_FILE = """
import subprocess
from nbcluster.engines.testing import EngineTests

class TestEngine(EngineTests):
    kind, options = {kind!r}, {options!r}

    def jobs(self):
        return subprocess.run({listing!r}, shell=True, capture_output=True, text=True).stdout.split()
"""


def command(path):
    return [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-plugin-autoload", str(path)]


def check(host, kind, options, listing):
    """`listing` is a shell command that prints the engine's jobs."""
    path = host.folder / f"test_{kind}_engine.py"
    path.write_text(_FILE.format(kind=kind, options=options, listing=listing))
    printed = host.run("sh", "-c", '"$@" 2>&1 || true', "_", *command(path))
    assert "3 passed" in printed, printed
