"""A Ref's inside belongs to `client/`, and other code gets at it through a few functions."""

import ast
import threading
from pathlib import Path

import pytest

import nbcluster as nbc
from nbcluster.api import session
from nbcluster.client import refs
from tests.support.gates import Gate

PACKAGE = Path(nbc.__file__).parent


def reaches_inside(node):
    if isinstance(node, ast.alias):
        return node.name == "Slot"
    if not isinstance(node, ast.Attribute):
        return False
    # Another class may have a `_client` of its own.
    is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr in ("_slot", "_client", "Slot") and not is_own


def offending_lines(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if reaches_inside(node)]


def test_only_the_client_folder_reaches_inside_a_ref():
    found = [
        f"{path.relative_to(PACKAGE)}:{line}"
        for path in PACKAGE.rglob("*.py")
        if PACKAGE / "client" not in path.parents
        for line in offending_lines(path.read_text())
    ]
    assert found == [], "Use the functions in nbcluster/client/refs.py."


@pytest.mark.parametrize("source", ["ref._slot.value", "self._actor._client", "from refs import Slot"])
def test_the_rule_sees_each_way_in(source):
    assert offending_lines(source) == [1]


def test_a_ref_has_only_its_documented_attributes():
    assert [name for name in dir(nbc.Ref) if not name.startswith("_")] == [
        "cancel",
        "done",
        "id",
        "result",
        "stop",
    ]


def test_the_functions_follow_a_ref_until_it_settles(shared_cluster, tmp_path):
    gate, settled = Gate(tmp_path), threading.Event()
    ref = nbc.remote(name="paused")(lambda: gate.pause()).remote()
    client = session.client()
    try:
        refs.when_settled(ref, settled.set)
        assert (refs.client_of(ref), refs.name_of(ref), refs.value_of(ref)) == (client, "paused", None)
        assert client.holds.count_unread() == 1
        refs.mark_read(ref)
        assert client.holds.count_unread() == 0
        assert not settled.is_set()
    finally:
        gate.open()
    assert settled.wait(30)
    assert not refs.value_of(ref).error
