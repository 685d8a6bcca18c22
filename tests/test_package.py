"""What the package promises as a package: its names, its types and a light import."""

import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest

import nbcluster as nbc
from tests.support.needs import need

PUBLIC = """
    ActorDiedError ActorHandle ActorPool AuthenticationError ClusterError ClusterLostError DeadlockError
    Executor Gathered MemoryLimitError ObjectLostError PlacementGroup Ref RemoteVariable SerializationError
    Stream TimeLimitError UnschedulableError WorkerLostError actors add_nodes add_state as_completed connect
    context get get_actor groups init kill metrics nodes on_each_node optimize panel partial_results peek
    placement_group put remote remove_nodes report resources shutdown stack tasks wait wait_for_nodes why
    workers
"""

TYPED = """
import nbcluster as nbc

@nbc.remote
def bare(x: int) -> str: return str(x)

@nbc.remote(gpus=1)
def with_options() -> float: return 1.0

async def main() -> None:
    reveal_type(nbc.get(bare.remote(1)))
    reveal_type(with_options.options(cpus=2).remote().result())
    reveal_type(nbc.get([bare.remote(1)]))
    reveal_type(bare.map([1]))
    reveal_type(await nbc.put(b""))
    reveal_type(next(nbc.as_completed([bare.remote(1)])).result())
    reveal_type(nbc.Executor().submit(len, "").result())
    nbc.no_such_name
"""


def test_the_public_names_are_exactly_these_and_each_has_help():
    assert sorted(nbc.__all__) == dir(nbc) == PUBLIC.split()
    assert [name for name in nbc.__all__ if not getattr(nbc, name).__doc__] == []
    with pytest.raises(AttributeError, match="no attribute 'Client'"):
        nbc.Client  # noqa: B018


def test_every_error_is_a_cluster_error():
    assert all(issubclass(getattr(nbc, name), nbc.ClusterError) for name in dir(nbc) if "Error" in name)


def test_importing_loads_nothing_heavy_and_a_script_never_loads_jupyter(tmp_path):
    script = (
        "import sys, nbcluster as nbc\n"
        "jupyter = {'IPython', 'ipykernel', 'ipywidgets', 'joblib', 'numpy'}\n"
        "print(sorted((jupyter | {'zmq', 'cloudpickle'}) & set(sys.modules)))\n"
        "print(nbc.remote(lambda: sorted(jupyter & set(sys.modules))).remote().result())\n"
        "print(sorted(jupyter & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[]\n" * 3


@pytest.mark.slow
def test_remote_calls_keep_their_return_types(tmp_path):
    need(modules=["mypy"])
    assert resources.files("nbcluster").joinpath("py.typed").is_file()
    (tmp_path / "user.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    *revealed, missing, _ = done.stdout.replace("builtins.", "").splitlines()
    types = [line.split('"')[1] for line in revealed]
    assert types == ["str", "float", "list[str]", "list[str]", "bytes", "str", "int"], done.stdout
    assert 'no attribute "no_such_name"' in missing
