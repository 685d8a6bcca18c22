"""The two files that users keep. Every later release must read the samples, so never change them."""

import json
import re
from pathlib import Path

import pytest

import nbcluster as nbc
from nbcluster.api import config
from nbcluster.transport import cluster_file

SAMPLES = Path(__file__).parents[1] / "samples"
EXAMPLE = Path(__file__).parents[2] / "jupyter-config" / "nbcluster_config.py"
AS_SAVED = pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)


@pytest.fixture
def configure(tmp_path, monkeypatch):
    path = tmp_path / "config.py"
    monkeypatch.setenv("NBCLUSTER_CONFIG", str(path))

    def write(text, encoding="utf-8", newline="\n"):
        path.write_text(text, encoding, newline=newline)

    return write


@AS_SAVED
def test_a_cluster_file_of_format_1_is_read(tmp_path, encoding, newline):
    path = tmp_path / "LAB.JSON"
    path.write_text((SAMPLES / "cluster-format-1.json").read_text(), encoding, newline=newline)
    file = cluster_file.read(str(path))
    assert (file.name, file.address, file.listen) == ("sample", "tcp://127.0.0.1:7700", "tcp://0.0.0.0:7700")
    assert (file.keys.server, file.keys.member) == ("0" * 34 + "sample", "1" * 34 + "sample")


def test_a_cluster_file_of_a_later_format_asks_for_an_upgrade():
    with pytest.raises(nbc.ClusterError, match=r"has format 2.*Upgrade nbcluster"):
        cluster_file.parse(json.dumps({"version": 2}).encode(), "lab.json")


@AS_SAVED
def test_a_configuration_of_format_1_is_read(configure, encoding, newline):
    configure((SAMPLES / "config-format-1.py").read_text("utf-8"), encoding, newline)
    loaded = config.load()
    assert (loaded.fetch_limit, loaded.max_queued) == (2 * 10**9, 1000)
    assert loaded.init == {"local_nodes": 0, "cpus": 30_000, "labels": (("site", "Zürich"),)}
    assert [
        (p.name, type(p.engine).__name__, p.first, p.most, p.idle) for p in config.plan_pools(loaded)
    ] == [
        ("gpu", "Slurm", 0, 4, 600),
        ("desks", "Ssh", 0, 2, 300),
    ]


def test_the_example_changes_nothing_and_all_its_lines_work(configure):
    configure(EXAMPLE.read_text())
    assert config.load() == config.Config()
    configure(re.sub(r"^# (?=c\.| {4}|})", "", EXAMPLE.read_text(), flags=re.MULTILINE))
    loaded = config.load()
    assert (loaded.cluster, len(loaded.init), len(config.plan_pools(loaded))) == ("lab", 6, 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("c.NBCluster.version = 2", "Upgrade nbcluster"),
        ("c.NBCluster.fetch_limt = '1GB'", "Did you mean c.NBCluster.fetch_limit"),
        ("c.NbCluster.cpus = 1", "every setting belongs under c.NBCluster"),
        ("c.NBCluster.memory = 'lots'", "c.NBCluster.memory must be a size"),
        ("c.NBCluster.cpus = ", "line 1"),
        ("c.NBCluster.pools = {'a': {'nodes': 1}}", "must be a dict with a 'kind'"),
        ("c.NBCluster.pools = {'a': {'kind': 'pbs'}}", "There are kubernetes, ray, slurm and ssh"),
        ("c.NBCluster.pools = {'a': {'kind': 'slurm', 'time': 30}}", "needs a unit"),
    ],
)
def test_a_mistake_names_the_file_and_starts_nothing(configure, cluster, text, words):
    configure(text)
    with pytest.raises(nbc.ClusterError, match=r"config\.py") as error:
        cluster()
    assert words in str(error.value)


def test_keywords_win_and_a_pool_that_cannot_start_stops_nothing(configure, cluster, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    configure(
        "c.NBCluster.cpus = 3\nc.NBCluster.labels.update({'a': 1})\n"
        "c.NBCluster.pools = {'big': {'kind': 'slurm'}}"
    )
    cluster(cpus=1)
    assert [(node.cpus, node.labels) for node in nbc.nodes()] == [(1, {"a": "1"})]
    assert "Pool big could not start: there is no `sbatch`" in capsys.readouterr().err
    with pytest.raises(nbc.ClusterError, match="Pool big could not start"):
        nbc.add_nodes("big")


def test_the_environment_names_a_cluster_before_the_configuration_does(configure, cluster, monkeypatch):
    configure("c.NBCluster.cluster = 'from-file'")
    with pytest.raises(nbc.ClusterError, match=r"from-file\.json"):
        nbc.nodes()
    monkeypatch.setenv("NBCLUSTER_CLUSTER", "from-environment")
    with pytest.raises(nbc.ClusterError, match=r"from-environment\.json"):
        nbc.nodes()
