import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.gates import Gate
from tests.support.needs import need


@pytest.fixture
def new_gate(tmp_path):
    """`new_gate()` makes a Gate that opens when the test ends, so a failure leaves no work behind."""
    gates = []

    def make():
        gates.append(Gate(tmp_path, f"gate{len(gates)}"))
        return gates[-1]

    yield make
    for gate in gates:
        gate.open()


@pytest.fixture
def gate(new_gate):
    return new_gate()


@pytest.fixture
def script(tmp_path):
    """`script(source)` starts a plain Python program in `tmp_path`, with `nbc` imported."""
    started = []

    def start(source, env=None, prefix=()):
        path = tmp_path / f"program{len(started)}.py"
        path.write_text("import nbcluster as nbc\n" + textwrap.dedent(source))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*prefix, sys.executable, str(path)]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, env=os.environ | (env or {}), text=True, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_script(script):
    """Runs a program to its end, which must be clean, and returns what it printed."""

    def run(*args, **kwargs):
        process = script(*args, **kwargs)
        out, err = process.communicate(timeout=120)
        assert (process.returncode, err) == (0, "")
        return out

    return run


@pytest.fixture
def with_small_tmpfs():
    """A command prefix that gives a program its own view of a folder, as a tmpfs of some size."""
    need("unshare", "mount")
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    mount = 'mount -t tmpfs -o "size=$1" tmpfs "$2" && shift 2 && exec "$@"'
    return lambda folder, size: ["unshare", "-rm", "sh", "-c", mount, "sh", size, str(folder)]
