"""What users wrote or stored with release 0.1.0 keeps working."""

import dataclasses
import pickle
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import nbcluster as nbc
from nbcluster.launch import engine

ENGINE_NAMES = """
    BOOT ClusterFile Engine LOG_TAIL NodeSettings Order Parser Report SCRIPT_OPTIONS node_script parse_path
    parse_words tail
"""


@pytest.fixture(scope="module")
def stored():
    """Release 0.1.0 wrote this file. It is never written again; a later release adds one of its own."""
    return pickle.loads((Path(__file__).parent / "samples" / "results-0.1.0.pickle").read_bytes())


def test_a_stored_context_loads(stored):
    context = stored["context"]
    assert (context.node, context.rank, context.world_size, context.attempt) == ("local", 0, 1, 0)


@pytest.mark.parametrize("listing", ["nodes", "tasks", "actors", "groups", "workers"])
def test_a_stored_listing_loads_with_every_field_and_shows_as_a_table(stored, listing):
    rows = stored[listing]
    assert rows
    for row in rows:
        assert dataclasses.asdict(row).keys() == vars(row).keys()
    assert "state" in repr(rows)
    assert "<table" in rows._repr_html_()


def test_stored_resources_explanations_and_gathered_values_load(stored):
    assert stored["resources"].total["cpus"] == 2
    assert "where" in stored["why"]
    assert type(stored["gathered"]) is nbc.Gathered
    assert dict(stored["gathered"].items()) == {0: 1.5, 1: 2.5}


def test_stored_errors_and_functions_are_the_public_ones(stored):
    assert len(stored["errors"]) == 11
    for error in stored["errors"]:
        assert type(error) is getattr(nbc, type(error).__name__)
        assert str(error) == "stored"
    for function in stored["functions"]:
        assert function is getattr(nbc, function.__name__)


def test_an_engine_from_another_package_finds_what_it_imports():
    assert [name for name in ENGINE_NAMES.split() if not hasattr(engine, name)] == []
    assert engine.Engine.__abstractmethods__ == {"start", "poll", "log", "stop"}
    assert [it.name for it in dataclasses.fields(engine.Order)] == ["id", "count", "settings", "cluster"]
    assert [it.name for it in dataclasses.fields(engine.Report)][:2] == ["text", "ended"]


@pytest.mark.parametrize("name", ["ray", "slurm", "ssh"])
def test_each_engine_is_at_its_entry_point(name):
    (entry,) = entry_points(group="nbcluster.engines", name=name)
    assert entry.value == f"nbcluster.launch.{name}:{name.capitalize()}"
    assert issubclass(entry.load(), engine.Engine)
