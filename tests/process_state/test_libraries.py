"""What the cases in `libraries.txt` cannot show: tasks, copies, and the changes that must not be reported."""

import pytest

from tests.support.needs import need

pytestmark = pytest.mark.slow

SPY = """
from nbcluster.jupyter.execution.state import CellState
reported, receive = [], CellState.receive
def spy(self, outcomes, *rest):
    reported.extend(each.settings for each in outcomes if each.settings)
    return receive(self, outcomes, *rest)
CellState.receive = spy
"""
USE = """%%remote
import matplotlib.pyplot as plt, pandas as pd, plotly.express as px, polars as pl, seaborn as sns
sns.heatmap(pd.DataFrame([[1, 2]])); px.line(x=[1], y=[1]).to_json(); pl.Series([1.5])
"""


@pytest.fixture
def notebook(new_kernel):
    kernel = new_kernel()
    kernel.run("%cluster start --cpus 2")
    return kernel


def test_importing_and_plotting_change_no_setting(notebook):
    need(modules=["matplotlib", "pandas", "plotly", "polars", "seaborn"])
    notebook.run(SPY)
    assert [notebook.run(USE).stderr for _ in range(2)] == ["", ""]
    assert notebook.value("reported") == "[]"


def test_a_task_gets_the_settings_and_leaves_none_behind(notebook):
    need(modules=["matplotlib"])
    notebook.run("""
import copyreg, matplotlib, nbcluster
%config InlineBackend.figure_format = "svg"
%precision 1
matplotlib.rcParams["lines.linewidth"] = 7
class Unused: module = __import__("wave")
copyreg.pickle(Unused, lambda each: (Unused, ()))
@nbcluster.remote
def look():
    import sys, matplotlib.pyplot as plt
    width, figure = plt.rcParams["lines.linewidth"], plt.subplots()[0]
    plt.rcParams["lines.linewidth"] = 1
    show = sys.modules["IPython"].get_ipython().display_formatter.format
    return width, "image/svg+xml" in show(figure)[0], show(1 / 3)[0]["text/plain"], "wave" in sys.modules
""")
    cell = notebook.run("print({look.remote().result() for _ in range(3)})")
    assert (cell.stdout, cell.stderr) == ("{(7.0, True, '0.3', False)}\n", "")


def test_the_copies_of_a_cell_agree_on_what_they_register(notebook):
    cell = notebook.run("""%%remote --ranks 2
import copyreg
class Named: pass
copyreg.pickle(Named, lambda each: (str, ("copied",)))
""")
    assert cell.stderr == ""
    assert notebook.value("import copy; copy.copy(Named())") == "'copied'"


def test_torchs_old_and_new_precision_switches_are_restored_from_any_state(run_script):
    need(modules=["torch"])
    run_script("""
        import itertools, torch, warnings
        from nbcluster.process_state.libraries.torch import ENTRIES

        entry, backends, key = ENTRIES[0], torch.backends, "float32 precision"
        states = [entry.get()[key]]
        for owner, name, value in [
            (backends, "fp32_precision", "ieee"),
            (backends, "fp32_precision", "tf32"),
            (backends.cuda.matmul, "allow_tf32", True),
            (backends.cuda.matmul, "fp32_precision", "tf32"),
            (backends.cudnn, "allow_tf32", False),
            (backends.cudnn.conv, "fp32_precision", "ieee"),
        ]:
            entry.set(key, states[0])
            setattr(owner, name, value)
            states.append(entry.get()[key])
        warnings.simplefilter("error")
        for state in itertools.chain(*itertools.permutations(states, 2)):
            entry.set(key, state)
            assert entry.get()[key] == state, (state, entry.get()[key])
        assert not torch.cuda.is_initialized()
    """)
