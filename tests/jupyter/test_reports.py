"""`nbc.report` from every kind of work, in a real kernel."""

import ast

import pytest


def reported(kernel, code):
    """The cell, and the `(run, step, loss)` of what it reports."""
    kernel.run("before = len(nbc.metrics())")
    cell = kernel.run(code)
    rows = kernel.value("repr([(row['run'], row['step'], row['loss']) for row in nbc.metrics()[before:]])")
    return cell, ast.literal_eval(ast.literal_eval(rows))


@pytest.mark.parametrize("magic", ["", "%%remote", "%%remote -w w"])
def test_a_cells_reports_are_drawn_under_it_by_the_time_that_it_ends(kernel, magic):
    cell, rows = reported(kernel, f"{magic}\nfor i in range(3):\n    nbc.report(step=i, loss=1 / 2**i)")
    name = rows[0][0]
    assert rows == [(name, 0, 1), (name, 1, 0.5), (name, 2, 0.25)] and name.startswith("In[")
    (display,) = cell.displays
    assert display["text/plain"] == f"loss: {name} 0.25" and "<svg" in display["text/html"]


def test_each_task_and_actor_is_a_run_and_a_sweep_shares_one_chart(kernel):
    kernel.run("""
@nbc.remote
def fit(rate):
    nbc.report(loss=rate)

@nbc.remote
class Learner:
    def step(self):
        nbc.report(loss=9)
""")
    code = "fit.map([1]), fit.map([2])\none = Learner.remote()\nnbc.get([one.step.remote() for _ in 'ab'])"
    cell, rows = reported(kernel, code)
    assert rows == [("fit(1)", 0, 1), ("fit(2)", 0, 2), ("Learner", 0, 9), ("Learner", 1, 9)]
    (display,) = cell.displays
    assert (display["text/html"].count("<svg"), display["text/html"].count("<title>")) == (1, 3)


def test_ranks_and_the_tasks_of_a_cell_are_told_apart(kernel):
    _, rows = reported(kernel, "%%remote --ranks 2 --name ddp\nnbc.report(loss=nbc.context().rank)")
    assert sorted(rows) == [("[rank 0] ddp", 0, 0), ("[rank 1] ddp", 0, 1)]
    cell, rows = reported(
        kernel, "%%remote\nnbc.remote(lambda: nbc.report(run='inner', loss=3)).remote().result()"
    )
    assert rows == [("inner", 0, 3)] and cell.displays[0]["text/plain"] == "loss: inner 3"
    assert "in a local cell" in kernel.attempt("%%remote\nnbc.metrics()").error


def test_curves_grow_while_a_background_cell_runs_and_come_back_after_a_clear(kernel, new_gate):
    first, second = new_gate(), new_gate()
    cell = kernel.run(f"""%%remote -b --name live
nbc.report(loss=2)
{first.as_code}
__import__('IPython').display.clear_output()
nbc.report(loss=1)
{second.as_code}""")
    for gate, text in ((first, "loss: live 2"), (second, "loss: live 1")):
        kernel.until(lambda text=text: text in [each.get("text/plain") for each in cell.displays])
        gate.open()
    kernel.run("%cluster wait")
