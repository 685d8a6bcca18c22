"""An interrupt's grace and a time limit count the user's code only."""

import pytest

from nbcluster.node.lease import INTERRUPT_GRACE

SLOW = """
import time
class Slow:
    def __init__(self, seconds): self.seconds = seconds
    def __getstate__(self):
        time.sleep(vars(self).pop('seconds', 0))
        return {}
class SlowToLoad:
    def __reduce__(self): return time.sleep, (2.5,)
"""
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("header", ["%%remote", "%%remote -w w"])
def test_an_interrupted_cells_results_may_take_longer_than_the_grace_to_pack(kernel, header):
    kernel.run(SLOW)
    cell = kernel.start(
        f"{header}\nx = Slow({INTERRUPT_GRACE + 2})\nprint('ready', flush=True)\ntime.sleep(99)"
    )
    kernel.until(lambda: cell.stdout)
    kernel.interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    assert kernel.value("type(x) is Slow") == "True"


def test_a_time_limit_leaves_out_loading_inputs_and_packing_results(kernel):
    kernel.run(SLOW + "given = SlowToLoad()")
    kernel.run("%%remote --time-limit 1.5s\ngiven\nx = Slow(2.5)")
    assert kernel.value("type(x) is Slow") == "True"
    assert (
        kernel.value("type(nbc.remote(time_limit=1.5)(lambda: Slow(2.5)).remote().result()) is Slow")
        == "True"
    )


@pytest.mark.parametrize("flags", ["", "-w limited", "-b"])
def test_a_cell_that_passes_its_time_limit_keeps_what_it_had_assigned(kernel, flags):
    cell = kernel.attempt(f"""%%remote --time-limit 0.3s {flags}
import time
history = [1, 2]
try:
    time.sleep(600)
except KeyboardInterrupt:
    history.append('caught')""")
    assert kernel.value("history") == "[1, 2]"
    assert kernel.until(lambda: cell.error).startswith("TimeLimitError: The cell ran for")
    assert "time.sleep(600)" in cell.traceback


@pytest.mark.parametrize(
    "code",
    [
        "try: time.sleep(600)\nexcept: pass",
        pytest.param("hashlib.pbkdf2_hmac('sha1', b'', b'', 2**31 - 1)", marks=pytest.mark.slow),
    ],
)
def test_so_does_one_that_hides_the_stop_or_is_in_compiled_code(kernel, code):
    cell = kernel.attempt(f"%%remote --time-limit 0.3s\nimport hashlib, time\nbest = 7\n{code}")
    assert cell.error.startswith("TimeLimitError") and kernel.value("best") == "7"


@pytest.mark.slow
def test_one_that_holds_the_gil_is_killed_and_names_what_is_lost(kernel):
    kernel.run("best = 1")
    cell = kernel.attempt("%%remote --time-limit 0.3s\nbest = 7\nsum(range(10**15))")
    assert cell.error.startswith("TimeLimitError") and "`best` has the value from before" in cell.stderr
