"""Which rows a long listing shows."""

import pytest

import nbcluster as nbc
from tests.jupyter.panel.scripted import ScriptedCluster


@pytest.mark.parametrize("waiting", [300, 10_300])
def test_running_work_comes_first_and_all_that_waits_is_counted(waiting):
    with ScriptedCluster().adopted() as cluster:
        cluster.join("a", cpus=2)
        cluster.submit("early", 70, seconds=1)
        cluster.advance(100)
        cluster.submit("fit", 2 + waiting)
        _, *rows, note = repr(nbc.tasks()).splitlines()
    assert [row.split()[3] for row in rows] == ["running"] * 2 + ["waiting"] * 48 + ["done"] * 10
    assert note == f"60 of {waiting + 72:,} tasks are shown. In all: 2 running, {waiting:,} waiting, 70 done."
