"""`nbcluster doctor`: what this machine offers, and what cannot be enforced on it. It contacts nothing."""

import importlib.metadata
import os
import platform
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator

import nbcluster
from nbcluster import system
from nbcluster.api import config
from nbcluster.errors import ClusterError
from nbcluster.node import hardware
from nbcluster.node.gpus import Devices
from nbcluster.protocol.amounts import listed, show_ids, show_size
from nbcluster.protocol.messages import WIRE_VERSION
from nbcluster.transport import cluster_file, keys

Lines = Iterator[tuple[str, str]]


class _Problem(str):
    """The text of a line that makes the command fail."""


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _software() -> Lines:
    yield "nbcluster", f"{nbcluster.__version__}, wire version {WIRE_VERSION}"
    yield "Python", f"{platform.python_version()} at {sys.executable}"
    yield "Notebook", ", ".join(map(_version, ("ipykernel", "ipython", "ipywidgets")))
    yield "Encryption", "CURVE" if keys.SUPPORTED else "none in this pyzmq, so only private clusters work"
    found = [
        f"{name} at {path}" if (path := shutil.which(name)) else f"no {name}" for name in ("ssh", "sbatch")
    ]
    yield "Engines", ", ".join([*found, _version("ray")])


def _hardware() -> Lines:
    cpus, memory = hardware.cpu_limits(), hardware.memory_limits()
    limits = listed(f"{source} {count}" for source, count in cpus.items())
    yield "CPUs", f"{min(cpus.values())}, on cores {show_ids(system.allowed_cores())} ({limits})"
    limits = listed(f"{source} {show_size(size)}" for source, size in memory.items())
    yield "Memory", f"{show_size(min(memory.values()))} ({limits})"
    devices = Devices(None, 0)
    if not devices.gpus:
        yield "GPUs", f"none ({devices.problem}); simulate_gpus= gives pretend ones"
    for gpu, usage in zip(devices.gpus, devices.usage(), strict=True):
        size = show_size(gpu.memory) if gpu.memory else "memory not reported, so gpu_memory= cannot be used"
        used = "" if usage.used is None else f", {show_size(usage.used)} in use"
        yield f"GPU {gpu.index}", f"{gpu.name}, {size}{used}"
    folder = tempfile.gettempdir()
    yield "Large values", "in memory" if system.has_memory_files() else f"in nameless files in {folder}"
    yield "Spill space", f"{show_size(shutil.disk_usage(folder).free)} free in {folder}"
    yield "Open files", f"up to {system.raise_descriptor_limit():,} a process"


def _enforcement() -> Lines:
    pinned = "enforced by pinning; a fraction shares its core"
    yield "cpus=", pinned if system.CAN_PIN else "reserved but not enforced: this system cannot pin a process"
    yield "memory=", "enforced by sampling, so a sudden allocation can pass it briefly"
    yield "gpus=", "set through CUDA_VISIBLE_DEVICES, which code can override; a fraction caps nothing"
    yield "gpu_memory=", "reserved but not enforced"
    if not system.LINUX:
        yield "Clean-up", "partly enforced: a subprocess that starts a new session can outlive its worker"


def _settings() -> Lines:
    try:
        loaded = config.load()
        pools = [plan.name for plan in config.plan_pools(loaded)]
        yield "Configuration", str(config.path() or "none") + f", with pools {listed(pools)}" * bool(pools)
        if named := os.environ.get("NBCLUSTER_CLUSTER") or loaded.cluster:
            yield "First use", f"connects to {named} at {cluster_file.read(named).address}"
        else:
            yield "First use", "starts a private cluster"
    except ClusterError as error:
        yield "Problem", _Problem(error)
    for path in sorted(cluster_file.path_of("any").parent.glob("*.json")):
        try:
            yield "Cluster", f"{path.stem} at {cluster_file.read(path).address}"
            if warning := cluster_file.exposure(path):
                yield "Problem", _Problem(warning)
        except ClusterError as error:
            yield "Problem", _Problem(error)


def _gpu_checks() -> Lines:
    from nbcluster.cli import gpu_check

    for title, problem in gpu_check.run():
        yield ("Failed", _Problem(f"{title}: {problem}")) if problem else ("Passed", title)


def doctor(arguments: Namespace) -> None:
    sections = [_software, _hardware, _enforcement, _settings, *[_gpu_checks] * arguments.gpu]
    has_problem = False
    for section in sections:
        if section is not _software:
            print()
        for label, text in section():
            print(f"{label:<15}{text}", flush=True)
            has_problem |= isinstance(text, _Problem)
    if has_problem:
        sys.exit(1)
