"""A cell that does not stop when interrupted is killed only by the user, after what can be saved is."""

import time

import pytest

# No signal ends the second lock. With CDLL other threads go on meanwhile, and with PyDLL they do not.
STUCK = """
import ctypes
def stick(library):
    lock, mutex = library(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
    lock(mutex)
    print('in', flush=True)
    lock(mutex)
"""
CATCHING = """
import time
while True:
    try:
        print('in')
        time.sleep(600)
    except KeyboardInterrupt: pass
"""


def stop(kernel, cell, press=None):
    """Press Stop once the cell has printed, and return what its status line then advises."""
    kernel.until(lambda: cell.stdout)
    time.sleep(0.2)  # It is to be past its print.
    (press or kernel.interrupt)()
    return kernel.until(lambda: next((line for line in cell.status_lines if " again to " in line), None))


@pytest.mark.slow
def test_a_cell_in_compiled_code_says_so_and_a_kill_saves_its_variables(kernel):
    kernel.run("c = old = 1")
    cell = kernel.start("""%%remote
import numpy as np
from sklearn.svm import SVC
c, rows = 3, np.random.rand(60_000, 50)
model = SVC(verbose=True).fit(rows, np.random.rand(60_000) > 0.5)""")
    advice = stop(kernel, cell)
    assert "inside compiled code (_dense_fit in _base.py)" in advice
    assert "Its variables are saved first" in advice
    kernel.interrupt()
    assert "What it had assigned is saved" in kernel.finish(cell).error
    assert "SVC(verbose=True).fit" in cell.traceback
    assert kernel.value("%%remote\nc, old, rows.shape") == "(3, 1, (60000, 50))"


def test_code_that_catches_the_interrupt_is_ended_by_the_second_and_its_workspace_lives(kernel):
    pid = kernel.value("%%remote -w w\nimport os, threading\nlock = threading.Lock()\nos.getpid()")
    cell = kernel.start(f"%%remote -w w\nc = 3\n{CATCHING}")

    def double_click():
        kernel.interrupt()
        time.sleep(0.05)
        kernel.interrupt()

    assert "has caught the interrupt" in stop(kernel, cell, double_click)
    assert not cell.finished
    kernel.interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    assert kernel.value("%%remote -w w\nc, lock.locked(), os.getpid()") == f"(3, False, {pid})"


@pytest.mark.slow
def test_a_killed_workspace_first_hands_over_its_large_values(kernel):
    kernel.run(STUCK)
    kernel.run("%%remote -w w\nimport threading\nbig, lock = bytearray(70_000_000), threading.Lock()")
    cell = kernel.start("%%remote -w w\nbig[0], c = 5, 3\nstick(ctypes.CDLL)")
    advice = stop(kernel, cell)
    assert "kill workspace 'w'" in advice
    assert "except `lock`" in advice
    kernel.interrupt()
    assert "`lock` could not be saved" in kernel.finish(cell).stderr
    assert kernel.value("%%remote -w w\nbig[0], len(big), c") == "(5, 70000000, 3)"


def test_where_nothing_can_be_saved_the_user_hears_so_before_and_after(kernel):
    kernel.run(f"{STUCK}\nc = 1")
    cell = kernel.start("%%remote\nc = 3\nstick(ctypes.PyDLL)")
    assert "loses what it has changed, and `c`" in stop(kernel, cell)
    kernel.interrupt()
    kernel.until(lambda: "To give that up" in cell.status_lines[-1])
    kernel.interrupt()
    assert "was killed" in kernel.finish(cell).error
    assert "`c` has the value from before it" in cell.stderr


def test_a_background_cell_takes_the_same_steps_by_cancel(kernel):
    kernel.run(STUCK)
    cell = kernel.run("%%remote --background\nc = 3\nstick(ctypes.CDLL)")
    cancel = f"%cluster cancel {cell.contents('execute_input')[0]['execution_count']}"
    assert f"`{cancel}` again" in stop(kernel, cell, lambda: kernel.run(cancel))
    kernel.run(cancel)
    kernel.until(lambda: cell.error)
    assert kernel.value("c") == "3"


@pytest.mark.parametrize(("flags", "what"), [("", ""), ("", "{running}"), ("--ranks 2", "")])
def test_every_way_to_cancel_a_cell_brings_back_what_it_has_assigned(kernel, gate, flags, what):
    cell = kernel.run(f"%%remote --background {flags}\nsteps = [1]\n{gate.as_code}")
    gate.reached(2 if flags else 1)
    kernel.run("running = next(task.id for task in nbc.tasks() if task.state == 'running')")
    assert kernel.run(f"%cluster cancel {what}").stdout == "Cancelled 1 piece of work.\n"
    assert kernel.until(lambda: cell.error).startswith("CancelledError")
    assert kernel.value("steps") == ("Gathered({0: [1], 1: [1]})" if flags else "[1]")
    assert "failed" not in cell.stderr


@pytest.mark.slow
@pytest.mark.parametrize("show", ["clear_output(wait=True); print(i)", "display(i)", "handle.update(i)"])
def test_a_flood_of_displays_is_paced_and_ends_with_the_last(kernel, show):
    cell = kernel.start(f"""%%remote
from IPython.display import clear_output
handle, i = display('start', display_id=True), 0
while True:
    i += 1
    {show}""")
    kernel.until(lambda: len(cell.messages) > 220)
    kernel.interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    i = int(kernel.value("i"))
    # Not what the page ends with: after a `clear_output`, the error replaces that, as it does locally.
    shown = cell.contents("stream", "display_data", "update_display_data")
    texts = [each.get("text") or each["data"].get("text/plain", "") for each in shown]
    assert int([text for text in texts if text.strip().isdigit()][-1]) in (i - 1, i)
    if show != "display(i)":
        assert len(cell.messages) < i


def test_an_interrupt_that_lands_in_a_finalizer_is_sent_again(kernel, gate):
    kernel.run(f"class Slow:\n    def __del__(self): exec({gate.as_code!r})")
    for count, header in enumerate(["", "%%remote"], 1):
        cell = kernel.start(f"{header}\nimport time\nSlow()\ntime.sleep(600)")
        gate.reached(count)
        kernel.interrupt()
        assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
