"""The status line disturbs no output, and leaves nothing in the saved notebook."""

import time


def saved(cell):
    return [each.get("text") or each.get("ename") or each["data"].get("text/plain") for each in cell.outputs]


def is_running(cell):
    return any("Running" in str(text) for text in saved(cell))


def test_it_gives_way_to_output_and_returns_after_a_clear(kernel, new_gate):
    first, second, third = new_gate(), new_gate(), new_gate()
    cell = kernel.start(
        f"%%remote\nfrom IPython.display import clear_output\n{first.as_code}\nprint('a')\n{second.as_code}\n"
        f"clear_output()\n{third.as_code}"
    )
    kernel.until(lambda: is_running(cell))
    first.open()
    kernel.until(lambda: saved(cell) == ["a\n"])
    second.open()
    kernel.until(lambda: is_running(cell))
    third.open()
    assert saved(kernel.finish(cell)) == []


def test_it_splits_no_progress_bar_and_replaces_no_plot(kernel):
    bar = kernel.start("%%remote\nimport time\nprint('1/2', end='')\ntime.sleep(2.7)\nprint('\\r2/2')")
    assert saved(kernel.finish(bar)) == ["1/2\r2/2\n"]
    plot = kernel.start(
        "%%remote\nfrom IPython.display import clear_output\n"
        "display('plot')\nclear_output(wait=True)\ntime.sleep(2.7)"
    )
    assert (saved(kernel.finish(plot)), plot.status_lines) == (["'plot'"], ["'plot'"])


def test_a_background_cells_output_can_be_shown_again(kernel):
    good = kernel.run("%%remote --background\nprint('said')\ndisplay('shown')\n'last'")
    bad = kernel.attempt("%%remote --background\n1 / 0")
    kernel.until(lambda: all(" after " in str(saved(cell)) for cell in (good, bad)))
    number = good.contents("execute_input")[0]["execution_count"]
    assert saved(kernel.run(f"%cluster output {number}")) == saved(good)
    assert saved(good)[1:] == ["said\n", "'shown'", "'last'"]
    assert kernel.attempt("%cluster output").error == "ZeroDivisionError: division by zero"
    assert f"In[{number}]" in kernel.attempt("%cluster output 99999").error


def test_another_page_hears_of_background_cells_that_ended_unseen(kernel):
    cell = kernel.run("%%remote --background\nprint('said')")
    kernel.until(lambda: "Finished" in str(saved(cell)))
    kernel.client.session.session = f"reloaded at {time.time()}"
    first, second = kernel.run("pass"), kernel.run("pass")
    assert "has ended since this page was loaded" in first.stderr
    assert first.stdout.endswith("said\n")
    assert not second.outputs
