"""Large values are in sealed memory files, whatever this Python was built with."""

import os
import subprocess
import sys

import pytest

import nbcluster as nbc

# `.ci/run` runs this file on conda-forge's Python too, which lacks these names by itself.
LIKE_CONDA = """
import fcntl, os
for module in (os, fcntl):
    for name in dir(module):
        if name.startswith(("memfd_", "MFD_")) or "SEAL" in name:
            delattr(module, name)

from nbcluster import system
"""


def output_of(source):
    return subprocess.check_output([sys.executable, "-c", LIKE_CONDA + source], text=True)


def test_a_stored_value_is_in_memory_and_cannot_be_changed(cluster):
    cluster(cpus=1)
    ref = nbc.remote(bytes).remote(3_000_000)
    assert len(ref.result()) == 3_000_000
    folder = f"/proc/{nbc.nodes()[0].pid}/fd"
    paths = [entry.path for entry in os.scandir(folder)]
    segment, *_ = [path for path in paths if os.path.exists(path) and os.path.getsize(path) >= 3_000_000]
    assert os.readlink(segment).startswith("/memfd:nbcluster")
    with open(segment, "r+b", buffering=0) as file:
        for change in (lambda: file.write(b"x"), lambda: file.truncate(1), lambda: file.truncate(10**7)):
            with pytest.raises(PermissionError):
                change()


def test_a_python_without_the_call_asks_the_kernel_itself():
    source = """
fd = system.memory_file()
print(os.readlink(f"/proc/self/fd/{fd}"), os.get_inheritable(fd), os.write(fd, b"x"))
system.seal(fd)
try:
    os.write(fd, b"x")
except PermissionError:
    print("sealed")
"""
    assert output_of(source) == "/memfd:nbcluster (deleted) False 1\nsealed\n"


def test_a_lack_of_descriptors_is_an_error_and_moves_nothing_to_disk():
    source = """
import ctypes, resource
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
try:
    system.memory_file()
except OSError as error:
    print(error.strerror)
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
print(system.has_memory_files())
"""
    assert output_of(source) == "Too many open files\nTrue\n"
