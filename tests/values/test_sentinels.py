"""Objects that keep their identity when they travel."""

import importlib
import sys

import pytest

import nbcluster as nbc
from nbcluster.values import pickling, sentinels

SOURCE = """
class Marker:
    def __init__(self, name):
        self.name = name
BARE, NAMED = object(), Marker("named")
"""


@pytest.fixture
def markers(tmp_path, monkeypatch):
    (tmp_path / "markers.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("markers")
    del sys.modules["markers"]


def test_a_local_modules_sentinels_are_the_workers_own(markers, shared_cluster):
    def are_its_own(bare, named):
        return bare is markers.BARE, named is markers.NAMED

    assert nbc.remote(are_its_own).remote(markers.BARE, markers.NAMED).result() == (True, True)


def test_a_bare_object_comes_back_as_itself(shared_cluster):
    unset = object()
    assert nbc.remote(lambda value: value).remote(unset).result() is unset


def test_a_module_that_is_loaded_again_has_new_sentinels(markers):
    pickling.dumps(markers.NAMED)
    importlib.reload(markers)
    assert pickling.loads(pickling.dumps(markers.NAMED)) is markers.NAMED


def test_a_modules_object_that_differs_from_the_receivers_arrives_as_it_was_sent(markers):
    pickled = pickling.dumps(markers.NAMED)
    markers.NAMED.name = "changed"
    assert (pickling.loads(pickled).name, markers.NAMED.name) == ("named", "changed")


def test_only_bare_objects_that_are_in_use_are_remembered():
    kept = object()
    pickled = pickling.dumps(kept)
    for _ in range(50):
        pickling.dumps([object() for _ in range(100)])
    assert len(sentinels._tokens._objects) <= 1_000
    assert pickling.loads(pickled) is kept
