"""A worker keeps an unchanged input between cells, and never one that work may have spoiled."""

import pytest

SETUP = """
import os
def count_load(value):
    with open("loads", "a") as log: log.write("x")
    return value
class Counted:
    def __reduce__(self): return count_load, ("counted",)
def loads(): return os.path.getsize("loads")
open("loads", "w").close()
rows = [{"n": n} for n in range(20_000)]
"""


@pytest.fixture(scope="module")
def one_worker(_module_kernel):
    _module_kernel.run("%load_ext nbcluster\nimport nbcluster as nbc\nnbc.init(cpus=1)")
    return _module_kernel


@pytest.fixture
def kernel(one_worker):
    one_worker.run("%reset -f\nimport nbcluster as nbc")
    one_worker.run(SETUP)
    return one_worker


def test_an_unchanged_input_is_loaded_once_and_a_changed_one_again(kernel):
    kernel.run("rows.append(Counted())")
    assert [kernel.value("%%remote\nlen(rows)") for _ in range(3)] == ["20001"] * 3
    assert kernel.value("loads()") == "1"
    kernel.run("rows[7]['n'] = 'edited'")
    assert kernel.value("%%remote\nrows[7]") == "{'n': 'edited'}"
    assert kernel.value("loads()") == "2"


@pytest.mark.parametrize(
    "spoil",
    [
        ["%%remote --no-out\nrows[7]['n'] = 'spoiled'"],
        ["%%remote --no-out\nrows[7]['n'] = 'spoiled'\n1 / 0"],
        ["%%remote\nimport threading\nrows[7]['n'] = threading.Lock()"],
        ["%%remote\nrows[7]['n'] = 'spoiled'", "rows[7]['n'] = 7"],
        ["%%remote\nos.kept = rows", "%%remote\nos.kept[7]['n'] = 'spoiled'"],
        ["%%remote\nos.kept = rows", "nbc.get(nbc.remote(lambda: os.kept[7].update(n='spoiled')).remote())"],
    ],
    ids=["discarded", "failed", "unpicklable", "undone", "by a later cell", "by a task"],
)
def test_a_spoiled_copy_never_reaches_another_cell(kernel, spoil):
    pid = kernel.value("%%remote\nlen(rows) and os.getpid()")
    errors = [kernel.attempt(code).error for code in spoil]
    assert set(errors) <= {None, "ZeroDivisionError: division by zero"}
    assert kernel.value("%%remote\nrows[7], os.getpid()") == f"({{'n': 7}}, {pid})"
