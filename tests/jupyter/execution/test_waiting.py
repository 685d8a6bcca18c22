"""`%cluster wait`, a bare `%cluster cancel`, and notebooks that no one attends."""

import subprocess
import sys

import nbformat
import pytest

from tests.support.needs import need


def test_wait_waits_for_all_and_raises_the_first_error_once(kernel, gate):
    kernel.run("%cluster wait")
    kernel.attempt(f"%%remote -b\n{gate.as_code}\nlate = 1\nraise KeyError('first')")
    second = kernel.attempt("%%remote -b --name second\n1 / 0")
    kernel.until(lambda: second.error)
    waiting = kernel.start("%cluster wait")
    kernel.until(lambda: any("Waiting for In[" in line for line in waiting.status_lines))
    gate.open()
    assert kernel.finish(waiting).error == "KeyError: 'first'"
    assert "raise KeyError('first')" in waiting.traceback and "failed in the background" in waiting.stderr
    assert kernel.value("%cluster wait\nlate") == "1"
    kernel.run("%cluster wait second")
    assert "No background cell is called" in kernel.attempt("%cluster wait third").error
    assert "not among the last" in kernel.attempt("%cluster wait 99999").error


def test_an_interrupt_ends_only_the_wait_and_a_bare_cancel_keeps_what_cells_assigned(kernel, gate):
    for name in "ab":
        kernel.attempt(f"%%remote -b\n{name} = [1]\n{gate.as_code}\n{name}.append(2)")
    gate.reached(2)
    waiting = kernel.start("%cluster wait")
    kernel.until(lambda: waiting.status_lines)
    kernel.interrupt()
    assert kernel.finish(waiting).error.startswith("KeyboardInterrupt")
    assert kernel.value("[task.state for task in nbc.tasks()].count('running')") == "2"
    assert kernel.value("%cluster cancel\na, b") == "([1], [1])"


@pytest.mark.parametrize("magic", ["", "%%remote --cpus 0", "%%remote --cpus 0 -b"])
def test_an_interrupted_map_leaves_its_results_in_the_notebook(kernel, gate, magic):
    hold = f"nbc.resources() and exec({gate.as_code!r})"  # With that answer, the head has the first result.
    kernel.run(f"pause = nbc.remote(cpus=2)(lambda n: {hold} if n else {magic!r})")
    cell = kernel.start(f"{magic}\npause.map(range(500))")
    gate.reached()
    if "-b" not in magic:
        kernel.interrupt()
        kernel.finish(cell)
        kernel.attempt("a_typo")
    assert kernel.value("%cluster cancel\nnbc.partial_results()[0]") == repr(magic)
    assert kernel.until(lambda: "interrupted with 1 item done. nbc.partial_results()" in cell.stderr)


def test_unattended_a_background_cell_ends_as_a_foreground_one_does(kernel):
    def run(code):
        return kernel.finish(kernel.start(code, allow_stdin=False))

    cell = run("%%remote -b\nprint('said')\n6 * 7")
    assert (cell.stdout, cell.value, cell.displays) == ("said\n", "42", [])
    assert "ran in the foreground" in run("%cluster wait\n%cluster output").stdout
    assert run("%%remote -b -w w\n1 / 0").error.startswith("ZeroDivisionError")


def test_unattended_cells_can_stay_in_the_background_and_wait_shows_them(kernel, gate):
    def run(code):
        return kernel.finish(kernel.start(code, allow_stdin=False))

    run("%cluster wait\n%env NBCLUSTER_BACKGROUND=always")
    background = run(f"%%remote -b\n{gate.as_code}\nprint('said')\n1 / 0")
    gate.open()
    kernel.until(lambda: any(line.startswith("Failed") for line in background.status_lines))
    cell = run("__import__('os').environ.pop('NBCLUSTER_BACKGROUND')\n%cluster wait")
    assert "said" in cell.stdout and "ZeroDivisionError" in cell.error
    assert run("%cluster wait").stdout == ""


@pytest.mark.slow
def test_papermill_saves_the_output_and_fails_with_the_last_cell(tmp_path):
    need(modules=["papermill"])
    sources = [
        "%load_ext nbcluster\nimport nbcluster as nbc",
        "%%remote -b\nprint('said')\nnbc.report(run='a', loss=1)\nx = 6",
        "%%remote -b\nimport time\ntime.sleep(1)\nraise KeyError(x * 7)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", "-k", "python3", "-l", "python"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "KeyError: 42" in done.stderr and "NBCLUSTER_BACKGROUND" in done.stderr
    cells = nbformat.read(tmp_path / "out.ipynb", as_version=4).cells
    _, said, failed = (cell.outputs for cell in cells if cell.cell_type == "code")
    assert (said[0].text, said[1].data["text/plain"]) == ("said\n", "loss: a 1")
    assert [each.evalue for each in failed] == ["42"]


def test_cancel_reaches_a_task_that_goes_on_after_it_was_stopped(kernel, gate):
    kernel.run(f"""
@nbc.remote
def stubborn():
    for _ in range(2):
        try:
            exec({gate.as_code!r})
        except KeyboardInterrupt:
            pass
ref = stubborn.remote()""")
    gate.reached()
    kernel.run("ref.stop()")
    gate.reached(2)
    assert "Cancelled 1 piece" in kernel.run("%cluster cancel").stdout
    gate.open()
    assert kernel.attempt("ref.result()").error.startswith("CancelledError")
