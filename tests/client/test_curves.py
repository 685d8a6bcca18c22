"""What is kept of reports, and how it is drawn."""

import math
import re

import numpy
import pytest

import nbcluster as nbc
from nbcluster.client import curves
from nbcluster.client.reporting import label, reporter
from nbcluster.jupyter.panel import charts


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    reporter.flush()
    reporter._reset()
    monkeypatch.setattr(curves, "runs", curves.Runs())
    return curves.runs


def rows():
    return [{key: value for key, value in row.items() if key != "time"} for row in nbc.metrics()]


def test_each_report_is_a_row_and_a_step_that_goes_back_begins_another_run():
    nbc.report(loss=numpy.float32(0.5))
    nbc.report(loss=1, right=True)
    nbc.report({"valid": 2, "step": 0})
    nbc.report(step=numpy.int64(7), loss=3, run=0.1)
    nbc.report(step=0, loss=4)
    assert rows() == [
        {"run": "main", "step": 0, "loss": 0.5},
        {"run": "main", "step": 1, "loss": 1, "right": 1},
        {"run": "main", "step": 0, "valid": 2},
        {"run": "0.1", "step": 7, "loss": 3},
        {"run": "main #2", "step": 0, "loss": 4},
    ]


@pytest.mark.parametrize(
    "values",
    [{}, {"loss": "1"}, {"loss": None}, {"loss": numpy.ones(2)}, {"time": 1}, {"a": 1, "step": math.nan}],
)
def test_what_is_no_number_is_refused(values):
    with pytest.raises((TypeError, ValueError), match=r"^report"):
        nbc.report(**values)
    assert rows() == []


def test_a_long_curve_is_thinned_but_keeps_its_ends_its_extremes_and_a_rare_metric():
    special = {12_345: -5.0, 23_457: 9.0, 34_567: math.inf}
    for step in range(50_001):
        nbc.report(step=step, loss=special.get(step, 1.0))
        if step % 10_001 == 1:
            nbc.report(step=step, valid=step)
    kept = {row["step"]: row["loss"] for row in rows() if "loss" in row}
    assert 500 < len(kept) <= curves.MOST_POINTS + 4
    assert kept.items() >= {0: 1, 50_000: 1, **special}.items()
    assert sum("valid" in row for row in rows()) == 5


def test_past_the_bound_the_oldest_runs_are_forgotten_and_that_is_said(monkeypatch, capsys):
    monkeypatch.setattr(curves, "MOST_IN_ALL", 510)
    for run in range(30):
        nbc.report(run=run, loss=1)
    assert [row["run"] for row in rows()] == list(map(str, range(20, 30)))
    assert "The 20 oldest runs have been forgotten" in capsys.readouterr().err
    with pytest.raises(ValueError, match="100 different names"):
        for number in range(200):
            nbc.report(**{f"loss{number}": 1})


@pytest.mark.parametrize(
    "values", [[1], [2, 2], [math.nan], [1, math.inf, 2], [-1e308, 1e308], [1e-300, 1e300]]
)
def test_any_values_are_drawn_inside_the_chart_and_names_stay_text(runs, values):
    for value in values:
        nbc.report(run="<img>", **{"<b>": value})
    reporter.flush()
    html = charts.charts(runs.oldest_first())
    assert "<img>" not in html and "<b>&lt;b&gt;</b>" in html
    (line,) = re.findall(r'class="nbc-line[^>]* d="([^"]*)"', html)
    places = re.findall(r"[ML]([^ ]+) ([^MLm]+)", line)
    assert len(places) == sum(map(math.isfinite, values))
    assert all(0 <= float(x) <= 340 and 0 <= float(y) <= 150 for x, y in places)


def test_a_drawing_is_small_however_much_was_reported(runs):
    for run in range(60):
        runs.add(curves.Batch(str(run), "fit", {"loss": [(n, n, 0, math.sin(n)) for n in range(2000)]}))
    html = charts.charts(runs.oldest_first())
    assert len(html) < 60_000 and "Not shown: 12 earlier runs" in html


def test_a_tasks_run_is_labelled_with_its_small_arguments():
    arguments = [numpy.float64(1 / 3), {"depth": 3, "rows": [1]}, "adam", "a long text or a key", 10**5000]
    assert (label("fit", arguments), label("fit", [None])) == ("fit(0.3333, depth=3, adam)", "fit")
