"""`%%remote --profile` in a real kernel."""

import re
import subprocess
from pathlib import Path

import pytest

from tests import support
from tests.support.needs import need
from tests.support.profiles import chains_of, profile_of, text_of

REST = "import time\ndef rest():\n    time.sleep(0.1)"


def peak_megabytes(cell):
    return float(re.search(r"Peak memory ([\d.]+) MB", text_of(cell))[1])


def test_only_a_cell_that_asks_loads_the_profiler_and_it_leaves_nothing_running(kernel):
    plain = kernel.run("%%remote -w own\nimport sys, threading\n'pyinstrument' in sys.modules")
    assert (plain.value, profile_of(plain)) == ("False", None)
    assert kernel.value("%%remote -w own --profile\nsys.getprofile() is None") == "False"
    after = "sys.getprofile(), [it for it in threading.enumerate() if 'peaks' in it.name]"
    assert kernel.value(f"%%remote -w own\n{after}") == "(None, [])"
    cell = kernel.run("%%remote -w own --profile\nheld = [b'x' * 40_000_000, b'y' * 40_000_000, b'z' * 99]")
    assert re.search(r"held \((over )?[\d.]+ MB, kept in its workspace\)", text_of(cell))


def test_it_shows_the_steps_the_largest_variables_and_each_statements_calls(kernel):
    kernel.run(f"{REST}\nsent, small = b'x' * 3_000_000, 1")
    cell = kernel.run(
        "%%remote --profile\nfrom __future__ import annotations\n"
        "rest()  # <b>$x$\n"
        "power = 7 ** 300_000 % 10\n"
        "back, stays = sent[:2_000_000], b'x' * 70_000_000\n"
        "for _ in range(2):\n    time.sleep(0.05)\n"
        "power + small"
    )
    steps, variables, usage, *_ = text_of(cell).splitlines()
    assert (cell.value, cell.stderr) == ("2", "")
    assert re.fullmatch(r"Took .+: sending .+, waiting .+, loading .+, running .+, returning .+", steps)
    assert variables == (
        "Largest variables: stays (70 MB, left in the cluster); sent (3 MB, sent); back (2 MB, returned)"
    )
    assert re.fullmatch(r"Peak memory .+, [\d.]+ cores busy", usage)
    assert set(chains_of(cell)) >= {
        "line 3: rest()  # <b>$x$ > rest > sleep",
        "line 4: power = 7 ** 300_000 % 10",  # It calls nothing, so the sampler alone would miss it.
        "line 6: for _ in range(2): > sleep",
    }
    markup = profile_of(cell)["text/html"]
    assert "<b>$x$" not in markup and "nbcluster/" not in markup and "isprintable" not in markup
    again = kernel.run("%%remote --profile\nlen(sent)")
    assert "sent (3 MB, already in the cluster)" in text_of(again)


def test_the_peak_is_this_cells_own_although_the_memory_was_freed(kernel):
    wasteful = kernel.run("%%remote --profile\nimport time\nit = b'x' * 150_000_000\ntime.sleep(0.2)\ndel it")
    assert peak_megabytes(wasteful) > peak_megabytes(kernel.run("%%remote --profile\npass")) + 100


def test_a_cell_that_awaits_and_fails_in_the_background_has_a_profile(kernel):
    kernel.run(REST)
    cell = kernel.run("%%remote --profile -b\nimport asyncio\nawait asyncio.sleep(0.1)\nrest()\n1 / 0")
    kernel.until(lambda: profile_of(cell))
    assert set(chains_of(cell)) >= {"(awaiting)", "line 4: rest() > rest > sleep"}
    assert cell.error.startswith("ZeroDivisionError") and "--> 5 1 / 0" in cell.traceback


def test_an_interrupted_cell_shows_where_it_was(kernel):
    kernel.run(
        "import time\ndef hang():\n    time.sleep(0.1)\n    print('in', flush=True)\n    time.sleep(600)"
    )
    cell = kernel.start("%%remote --profile\nhang()")
    kernel.until(lambda: cell.stdout)
    kernel.interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    assert "line 2: hang() > hang > sleep" in chains_of(cell) and "pyinstrument" not in cell.traceback
    assert cell.traceback.count("in hang") == 1


@pytest.mark.slow
def test_a_cell_that_is_killed_inside_a_c_call_shows_that_call(kernel):
    kernel.run("import hashlib\ndef grind():\n    hashlib.pbkdf2_hmac('sha1', b'', b'', 2**31 - 1)")
    cell = kernel.run("%%remote --profile -b\ngrind()")
    cancel = f"%cluster cancel {cell.contents('execute_input')[0]['execution_count']}"
    kernel.until(lambda: "in grind" in kernel.value("nbc.stack()"))
    kernel.run(f"{cancel}\n{cancel}")
    kernel.until(lambda: profile_of(cell))
    assert "line 2: grind() > grind" in chains_of(cell)


@pytest.mark.slow
def test_ranks_are_shown_together_and_apart_and_a_lost_process_is_named(kernel):
    kernel.run(REST)
    cell = kernel.run("%%remote --profile --ranks 2\nimport os\nif os.environ['RANK'] == '1':\n    rest()")
    text = text_of(cell)
    assert "(slowest: rank " in text and "as the mean of 2 copies" in text
    assert re.findall(r"^(rank \d): ran ", text, re.MULTILINE) == ["rank 0", "rank 1"]
    assert chains_of(cell).count("line 3: if os.environ['RANK'] == '1': > rest") == 2
    lost = kernel.attempt("%%remote --profile\nos._exit(1)")
    assert lost.error.startswith("WorkerLostError") and "There are no samples of this cell" in text_of(lost)


@pytest.mark.slow
def test_the_driver_tells_the_peak_of_gpu_memory_whatever_library_took_it(new_kernel, tmp_path):
    need("cc")
    source = Path(support.__path__[0], "nvml_standin.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", source], check=True)
    users = tmp_path / "users"
    kernel = new_kernel(env={"LD_LIBRARY_PATH": str(tmp_path), "STANDIN_USER": str(users)})
    take = f"import os, pathlib\npathlib.Path({str(users)!r}).write_text(f'0 {{os.getpid()}} 100')"
    assert "peak GPU memory 105 MB" in text_of(kernel.run(f"%%remote --profile --gpu-ids 0\n{take}"))
