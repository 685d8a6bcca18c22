"""Adding or removing `%%remote` changes where a cell runs, and nothing else."""

from pathlib import Path

import pytest

from tests.support.differential import check
from tests.support.needs import need

pytestmark = pytest.mark.slow

NOTEBOOKS = Path(__file__).with_name("notebooks")
MODES = {
    "all remote": lambda number: "%%remote\n",
    "even cells remote": lambda number: "" if number % 2 else "%%remote\n",
    "odd cells remote": lambda number: "%%remote\n" if number % 2 else "",
    "in a workspace": lambda number: "%%remote -w w\n",
    "in and out of a workspace": lambda number: ("%%remote -w w\n", "", "%%remote -w w\n", "%%remote\n")[
        number % 4
    ],
}


@pytest.mark.parametrize(
    ("name", "errors"),
    [
        ("language", 2),
        ("objects", 0),
        ("arrays", 1),
        pytest.param("tables", 1, marks=pytest.mark.slow),
        pytest.param("plots", 1, marks=pytest.mark.slow),
        pytest.param("learning", 0, marks=pytest.mark.slow),
        pytest.param("training", 0, marks=pytest.mark.slow),
    ],
)
def test_a_notebook_gives_the_same_outputs_and_variables_wherever_its_cells_run(kernel, name, errors):
    need(modules=["torch"] * (name == "training"))
    expected = check(kernel, (NOTEBOOKS / f"{name}.txt").read_text().split("# %%\n"), MODES)
    assert len([error for *_, error in expected if error]) == errors
