"""Looking at the user's objects and code never fails as if the user's cell had."""

import pytest

from tests.support.needs import need

HOSTILE = """
import weakref
from tqdm.auto import tqdm
touched = []
class Meta(type):
    def __instancecheck__(cls, obj): return touched.append("instancecheck")
class Spy(metaclass=Meta):
    def __getattribute__(self, name):
        touched.append(name)
        raise RuntimeError(name)
    def __len__(self): return touched.append("len")
    def __eq__(self, other): return touched.append("eq")
    def __hash__(self): return touched.append("hash")
class SpyList(list):
    def __iter__(self): return touched.append("iter")
bar = tqdm(range(3), disable=False)
for _ in bar: pass
dead, spy = weakref.proxy(Spy()), Spy()
nested = [{"dead": dead, "spy": spy}, SpyList([1]), bar]
"""


@pytest.mark.parametrize("flags", ["", "--gpus 1", "-w w --gpus 1", "-b --gpus 1", "--each gpu"])
@pytest.mark.parametrize("data", ["[[1.0]]", pytest.param("torch.nn.Linear(1, 1)", marks=pytest.mark.slow)])
def test_variables_that_a_cell_does_not_read_run_no_code(kernel, flags, data):
    if "torch" in data:
        need(modules=["torch"])
        kernel.run("import torch")
    kernel.run(f"{HOSTILE}data = {data}")
    kernel.run(f"%%remote {flags}\nok = data is not None")
    assert "True" in kernel.value("ok")
    assert kernel.value("touched") == "[]"
    kernel.run("del dead, spy, nested")


def test_a_dead_proxy_in_an_input_is_named(kernel):
    kernel.run("import weakref\nclass A: pass\nbox = {'dead': weakref.proxy(A())}")
    error = kernel.attempt("%%remote\nlen(box)").error
    assert error.startswith("SerializationError: `box` cannot be sent") and "box['dead']" in error


LONG = {
    "elifs": "if x == -1: y = 0\n" + "".join(f"elif x == {n}: y = {n}\n" for n in range(300)),
    "calls": "y = int(str(x)" + ".strip()" * 300 + ")",
    "sums": "y = x" + " + 0" * 300,
    "in a function": "def f():\n    return x" + ".conjugate()" * 300 + "\ny = f()",
}


@pytest.mark.parametrize("header", ["", "%%remote\n", "%%remote -b\n"])
@pytest.mark.parametrize("code", LONG.values(), ids=LONG)
def test_long_code_that_python_accepts_runs(kernel, header, code):
    kernel.run("%%remote --out unused\nx, unused = 299, 0")  # `x` stays, so a local cell must be analysed.
    kernel.run(header + code)
    assert kernel.value("y") == "299"


@pytest.mark.parametrize(
    ("module", "name", "doing"),
    [
        ("jupyter.execution.planning", "Collector", "sending the cell's inputs"),
        ("jupyter.execution.run", "Arrival", "receiving the cell's results"),
    ],
)
def test_a_fault_of_ours_says_that_it_is_not_the_users(kernel, module, name, doing):
    kernel.run(
        f"from unittest import mock\nx = 1\n"
        f"broken = mock.patch('nbcluster.{module}.{name}', side_effect=KeyError('x'))\nbroken.start();"
    )
    error = kernel.attempt("%%remote\ny = x").error
    kernel.run("broken.stop();")
    assert error.startswith(f"ClusterError: nbcluster failed while {doing}: KeyError")
    assert "not an error in your cell" in error
    assert kernel.value("%%remote\nx") == "1"
