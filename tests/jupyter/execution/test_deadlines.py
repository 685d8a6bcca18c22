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
