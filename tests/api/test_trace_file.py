"""The trace of a scripted cluster, whose times are known."""

import json
from itertools import pairwise

import pytest

from nbcluster.api import trace_file
from nbcluster.protocol import messages as m
from nbcluster.protocol.states import Status
from nbcluster.protocol.views import Attempt, Trace
from tests.jupyter.panel.scripted import ScriptedCluster


@pytest.fixture
def events(tmp_path):
    def write(trace):
        trace_file.write(trace, str(tmp_path / "trace.json"))
        return json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    return write


def test_each_attempt_is_a_slice_on_its_node_with_its_outcome(events):
    cluster = ScriptedCluster()
    cluster.join("a", cpus=1, gpus=1)
    cluster.submit("fit", 2, seconds=2, gpus=1, fails=lambda number: "KeyError" * number)
    cluster.advance(4)
    dropped = cluster.submit("dropped")
    cluster.advance(1)
    cluster.send(m.Cancel(dropped))
    cluster.submit("again", retries=1)
    cluster.advance(3)
    cluster.join("b")
    cluster.lose("a")
    cluster.advance(1)
    written = events(cluster.ask(m.GetTrace()))
    nodes = {each["pid"]: each["args"]["name"] for each in written if each["name"] == "process_name"}
    slices = sorted((each for each in written if each["ph"] == "X"), key=lambda each: each["ts"])
    assert [(it["name"], nodes[it["pid"]], it["ts"], it["dur"], it["args"]["state"]) for it in slices] == [
        ("fit", "node a", 0, 2e6, "done"),
        ("fit", "node a", 2e6, 2e6, "failed"),
        ("dropped", "node a", 4e6, 1e6, "cancelled"),
        ("again", "node a", 5e6, 3e6, "failed"),
        ("again", "node b", 8e6, 1e6, "running"),
    ]
    assert (slices[1]["args"]["waited_ms"], slices[1]["args"]["gpu_ids"]) == (2000, [0])


@pytest.mark.parametrize(("overlaps", "track_count"), [(False, 1), (True, 3)])
def test_work_that_is_reported_together_never_overlaps_on_a_track(events, overlaps, track_count):
    attempt = Attempt("id", "f", "call", "", Status.DONE, 0, "a", 7, [], overlaps, 0, end=10, seconds=1)
    slices = [each for each in events(Trace([attempt] * 3, 0)) if each["ph"] == "X"]
    assert len({each["tid"] for each in slices}) == track_count
    assert [each["dur"] for each in slices] == [1e6] * 3
    assert all(a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))


def test_a_cluster_that_has_run_nothing_has_an_empty_trace(events):
    assert events(ScriptedCluster().ask(m.GetTrace())) == []
