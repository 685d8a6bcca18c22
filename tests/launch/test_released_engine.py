"""An engine that another package wrote against release 0.1.0 is found, and provides real nodes."""

import json
import os
import shutil
from pathlib import Path

import pytest

import nbcluster as nbc
from nbcluster.protocol.amounts import UNIT
from tests.support.waiting import until


@pytest.fixture
def calls(tmp_path, monkeypatch, cluster):
    """Installs the engine, starts a cluster with no node, and gives a path for its calls."""
    site = tmp_path / "site"
    metadata = site / "old_engine-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: old-engine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[nbcluster.engines]\nprocesses = old_engine:Processes\n")
    shutil.copy(Path(__file__).parents[1] / "samples" / "engine-0.1.0.py", site / "old_engine.py")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
    cluster(local_nodes=0)
    return tmp_path / "calls"


def test_its_nodes_run_work_and_it_hears_of_every_step(calls):
    options = {"launcher": "env LAUNCHER=used", "setup": ["export SETUP=ran"], "cpus": 1, "gpu_ids": []}
    assert nbc.add_nodes("processes", name="p", calls=calls, **options) == "p"
    seen = nbc.on_each_node(lambda: (os.environ["SETUP"], os.environ["LAUNCHER"]))
    assert dict(seen.items()) == {"on-p-1": ("ran", "used"), "on-p-2": ("ran", "used")}
    nbc.remove_nodes("on-p-2")
    until(lambda: '"stop"' in calls.read_text())
    nbc.remove_nodes("p")
    until(lambda: '"close"' in calls.read_text())
    assert [json.loads(line) for line in calls.read_text().splitlines()] == [
        ["open", "0.0.0.0:0", ""],
        ["start", "p-1", 1, "p", "p-1", UNIT],
        ["start", "p-2", 1, "p", "p-2", UNIT],
        ["retire", "p-2"],
        ["stop", "p-2"],
        ["stop", "p-1"],
        ["close"],
    ]


def test_its_refusals_reports_and_logs_reach_the_user(calls):
    with pytest.raises(nbc.ClusterError, match="Pool refused could not start: it has no launcher"):
        nbc.add_nodes("processes", name="refused", calls=calls)
    with pytest.raises(nbc.ClusterError, match=r"p-1 ended with code 1\. Its output:\nno such module\n"):
        nbc.add_nodes(
            "processes", name="p", nodes=1, calls=calls, launcher="env", setup="echo no such module; false"
        )
