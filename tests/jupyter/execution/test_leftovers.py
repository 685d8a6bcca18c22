"""What cannot be as it is in the notebook says so when that begins to matter."""

import pytest

THREAD = "import threading\nstop = threading.Event()\ndef work(): stop.wait(5)\n"


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (
            THREAD + "threading.Thread(target=work, name='w').start()\nwhile not stop._cond._waiters: pass",
            "'w'",
        ),
        ("import threading\nthreading.Timer(1, lambda: 1).start()", "loses the cell's variables now"),
        ("import asyncio\nawait asyncio.sleep(0)\nasyncio.create_task(asyncio.sleep(9));", "asyncio task"),
        ("import asyncio\nasyncio.ensure_future(asyncio.sleep(9));", "asyncio task"),
        ("import ipywidgets\ndisplay(ipywidgets.Button())", "hear no more clicks"),
    ],
)
def test_what_outlives_its_cell_is_named_by_that_cell_alone(kernel, code, text):
    assert text in kernel.run(f"%%remote\n{code}").stderr
    assert kernel.run("%%remote\n1").stderr == ""


def test_a_thread_in_a_workspace_keeps_its_variables_and_says_when_its_changes_arrive(kernel):
    code = "import threading\nseen = []\nthreading.Timer(1, lambda: seen.append(1)).start()"
    assert "only when a later cell" in kernel.run(f"%%remote -w w\n{code}").stderr
    kernel.run("%%remote -w w\nwhile not seen: pass")
    assert kernel.value("seen") == "[1]"


def test_joined_threads_and_progress_bars_are_not_mentioned(kernel):
    code = (
        "import concurrent.futures as cf\nfrom tqdm.auto import tqdm\n"
        "with cf.ThreadPoolExecutor() as pool: squares = list(tqdm(pool.map(lambda n: n * n, range(3))))"
    )
    assert kernel.run(f"%%remote\n{code}").stderr == ""


@pytest.mark.parametrize("change", ["rows.append(1)", "rows += [1]", "%%remote\nrows[:] = [1]"])
def test_changing_what_a_queued_cell_has_yet_to_take_is_said(kernel, tmp_path, change):
    kernel.run(f"import os\nrows, other, flag = [], [], {str(tmp_path / 'flag')!r}")
    kernel.run("%%remote -b\nwhile not os.path.exists(flag): __import__('time').sleep(0.02)\nfirst = 1")
    kernel.run("%%remote -b\nsecond = first + len(rows)")
    assert kernel.run("other.append(1)\nlen(rows)").stderr == ""
    assert "is queued and has yet to take `rows`" in kernel.run(change).stderr
    (tmp_path / "flag").touch()
    assert kernel.value("second") == "2"


@pytest.mark.parametrize(
    ("start", "change"),
    [
        ("import pandas as pd\nit = pd.DataFrame({'a': [0]})", "it.insert(1, name, 1)"),
        ("import numpy as np\nit = np.random.default_rng(0)", "it.random(ord(name))"),
    ],
)
def test_two_background_cells_that_change_one_object_unseen_are_told(kernel, tmp_path, start, change):
    kernel.run(
        f"{start}\nimport os, time\ndef change(name):\n    {change}\n"
        f"    while not os.path.exists({str(tmp_path / 'flag')!r}): time.sleep(0.02)"
    )
    cells = [kernel.run(f"%%remote -b\n{name} = change({name!r})") for name in "xy"]
    (tmp_path / "flag").touch()
    kernel.run("x, y")
    kernel.until(lambda: any("changed the same part of `it`" in cell.stderr for cell in cells), timeout=20)
