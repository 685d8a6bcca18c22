"""Each program makes some values and defines `check()`, which must pass wherever they are sent.

A program may start with `needs` and a module or a version of Python.
"""

import re
import sys
from pathlib import Path

import pytest

from tests.support.needs import need

pytestmark = pytest.mark.slow

MAKER = """
import types
@nbc.remote
class Maker:
    def call(self, function):
        return function()

    def define(self, source):
        import sys
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(source, vars(main))
        return main.check
"""
SENDER = """
if not hasattr(get_ipython(), "sender"):
    get_ipython().sender = Maker.options(cpus=0).remote()
"""
"""One actor sends every program's values. One that receives is new, so that it has imported nothing."""
ROUTES = {
    "to a task": lambda source: [source, "nbc.remote(check).remote().result()"],
    "to an actor": lambda source: [source, MAKER, "Maker.remote().call.remote(check).result()"],
    "from an actor": lambda source: [
        MAKER,
        SENDER,
        f"get_ipython().sender.define.remote({source!r}).result()()",
    ],
    "to a cell": lambda source: [source, "%%remote\ncheck()"],
    "from a cell": lambda source: [f"%%remote\n{source}", "check()"],
}


def cases():
    for path in sorted((Path(__file__).parent / "programs").glob("*.txt")):
        _, *parts = re.split(r"^=== (.*)\n(?:needs (.*)\n)?", path.read_text(), flags=re.M)
        for name, needs, source in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            version = tuple(map(int, re.findall(r"\d+", needs or "")))
            modules = [needs] if needs and not version else []
            marks = [pytest.mark.slow] if set(modules) - {"numpy"} else []
            for route, cells in ROUTES.items():
                # Annotations are looked up in `__main__`, and an actor does not bind the notebook's names.
                if sys.version_info >= version and (path.stem, route) != ("annotations", "from an actor"):
                    yield pytest.param(modules, cells(source), id=f"{name}, {route}", marks=marks)


@pytest.mark.parametrize(("modules", "cells"), list(cases()))
def test_values_arrive_whole(kernel, modules, cells):
    need(modules=modules)
    for cell in cells:
        kernel.run(cell)
