"""The storm's checks fail when they should."""

import sys

import pytest

import nbcluster as nbc
from chaos import leaks, storm
from chaos.notebook.streams import Reader
from chaos.runs import Runs
from tests.support.lab import new_lab


def test_a_run_beyond_the_retries_is_found(tmp_path):
    runs = Runs(tmp_path / "runs")
    runs.path.write_text("call 1 a\ntask 2 b\ntask 2 b\ncall 1")
    assert not runs.too_many()
    with runs.path.open("a") as file:
        file.write(" a\ntask 2 b\n")
    assert runs.too_many() == ["call a ran 2 times, and may run 1", "task b ran 3 times, and may run 2"]


@pytest.mark.usefixtures("shared_cluster")
@pytest.mark.parametrize("indices", [(0, 1, 1, 2), (0, 2, 1), (0, 2), (0, 1)])
def test_an_item_that_is_repeated_misplaced_or_missing_is_found(indices):
    def audit(indices):
        Reader((nbc.put([index]) for index in indices), 3, fails=False, may_be_lost=True).audit(False)

    audit(range(3))
    with pytest.raises(AssertionError, match="stream"):
        audit(indices)


@pytest.fixture
def calm():
    with new_lab() as lab:
        yield storm.Storm(lab, 0, has_namespaces=False)


_TWICE = "same = ticket('task')\nfor _ in range(2): counted.remote(same, 0, 0).result()"
_LOST = "expect(nbc.remote(lambda: os._exit(1), retries=0).remote(), 1, may_be_lost=False)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("expect(add.remote(1, 1), 3)", "gave 2, not 3"),
        ("expect(fail.remote(1), 1)", "KeyError"),
        (_LOST, "WorkerLostError"),
        ("PATIENCE = 1\nexpect(add.remote(seconds=600), 0)", "TimeoutError"),
        (_TWICE, "ran 2 times, and may run 1"),
        ("PATIENCE = 1\nheld = nbc.placement_group([{'seat': 1}])", "in claim_everything"),
        ("held = nbc.remote(type('Idle', (), {})).remote()", "This work or reservation is left"),
    ],
)
def test_the_audit_finds(calm, monkeypatch, code, complaint):
    monkeypatch.setattr(storm, "SETTLING", 1)
    calm.kernel.run(code)
    with pytest.raises(AssertionError, match=complaint):
        calm.audit()


@pytest.mark.slow
def test_a_cell_that_hangs_or_fails_without_excuse_is_found(calm, monkeypatch):
    with pytest.raises(AssertionError, match="This cell failed"):
        calm.tell(["%%remote\n1 / 0"])
    monkeypatch.setattr(storm, "PATIENCE", 1)
    with pytest.raises(AssertionError, match="This cell hangs"):
        calm.tell(["%%remote\ntime.sleep(600)"])


@pytest.mark.slow
def test_a_value_a_record_or_a_process_that_is_left_is_found(calm):
    victim = calm.victim
    assert not leaks.stored_values(victim) and not leaks.orphans(victim, calm.kernel.pid)
    calm.kernel.run("held = make_block.remote(1)\nnbc.wait([held])")
    assert leaks.stored_values(victim)
    assert "entries" in {line.partition(":")[0] for line in leaks.head_tables(victim)}
    stray = victim.lab.start(sys.executable, "-c", "import time; time.sleep(600)")
    assert [line.partition(":")[0] for line in leaks.orphans(victim, calm.kernel.pid)] == [str(stray.pid)]
