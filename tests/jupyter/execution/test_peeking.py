"""`nbc.peek`, in a real kernel."""

import re


def number_of(kernel):
    """Of the last cell."""
    return int(kernel.value("len(In) - 2"))


def test_it_gives_a_copy_as_it_is_now_and_the_cell_goes_on(kernel, gate):
    kernel.run("import numpy as np, threading\nhistory, last = ['old'], 2\nclass Entry: pass")
    kernel.run(f"""%%remote -b
import time
time.sleep(0.2)
history, lock, weights, entry = [1, 2, 3], threading.Lock(), np.ones(10**6), Entry()
{gate.as_code}
history.append(4)""")
    assert kernel.value("seen = nbc.peek('history'); seen.clear(); nbc.peek(' history')") == "[1, 2, 3]"
    assert kernel.value("nbc.peek('[last * n for n in history[-last:]]')") == "[4, 6]"
    assert kernel.value("nbc.peek('lock.locked()'), int(nbc.peek('weights').sum())") == "(False, 1000000)"
    assert kernel.value("def summary(): return sum(history) * last\nnbc.peek('summary()')") == "12"
    assert kernel.value("type(nbc.peek('entry')) is Entry") == "True"
    assert "`lock` is a _thread.lock" in kernel.attempt("nbc.peek('lock')").error
    assert kernel.attempt("nbc.peek('history[9]')").error.startswith("IndexError")
    assert kernel.attempt("nbc.peek('history + histroy')").error.startswith("NameError")
    gate.open()
    assert kernel.value("history") == "[1, 2, 3, 4]"
    assert kernel.value("nbc.peek('history') == history, nbc.peek('history') is history") == "(True, False)"


def test_it_sees_a_change_that_the_cells_code_does_not_show(kernel, gate):
    kernel.run("log = []\ndef train(log):\n    log.append('epoch')\n    return 1")
    kernel.run(f"%%remote -b\nloss = train(log)\n{gate.as_code}")
    gate.reached()
    assert kernel.value("nbc.peek('log'), log") == "(['epoch'], [])"


def test_a_dict_that_keeps_changing_can_be_read(kernel):
    kernel.run("""%%remote -b
class Score: pass
scores = {n: Score() for n in range(300)}
for n in range(300, 10**9):
    scores[n] = scores.pop(n - 300)
    __import__('time').sleep(0.0005)""")
    assert kernel.value("{len(nbc.peek('scores')) >= 299 for _ in range(20)}") == "{True}"


def test_of_several_cells_it_says_whose_it_is_and_takes_a_number_or_a_name(kernel, gate):
    kernel.run(f"%%remote -b\nloss = 1\n{gate.as_code}")
    first = number_of(kernel)
    kernel.run(f"%%remote -b --name second\nloss = 2\n{gate.as_code}")
    cell = kernel.run("nbc.peek('loss')")
    assert cell.value == "2" and re.search(rf"each have their own.*nbc.peek\(\.\.\., {first}\)", cell.stderr)
    assert kernel.value(f"nbc.peek('loss', {first}), nbc.peek('loss', 'second')") == "(1, 2)"
    assert re.search("called 'third'.* second", kernel.attempt("nbc.peek('loss', 'third')").error)
    assert "expression as text" in kernel.attempt("nbc.peek([])").error


def test_it_reads_part_of_what_lives_in_a_workspace_idle_or_busy(kernel, gate):
    kernel.run("%%remote -w w\nimport threading\ntrainer = {'lock': threading.Lock(), 'log': [1]}")
    kernel.run("key = 'log'")
    assert kernel.value("nbc.peek('trainer[key]')") == "[1]"
    kernel.run(f"%%remote -w w -b\ntrainer['log'].append(2)\n{gate.as_code}")
    gate.reached()
    kernel.run("%%remote -w w -b\ntrainer['log'].append(3)")
    assert kernel.value("nbc.peek('trainer[key]'), nbc.peek('trainer[key]', 'w')") == "([1, 2], [1, 2])"
    gate.open()
    assert kernel.value("%cluster wait\nnbc.peek('trainer[key]')") == "[1, 2, 3]"


def test_it_reads_a_kept_worker_and_every_rank(kernel, gate):
    kernel.run("%%remote\nimport sqlite3\nbox = {'db': sqlite3.connect(':memory:'), 'rows': 5}")
    assert kernel.value("nbc.peek('box[\"rows\"]')") == "5"
    kernel.run(f"%%remote --ranks 2 -b\nrank = nbc.context().rank\n{gate.as_code}")
    assert kernel.value("nbc.peek('rank + 1')") == "Gathered({0: 1, 1: 2})"
