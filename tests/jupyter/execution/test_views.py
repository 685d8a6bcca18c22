"""What the cases in `views.txt` cannot show: how much travels, and what is said of a graph that does not."""

import pytest

from tests.support.needs import need

COUNT_BYTES = """
from nbcluster.client import shipping
def count(moved, pack=shipping.pack, unpack=shipping.unpack):
    shipping.pack = lambda *args, **named: moved.append(args[1].size) or pack(*args, **named)
    shipping.unpack = lambda *args: moved.append((pickled := unpack(*args)).size) or pickled
count(moved := [])
"""
BASES = [
    pytest.param("numpy", "numpy.arange(4e6)", id="numpy"),
    pytest.param("torch", "torch.arange(4e6, dtype=torch.float64)", id="torch", marks=pytest.mark.slow),
]
VIEWS = ("[base[5]]", "[base[:, 7]]", "[base[0], base[-1]]", "[base[5], base[:, 7], base[-1]]")
LINE = 2000 * 8
"""The bytes of a row or a column."""
HEADERS = ("%%remote\n", "%%remote -w w\n")


@pytest.mark.parametrize(("library", "numbers"), BASES)
def test_small_views_travel_without_a_base_that_is_out_of_reach(new_kernel, library, numbers):
    need(modules=[library])
    kernel = new_kernel()
    kernel.run(f"import {library}\nnbc.init(cpus=2)\n{COUNT_BYTES}")
    total = "[float(view.sum()) for view in views]"
    for views in VIEWS:
        kernel.run(f"def make():\n    base = {numbers}.reshape(2000, 2000)\n    return {views}")
        expected = kernel.value(f"views = make()\n{total}")
        for header in HEADERS:
            for maker, reader in (("", header), (header, "")):
                kernel.run("moved.clear(); del views")
                kernel.run(f"{maker}views = make()")
                assert kernel.value(reader + total) == expected
                assert LINE <= int(kernel.value("sum(moved)")) < 2000 * LINE / 50, (views, maker, reader)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("computes", "differentiates", "warnings"),
    [
        ("%%remote\n", "", 1),
        ("", "%%remote\n", 1),
        ("%%remote -w w\n", "", 1),
        ("%%remote -w w\n", "%%remote -w w\n", 0),
    ],
    ids=["from a cell", "to a cell", "from a workspace", "within a workspace"],
)
def test_backward_warns_when_it_reaches_a_tensor_from_another_process(
    kernel, computes, differentiates, warnings
):
    need(modules=["torch"])
    kernel.run("import torch\nfirst, last = (torch.ones(2, requires_grad=True) for _ in range(2))")
    assert kernel.run(f"{computes}hidden = first * 2").stderr == ""
    assert kernel.run(f"{differentiates}(hidden.detach() * last).sum().backward()").stderr == ""
    cell = kernel.run(f"{differentiates}(hidden * last).sum().backward()\nfirst.grad is None")
    assert cell.stderr.count("backward() has reached a tensor that a cell computed in another") == warnings
    assert (cell.value, kernel.value("last.grad.tolist()")) == (str(bool(warnings)), "[4.0, 4.0]")
