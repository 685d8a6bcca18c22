"""What a remote cell shows, and where."""

import psutil
import pytest


def test_prints_of_python_c_and_subprocesses_stream_while_the_cell_runs(kernel, tmp_path):
    cell = kernel.start(
        "%%remote\nimport ctypes, os, subprocess, sys, time\n"
        "print('python')\nos.write(1, b'descriptor\\n')\nsubprocess.run(['echo', 'child'])\n"
        "os.write(2, b'raw error\\n')\nprint('naïve ✓', end='', file=sys.stderr)\n"
        f"while not os.path.exists('{tmp_path}/go'): time.sleep(0.02)\n"
        "ctypes.CDLL(None).printf(b'buffered');"
    )
    kernel.until(lambda: "child" in cell.stdout and "naïve ✓" in cell.stderr and "raw error" in cell.stderr)
    (tmp_path / "go").touch()
    assert kernel.finish(cell).stdout == "python\ndescriptor\nchild\nbuffered"


def test_a_command_that_prints_and_ends_just_after_a_wait_for_it_loses_no_output(kernel):
    late = (
        "import os, pexpect.pty_spawn, unittest.mock\n"
        "usual = pexpect.pty_spawn.select_ignore_interrupts\n"
        "def select(readers, writers, errors, timeout):\n"
        "    if not timeout: return usual(readers, writers, errors, timeout)\n"
        "    os.write(readers[0], b'\\n')\n"
        "    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)\n"
        "    return [], [], []\n"
        "with unittest.mock.patch('pexpect.pty_spawn.select_ignore_interrupts', select):\n"
        "    !read line; echo last words\n"
        "del select, usual"
    )
    assert kernel.run(f"%%remote\n{late}").stdout.strip() == "last words"


def test_a_task_prints_and_displays_under_the_cell_that_submitted_it(kernel, tmp_path):
    submitter = kernel.run(
        "import os, time\nfrom IPython.display import HTML\n"
        "@nbc.remote\ndef talk():\n"
        f"    while not os.path.exists('{tmp_path}/go'): time.sleep(0.02)\n"
        "    print('late')\n    display(HTML('<b>late</b>'))\n"
        "ref = talk.remote()"
    )
    other = kernel.run(f"open('{tmp_path}/go', 'w').close()\nref.result()")
    kernel.until(lambda: submitter.stdout and submitter.displays)
    assert (submitter.stdout, submitter.displays[0]["text/html"]) == ("late\n", "<b>late</b>")
    assert (other.stdout, other.displays) == ("", [])


def test_a_tasks_prints_fall_between_the_notebooks_own(kernel):
    assert kernel.run("print(1)\nnbc.remote(print).remote(2).result()\nprint(3)").stdout == "1\n2\n3\n"


def test_capture_and_time_work_around_a_remote_cell(kernel):
    assert kernel.run("%%capture caught\n%%remote\nprint('inside')\ndisplay(5)").stdout == ""
    assert kernel.value("caught.stdout, caught.outputs[0].data['text/plain']") == "('inside\\n', '5')"
    timed = kernel.run("%%remote\n%time x = sum(range(5))\nx")
    assert (timed.value, "Wall time" in timed.stdout) == ("10", True)


def test_widgets_and_progress_bars_appear_and_update(kernel):
    cell = kernel.run("%%remote\nfrom tqdm.auto import tqdm\nfor _ in tqdm(range(3)): pass")
    (view,) = [data["application/vnd.jupyter.widget-view+json"] for data in cell.displays]
    assert view["model_id"] in [each["comm_id"] for each in cell.contents("comm_open")]
    assert 3 in [each["data"]["state"].get("value") for each in cell.contents("comm_msg")]
    assert "3/3" in kernel.run("%%remote\nfrom tqdm import tqdm\nfor _ in tqdm(range(3)): pass").stderr


@pytest.mark.slow
def test_a_figure_is_shown_once_and_a_semicolon_hides_the_last_value(kernel):
    cell = kernel.run("%%remote\nimport matplotlib.pyplot as plt\nplt.plot([1, 2]);  # Quietly.")
    assert (["image/png" in data for data in cell.displays], cell.value) == ([True], None)
    after = kernel.run("%%remote\n1; 2  # Aloud;")
    assert (after.displays, after.value) == ([], "2")


def test_a_log_record_of_a_task_appears_under_the_cell_that_submitted_it(kernel, tmp_path):
    submitter = kernel.run(
        "import logging, os, time\n@nbc.remote\ndef talk():\n"
        f"    while not os.path.exists('{tmp_path}/go'): time.sleep(0.02)\n"
        "    logging.getLogger('mine').warning('late')\n"
        "ref = talk.remote()"
    )
    other = kernel.run(f"open('{tmp_path}/go', 'w').close()\nref.result()")
    kernel.until(lambda: submitter.stderr or other.stderr)
    assert (submitter.stderr, other.stderr) == ("late\n", "")


def test_a_traceback_has_the_users_lines_and_none_of_ours(kernel):
    kernel.run("def divide(a):\n    b = 0\n    return a / b")
    for code, line in (
        ("%%remote\n\nx = 1\ndivide(x)", "4 divide(x)"),
        ("nbc.remote(divide).remote(1).result()", "1 nbc"),
    ):
        text = kernel.attempt(code).traceback
        assert f"----> {line}" in text
        assert "in divide" in text
        assert "----> 3     return a / b" in text
        assert "nbcluster" not in text
        assert "run_cell_magic" not in text


@pytest.mark.slow
def test_a_million_lines_are_thinned_and_end_with_the_last(kernel):
    before = psutil.Process(kernel.pid).memory_info().rss
    cell = kernel.run("%%remote\nfor n in range(1_000_000): print(n, 'x' * 100)", timeout=170)
    assert cell.stdout.startswith("0 x")
    assert cell.stdout.splitlines()[-1].startswith("999999 x")
    assert "lines dropped" in cell.stdout
    assert len(cell.stdout) < 20_000_000
    assert psutil.Process(kernel.pid).memory_info().rss - before < 80_000_000


@pytest.mark.slow
def test_a_slow_cell_shows_one_line_that_says_why_it_waits_and_then_where_it_runs(kernel, tmp_path):
    holder = kernel.run("@nbc.remote(gpus=2)\nclass Hog: pass\nHog.remote()")
    number = holder.contents("execute_result")[0]["execution_count"]
    cell = kernel.start("%%remote --gpus 1\nprint('ran')")
    kernel.until(lambda: cell.status_lines)
    assert f"kept alive by `Out[{number}]`" in cell.status_lines[-1]
    kernel.interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    kernel.run(f"nbc.kill(Out[{number}])")

    cell = kernel.start(
        f"%%remote --gpus 1\nimport os, time\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.02)"
    )
    kernel.until(lambda: len(cell.status_lines) > 1)
    assert cell.status_lines[-1].startswith("Running on local, simulated GPU")
    assert len(cell.displays) == 1
    (tmp_path / "go").touch()
    assert kernel.finish(cell).displays == []


def test_an_interrupt_raises_in_the_cell_and_keeps_what_it_assigned(kernel):
    cell = kernel.start("%%remote\nimport time\nbefore = 1\nprint('in')\ntime.sleep(600)")
    kernel.until(lambda: cell.stdout)
    kernel.interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    assert kernel.value("before") == "1"
