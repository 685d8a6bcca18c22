"""plotly and `tqdm.auto` show in a remote cell what they show in a local one."""

import json

import pytest

from tests.support.needs import need

pytestmark = pytest.mark.slow
FIGURE = "import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1, 2]))"
BAR = "from tqdm.auto import tqdm\nfor _ in tqdm(range(3)): pass"
PLOTLY_JS = 1_000_000


def shown(cell):
    """The kinds of data in each output, without a status line."""
    outputs = [*cell.displays, *(each["data"] for each in cell.contents("execute_result"))]
    kinds = [sorted(data) for data in outputs if not data.get("text/plain", "").startswith("Running")]
    return kinds, cell.stdout, cell.stderr


def size(cell):
    return len(json.dumps(cell.contents("display_data")))


@pytest.fixture
def kernel(_module_kernel):
    """With one CPU, a cell runs in the worker that the last task left."""
    need(modules=["plotly"])
    _module_kernel.run("%load_ext nbcluster\nimport nbcluster as nbc\nnbc.init(cpus=1)")
    return _module_kernel


def test_they_look_local_also_in_a_worker_whose_task_had_imported_them(kernel):
    load = "import plotly.io._renderers, tqdm.auto"
    pid = kernel.value(f"nbc.remote(lambda: exec({load!r}) or __import__('os').getpid()).remote().result()")
    assert kernel.value("%%remote\n__import__('os').getpid()") == pid
    # With `--no-out` the notebook does not import them, so the worker has to choose for itself.
    remote = [shown(kernel.run(f"%%remote --no-out\n{code}")) for code in (FIGURE, BAR)]
    assert remote == [shown(kernel.run(code)) for code in (FIGURE, BAR)]
    for code in (FIGURE, BAR):
        assert shown(kernel.run(f"%%remote\n{code}")) == shown(kernel.run(code))


def test_the_notebooks_renderer_is_used_and_its_script_is_sent_once(kernel):
    # As on Kaggle, where plotly chooses by what only the notebook's machine has.
    kernel.run("import plotly.io._renderers as it\nit.default_renderer = it.renderers.default = 'notebook'")
    cells = [kernel.run(f"{header}{FIGURE}") for header in ("%%remote\n", "%%remote -w new\n", "")]
    assert [size(cell) > PLOTLY_JS for cell in cells] == [True, False, False]
    assert shown(cells[1]) == shown(cells[2])
