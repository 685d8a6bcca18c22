"""`%debug` opens in the frames that failed, in the worker that has them."""

import re

import pytest

FAILING = """
def divide(rows, by):
    total = sum(rows)
    return total / by
"""
TASK = FAILING.replace("def", "@nbc.remote\ndef")


def printed(cell):
    return re.sub(r"\x1b\[[\d;]*m", "", cell.stdout)


def debug(kernel, *commands, code="%debug"):
    """Returns what the session printed."""
    cell = kernel.start(code)
    assert set(kernel.answer(*commands)) == {"ipdb> "}
    return printed(kernel.finish(cell))


@pytest.mark.parametrize("header", ["%%remote", "%%remote -w w"])
def test_a_cells_frames_have_their_variables(kernel, header):
    kernel.run(f"import os\n{FAILING}")
    kernel.attempt(f"{header}\nscale, pid = 7, os.getpid()\ndivide([1, 2], 0)")
    text = debug(kernel, "p total, by", "p 'scale', scale", "up", "p 'there', pid == os.getpid()", "q")
    assert "return total / by" in text
    assert all(each in text for each in ("(3, 0)", "('scale', 7)", "('there', True)"))
    assert "nbcluster" not in debug(kernel, "where", "total + 1", "q")
    assert "The notebook does not see what you assign" in debug(kernel, "up", "scale = 9", "q")
    assert kernel.value(f"{header}\nscale + 1") == "8"


def test_pdb_on_opens_the_debugger_at_once(kernel):
    kernel.run(f"{FAILING}\n%pdb on")
    try:
        assert "(5, 0)" in debug(kernel, "p total, by", "q", code="%%remote\ndivide([5], 0)")
    finally:
        kernel.run("%pdb off")


def test_up_leads_from_a_task_through_its_caller_to_the_notebook(kernel):
    kernel.run(f"{TASK}\n@nbc.remote\ndef outer(middle):\n    return nbc.get(divide.remote([4], 0))")
    kernel.attempt("def top(mine):\n    return nbc.get(outer.remote('in outer'))\ntop('in top')")
    text = debug(kernel, "p total", "up", "p middle", "up", "p mine", "q")
    assert re.findall(r"^(4|'in \w+')$", text, re.MULTILINE) == ["4", "'in outer'", "'in top'"]


def test_an_actor_is_debugged_with_its_state_and_goes_on(kernel):
    kernel.run("""
@nbc.remote
class Counter:
    count = 0
    def add(self, step):
        self.count += 1
        return self.count / step
counter = Counter.remote()""")
    kernel.attempt("nbc.get(counter.add.remote(0))")
    assert "(1, 0)" in debug(kernel, "p self.count, step", "!self.count = 9", "q")
    assert kernel.value("nbc.get(counter.add.remote(2))") == "5.0"


def test_the_rank_that_failed_is_the_one_that_is_debugged(kernel):
    kernel.attempt(
        "%%remote --ranks 2\nimport os, time\nrank = int(os.environ['RANK'])\n"
        "assert rank == 0\nwhile True: time.sleep(0.01)"
    )
    assert "('rank', 1)" in debug(kernel, "p 'rank', rank", "q")


def test_a_background_cells_error_is_the_last_one(kernel):
    kernel.run(FAILING)
    kernel.attempt("{}['older']")
    cell = kernel.run("%%remote --background\nimport time\ntime.sleep(0.2)\ndivide([6], 0)")
    kernel.until(lambda: cell.error)
    assert "(6, 0)" in debug(kernel, "p total, by", "q")


def test_a_local_error_is_debugged_as_ever(kernel):
    kernel.run(FAILING)
    kernel.attempt("%%remote\ndivide([1], 0)")
    kernel.attempt("divide([2], 0)")
    assert "(2, 0)" in debug(kernel, "p total, by", "q")


def test_stop_ends_the_session_and_keeps_the_frames(kernel):
    kernel.attempt(f"%%remote\n{FAILING}\ndivide([3], 0)")
    cell = kernel.start("%debug")
    kernel.prompt()
    kernel.interrupt()
    kernel.finish(cell)
    assert "(3, 0)" in debug(kernel, "p total, by", "q")


@pytest.mark.parametrize(("giving", "value"), [("return", "4.0"), ("yield", "[4.0]")])
def test_frames_give_way_to_other_work_and_the_task_can_be_run_again(kernel, giving, value):
    kernel.run(TASK.replace("return", giving))
    kernel.attempt("nbc.get(divide.options(gpus=2, retries=1).remote([8], 0))")
    assert kernel.value("nbc.get(divide.options(gpus=2).remote([8], 2))") == value
    cell = kernel.start("%debug")
    assert kernel.answer("y", "p total, by", "q")[0] == "Run divide again under the debugger? [y/N] "
    text = printed(kernel.finish(cell))
    assert "The frames of divide are gone" in text
    assert "(8, 0)" in text


def test_a_task_that_must_not_be_repeated_is_not_offered(kernel):
    kernel.run(TASK)
    kernel.attempt("nbc.get(divide.options(gpus=2, retries=0).remote([8], 0))")
    kernel.run("nbc.get(divide.options(gpus=2).remote([8], 2))")
    assert "If it is safe to repeat, call it again" in kernel.run("%debug").stdout


def test_an_actor_that_only_a_frame_holds_keeps_no_work_waiting(kernel):
    kernel.run("""
@nbc.remote(gpus=2)
class Model:
    def ready(self): pass
@nbc.remote
def fail():
    model = Model.remote()
    nbc.get(model.ready.remote())
    raise ValueError""")
    kernel.attempt("nbc.get(fail.remote())")
    assert kernel.value("%%remote --gpus 2\n'ran'") == "'ran'"


def test_a_worker_that_has_died_has_no_frames(kernel):
    kernel.attempt("%%remote\nimport os\npid = os.getpid()\n1 / 0")
    kernel.run("os.kill(pid, 9)")
    assert "are gone" in kernel.run("%debug").stdout


def test_with_no_one_to_answer_debug_fails_as_a_prompt_does(kernel):
    kernel.attempt("%%remote\n1 / 0")
    assert kernel.finish(kernel.start("%debug", allow_stdin=False)).error.startswith("StdinNotImplemented")


def test_a_breakpoint_stops_a_cell_that_can_then_be_stepped(kernel):
    code = "%%remote\nx = 1\nbreakpoint()\nx += 1\ny = x * 10"
    assert "('x', 1)" in debug(kernel, "p 'x', x", "!x = 4", "n", "c", code=code)
    assert kernel.value("y") == "50"


def test_a_breakpoint_stops_a_task_that_the_notebook_waits_for(kernel):
    kernel.run("@nbc.remote\ndef double(n):\n    breakpoint()\n    return 2 * n")
    text = debug(kernel, "p 'n', n", "c", code="print('got', nbc.get(double.remote(21)))")
    assert "('n', 21)" in text
    assert "got 42" in text


def test_stepping_past_a_cells_end_leaves_its_worker_as_it_was(kernel):
    cell = kernel.start("%%remote\nbreakpoint()\nx = 1")
    while kernel.until(lambda: cell.finished or kernel.is_asking()) and not cell.finished:
        kernel.answer("n")
    assert (cell.error, kernel.value("%%remote\nimport sys\nx, sys.gettrace()")) == (None, "(1, None)")
