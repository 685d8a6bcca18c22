"""Stop never splits or loses the results of a cell that has ended."""

import time

import pytest

# Each pauses at a gate when the notebook, and only the notebook, loads it or writes a change into it.
SLOW = """
import os
from gates import Gate
kernel_pid, gate = os.getpid(), Gate({folder!r}, "gate0")
def pause_in_the_notebook():
    if os.getpid() == kernel_pid: gate.pause()
def load_slowly():
    pause_in_the_notebook()
    return "loaded"
class SlowToLoad:
    def __reduce__(self): return load_slowly, ()
class SlowToWrite:
    def __setstate__(self, state):
        pause_in_the_notebook()
        vars(self).update(state)
n, first, target, last = 0, [], SlowToWrite(), []
target.value = "old"
"""
BODY = "n += 1\nfirst.append(n)\ntarget.value = n\nlast.append(n)\n"
everywhere = pytest.mark.parametrize("header", ["%%remote\n", "%%remote -w w\n"], ids=["plain", "workspace"])


@pytest.fixture
def kernel(kernel, gate, tmp_path, pytestconfig):
    # Not as `tests.support`: IPython 7 puts a package of its own named `tests` on the path.
    kernel.run(f"import sys\nsys.path.append({str(pytestconfig.rootpath / 'tests' / 'support')!r})")
    kernel.run(SLOW.format(folder=str(tmp_path)))
    return kernel


def check_that_both_sides_have_everything(kernel, header):
    assert kernel.value("n, first, target.value, last") == "(1, [1], 1, [1])"
    assert kernel.value(f"{header}{BODY}n, first, last") == "(2, [1, 2], [1, 2])"


@everywhere
def test_an_interrupt_while_results_load_waits_for_them(kernel, gate, header):
    cell = kernel.start(f"{header}{BODY}made = SlowToLoad()\n'shown'")
    gate.reached()
    kernel.interrupt()
    kernel.until(lambda: any("Interrupt again" in line for line in cell.status_lines))
    gate.open()
    assert kernel.finish(cell).error == (
        "KeyboardInterrupt: The cell had already ended, and its results are in place."
    )
    assert (cell.value, kernel.value("made")) == ("'shown'", "'loaded'")
    check_that_both_sides_have_everything(kernel, header)


@everywhere
def test_a_second_interrupt_frees_the_kernel_and_the_results_arrive_later(kernel, gate, header):
    cell = kernel.start(f"{header}{BODY}made = SlowToLoad()")
    gate.reached()
    kernel.interrupt()
    kernel.until(lambda: any("Interrupt again" in line for line in cell.status_lines))
    time.sleep(1)  # Any sooner, it would be a double click.
    kernel.interrupt()
    assert "results arrive in the background" in kernel.finish(cell).error
    assert kernel.value("1 + 1") == "2"
    gate.open()
    assert kernel.value("made") == "'loaded'"
    check_that_both_sides_have_everything(kernel, header)


@everywhere
@pytest.mark.parametrize("presses", [1, 3])
def test_interrupts_between_two_write_backs_split_nothing(kernel, gate, header, presses):
    cell = kernel.start(header + BODY)
    gate.reached()
    for _ in range(presses):
        kernel.interrupt()
    gate.open()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    check_that_both_sides_have_everything(kernel, header)


@everywhere
def test_an_interrupt_while_inputs_are_pickled_changes_nothing(kernel, gate, header):
    kernel.run(
        "class SlowToSend:\n    def __reduce__(self): return str, (gate.pause(),)\nsent = SlowToSend()"
    )
    cell = kernel.start(f"{header}{BODY}sent")
    gate.reached()
    kernel.interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    gate.open()
    kernel.run(header + BODY)
    check_that_both_sides_have_everything(kernel, header)


@everywhere
def test_an_interrupt_while_the_worker_packs_results_stops_the_notebook_after_them(kernel, gate, header):
    kernel.run("class SlowToPack:\n    def __reduce__(self): return str, (gate.pause(),)")
    cell = kernel.start(f"{header}{BODY}made = SlowToPack()")
    gate.reached()
    kernel.interrupt()
    gate.open()
    assert "had already ended" in kernel.finish(cell).error
    check_that_both_sides_have_everything(kernel, header)


@everywhere
def test_an_interrupt_that_the_cell_catches_is_over(kernel, gate, header):
    cell = kernel.start(f"{header}try: gate.pause()\nexcept KeyboardInterrupt: print('caught')")
    gate.reached()
    kernel.interrupt()
    assert (kernel.finish(cell).error, cell.stdout) == (None, "caught\n")
