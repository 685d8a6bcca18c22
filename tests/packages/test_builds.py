"""Which build a node gets, and the script that runs on a host's own Python."""

import ast
import inspect
import os
import time

import pytest

from nbcluster import caches
from nbcluster.packages import bootstrap, builds, layers
from nbcluster.protocol.peers import Package
from tests.support import package_index
from tests.support.package_index import make_wheel


@pytest.mark.parametrize(
    ("package", "with_gpus", "without"),
    [
        (Package("jax-metal", "0.1.1"), [], []),
        (Package("tensorflow-macos", "2.16.2"), ["tensorflow==2.16.2"], ["tensorflow==2.16.2"]),
        (Package("xgboost-cpu", "3.0.0"), ["xgboost==3.0.0"], ["xgboost-cpu==3.0.0"]),
        (Package("torch", "2.6.0+cpu", "file:///torch.whl"), ["torch==2.6.0"], ["torch==2.6.0"]),
        (Package("tool", "1", "git+ssh://lab/tool@abc"), *[["tool @ git+ssh://lab/tool@abc"]] * 2),
    ],
)
def test_a_laptops_build_becomes_the_nodes(package, with_gpus, without):
    assert [builds.requirements([package], has_gpus) for has_gpus in (True, False)] == [with_gpus, without]


@pytest.fixture
def wheels(lab, monkeypatch):
    """The index's folder. The environment counts as having nothing, as one that was just built."""
    url, folder, _ = package_index.serve(lab)
    monkeypatch.setenv("UV_DEFAULT_INDEX", url)
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    monkeypatch.setattr(layers.installed, "distributions", tuple)
    return folder


def install(wanted, laptops, has_gpus):
    recipe = builds.recipe(builds.requirements([wanted], has_gpus), laptops, has_gpus)
    return {path.stem: path.read_text().split("'")[1] for path in layers.get(recipe, print).glob("*.py")}


def test_a_gpu_node_gets_no_cpu_build_even_as_a_dependency(wheels):
    for version in ("0.5", "0.5+cpu", "0.6"):
        make_wheel(wheels, "torch", version)
        make_wheel(
            wheels,
            "jax",
            version.removesuffix("+cpu"),
            requires=["plugin; extra == 'cuda12'"],
            extras=["cuda12"],
        )
    make_wheel(wheels, "plugin", "1")
    make_wheel(wheels, "trainer", "1", requires=["torch", "jax"])
    laptops = torch, jax, trainer = [
        Package("torch", "0.5+cpu"),
        Package("jax", "0.5"),
        Package("trainer", "1"),
    ]
    assert install(torch, laptops, True) == {"torch": "0.5"}
    assert install(trainer, laptops, True) == {"torch": "0.5", "jax": "0.5", "plugin": "1", "trainer": "1"}
    assert install(jax, laptops, False) == {"jax": "0.5"}


def test_a_package_from_a_folder_is_not_replaced_by_a_strangers(wheels):
    make_wheel(wheels, "mine", "1")
    make_wheel(wheels, "tool", "1", requires=["mine"])
    laptops = [Package("tool", "1"), Package("mine", "1", "file:///home/me/mine")]
    assert install(laptops[0], laptops, False) == {"tool": "1"}


def test_the_bootstrap_is_python_3_6():
    tree = ast.parse(inspect.getsource(bootstrap), feature_version=(3, 6))
    builtin_generics = [
        it
        for it in ast.walk(tree)
        if isinstance(it, ast.Subscript) and ast.unparse(it.value) in ("list", "dict")
    ]
    assert builtin_generics == []


def test_a_cache_loses_its_oldest_entries_but_none_that_is_in_use_or_precious(tmp_path):
    ages = {"new": 0, "older": 1, "oldest": 2, "used": 3, "precious": 4}
    claims = {name: caches.claim(tmp_path / name) for name in ages}
    for name, age in ages.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_bytes(bytes(100))
        os.utime(tmp_path / f"{name}.lock", (0, time.time() - age * caches.UNUSED_FOR * 0.9))
        if name != "used":
            claims[name].close()

    def left(size):
        caches.trim(tmp_path, size, lambda entry: entry.name == "precious")
        return sorted(path.name for path in tmp_path.iterdir() if path.is_dir())

    assert left(10_000) == ["new", "older", "precious", "used"]
    assert left(150) == ["new", "precious", "used"]
    claims["used"].close()
