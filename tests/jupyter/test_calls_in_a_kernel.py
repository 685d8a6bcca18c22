"""What `tests/api` tries in a plain process, with a notebook's own functions and warnings."""

import pytest

pytestmark = pytest.mark.slow


def test_a_wrong_argument_warns_under_its_cell_and_fail_fast_keeps_the_results(kernel):
    kernel.run("@nbc.remote(cpus=2)\ndef divide(n, by):\n    return n / by")
    assert "divide(n, by): missing a required argument: 'by'" in kernel.run("ref = divide.remote(1)").stderr
    assert kernel.attempt("ref.result()").error.startswith("TypeError")
    assert kernel.attempt("divide.map([6, None], by=2, fail_fast=True)").error.startswith("TypeError")
    assert kernel.value("nbc.partial_results()[0]") == "3.0"


def test_a_forced_cancel_ends_a_task_that_ignores_interrupts(kernel, gate):
    kernel.run(f"""
import signal
@nbc.remote
def deaf():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exec({gate.as_code!r})
ref = deaf.remote()""")
    gate.reached()
    assert kernel.value("ref.cancel(force=True)") == "True"
    kernel.until_all_is_free()


def test_joblib_reaches_a_managers_list_with_what_its_initializer_has_set(kernel):
    cell = kernel.run("""
import joblib, multiprocessing
def load():
    global factor
    factor = 10
def note(n):
    items.append(factor * n)
with multiprocessing.Manager() as manager:
    items = manager.list()
    joblib.Parallel(2, "nbcluster", initializer=load)(map(joblib.delayed(note), range(3)))
    print(sorted(items))""")
    assert cell.stdout == "[0, 10, 20]\n"
