"""Which build of one of the notebook's packages a node should get."""

from collections.abc import Iterable
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from nbcluster.protocol.peers import Package

_FULL_BUILD = {"tensorflow-cpu": "tensorflow", "tensorflow-macos": "tensorflow", "xgboost-cpu": "xgboost"}
"""For a build that is made for CPUs or for a Mac, the package that has the same release for any machine."""
_ONLY_FOR_A_MAC = ("jax-metal", "tensorflow-metal")
_WITH_CUDA = {"jax": "jax[cuda12]", "tensorflow": "tensorflow[and-cuda]"}
_WITH_A_CPU_BUILD = ("torch", "torchaudio", "torchvision")


def release(version: str) -> str:
    """Without what names one build of it, such as `+cpu`."""
    return version.partition("+")[0]


def is_from_a_folder(package: Package) -> bool:
    """No node can fetch it, and what an index has under its name may be a stranger's."""
    return package.source.startswith("file:") and package.name not in _WITH_A_CPU_BUILD


def _full_build(package: Package, has_gpus: bool) -> str:
    is_for_a_mac = package.name.endswith("-macos")
    return _FULL_BUILD.get(package.name, package.name) if has_gpus or is_for_a_mac else package.name


def requirements(packages: Iterable[Package], has_gpus: bool) -> list[str]:
    found = []
    for package in packages:
        name = _full_build(package, has_gpus)
        if package.source and name not in _WITH_A_CPU_BUILD:
            found.append(f"{name} @ {package.source}")
        elif name not in _ONLY_FOR_A_MAC:
            found.append(f"{name}=={release(package.version)}")
    return found


def preferences(packages: Iterable[Package]) -> list[str]:
    """The versions to keep, as far as the requirements allow."""
    found = []
    for package in packages:
        try:
            found.append(f"{package.name}=={Version(package.version).public}")
        except InvalidVersion:
            continue
    return sorted(found)


class Recipe(NamedTuple):
    requirements: list[str]
    preferences: list[str]
    constraints: list[str]
    excluded: list[str]
    has_gpus: bool


def recipe(wanted: list[str], notebooks: list[Package], has_gpus: bool) -> Recipe:
    """What these requirements need comes from where the notebook has it."""
    named = {canonicalize_name(Requirement(each).name) for each in wanted}
    others = [each for each in notebooks if each.name not in named]
    from_urls = (
        it for it in others if it.source and not is_from_a_folder(it) and it.name not in _WITH_A_CPU_BUILD
    )
    constraints = [f"{each.name} @ {each.source}" for each in from_urls]
    # `==2.6.0` also matches `2.6.0+cpu`, which an index may offer too.
    risky = (each for each in notebooks if has_gpus and each.name in _WITH_A_CPU_BUILD)
    constraints += (f"{each.name}!={release(each.version)}+cpu" for each in risky)
    excluded = [each.name for each in others if is_from_a_folder(each)]
    return Recipe(wanted, preferences(notebooks), constraints, excluded, has_gpus)


def with_cuda(pins: dict[str, str]) -> list[str]:
    """For those of these packages that use no GPU without an extra, however they came to be needed."""
    return [f"{_WITH_CUDA[name]}=={pins[name]}" for name in _WITH_CUDA if pins.get(name, "")[:1].isdigit()]
