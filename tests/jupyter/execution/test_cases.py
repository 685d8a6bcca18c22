"""Cells that must give what they give with no cluster.

In the files of `cases/`, `=== name` starts a case, `---` a local cell and `--- remote` a remote one, whose
magic gets the rest of that line. Three kernels run the same cases in the same order: one with every cell
local, one with plain remote cells, and one with a workspace. A case whose name ends in `(new kernel)` depends
on what has not been imported yet, and gets kernels of its own. A case puts back the settings that would upset
the next.
"""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import repeat
from pathlib import Path

import pytest

from tests.support.kernel import Kernel
from tests.support.needs import need

pytestmark = pytest.mark.slow

MAGICS = (None, "%%remote", "%%remote -w w")


def libraries_in(cells):
    code = "\n".join(code for _, code in cells)
    lists = re.findall(r"^\s*import ([\w., ]+)", code, re.M) + re.findall(
        r"^\s*from ([\w.]+) import", code, re.M
    )
    names = {name.split()[0].partition(".")[0] for each in lists for name in each.split(",")}
    names.discard("__main__")
    return {name for name in names if not re.search(rf"\b{name}(\.py|/)", code)}  # Those the case writes.


def read_cases():
    for path in sorted((Path(__file__).parent / "cases").glob("*.txt")):
        _, *parts = re.split(r"^=== (.*)\n", path.read_text(), flags=re.M)
        for name, body in zip(parts[::2], parts[1::2], strict=True):
            pieces = ["", *re.split(r"^---(.*)\n", body, flags=re.M)]
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            cells = [(mark.strip(), code.strip()) for mark, code in pairs if code.strip()]
            yield pytest.param(name, cells, id=name)


@contextmanager
def three_kernels(folder):
    with ExitStack() as stack:
        kernels = [stack.enter_context(_closing(Kernel(folder))) for _ in MAGICS]
        for kernel in kernels[1:]:
            kernel.run("%load_ext nbcluster\n%cluster start --cpus 2 --simulate-gpus 1")
        yield kernels


@contextmanager
def _closing(kernel):
    try:
        yield kernel
    finally:
        kernel.close()


@pytest.fixture(scope="module")
def shared_kernels(tmp_path_factory):
    with three_kernels(tmp_path_factory.mktemp("cases")) as kernels:
        yield kernels


def shown(cell):
    pictures = [data["image/png"].strip() for data in cell.displays if "image/png" in data]
    error = cell.error and cell.error.partition(":")[0]
    return cell.stdout, cell.value, error, [hashlib.sha1(each.encode()).hexdigest() for each in pictures]


def play(kernel, magic, cells, folder):
    folder.mkdir()
    kernel.reset()
    kernel.run(f"__import__('os').chdir({str(folder)!r})")
    ran = [
        kernel.attempt((mark.replace("remote", magic, 1) + "\n" if magic and mark else "") + code)
        for mark, code in cells
    ]
    if magic == MAGICS[-1] and any(mark.startswith("remote --") for mark, _ in cells):
        kernel.run("%cluster close w --discard")
    return ran


@pytest.mark.parametrize(("name", "cells"), list(read_cases()))
def test_a_case_gives_what_it_gives_locally(request, tmp_path, name, cells):
    need(modules=libraries_in(cells))
    with ExitStack() as stack, ThreadPoolExecutor(len(MAGICS)) as pool:
        if name.endswith("(new kernel)"):
            kernels = stack.enter_context(three_kernels(tmp_path))
        else:
            kernels = request.getfixturevalue("shared_kernels")
        if any(mark.startswith("remote --") for mark, _ in cells):  # The workspace has another request.
            kernels[-1].attempt("%cluster close w --discard")
        folders = [tmp_path / str(number) for number in range(len(MAGICS))]
        # One goes first, or in a new environment all three would compile the libraries that the case imports.
        local = play(kernels[0], None, cells, folders[0])
        others = list(pool.map(play, kernels[1:], MAGICS[1:], repeat(cells), folders[1:]))
    assert not local[-1].error, local[-1].traceback
    assert any(shown(cell) != ("", None, None, []) for cell in local)
    for magic, ran in zip(MAGICS[1:], others, strict=True):
        for (_, code), wanted, got in zip(cells, local, ran, strict=True):
            assert shown(got) == shown(wanted), f"{magic}\n{code}\n{got.stderr}\n{got.traceback}"
