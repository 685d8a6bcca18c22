"""`input` and `getpass` in remote code use the notebook's own prompt."""

import os
import signal

import pytest


@pytest.mark.parametrize("header", ["%%remote", "%%remote -w w"])
def test_a_cell_asks_after_what_it_has_printed(kernel, header):
    cell = kernel.start(f"{header}\nprint('first')\nname = input('Name? ')\nage = int(input())")
    assert kernel.prompt() == {"prompt": "Name? ", "password": False}
    kernel.until(lambda: cell.stdout == "first\n")
    kernel.client.input("Zoë")
    kernel.answer("7")
    assert (kernel.finish(cell).error, kernel.value("name, age")) == (None, "('Zoë', 7)")


def test_a_task_asks_while_the_notebook_waits_for_it(kernel):
    cell = kernel.start("nbc.get(nbc.remote(lambda: input('Go? ')).remote())")
    assert kernel.answer("yes") == ["Go? "]
    assert kernel.finish(cell).value == "'yes'"


def test_each_copy_says_that_the_question_is_its_own(kernel):
    cell = kernel.start("%%remote --ranks 2\nword = input('Word? ')")
    prompts = kernel.answer("a", "b")
    kernel.finish(cell)
    assert sorted(prompts) == ["[rank 0] Word? ", "[rank 1] Word? "]
    assert kernel.value(f"word[{prompts[0][6]}], word[{prompts[1][6]}]") == "('a', 'b')"


def test_a_background_cell_says_that_it_asks_and_prompts_the_cell_that_waits_for_it(kernel):
    cell = kernel.run("%%remote --background --name survey\nword = input('Word? ')")
    kernel.until(lambda: "survey asks 'Word?'" in cell.stderr)
    reader = kernel.start("word")
    assert kernel.answer("late") == ["[survey] Word? "]
    assert kernel.finish(reader).value == "'late'"


def test_other_background_cells_go_on_while_a_prompt_is_open(kernel, new_gate):
    first, second = new_gate(), new_gate()
    kernel.run("%%remote --background\nword = input()")
    kernel.run(f"%%remote --background\n{first.as_code}\none = 1")
    kernel.run(f"%%remote --background\n{second.as_code}\ntwo = one + 1")
    reader = kernel.start("word, two")
    kernel.prompt()
    first.open()
    second.reached()
    second.open()
    kernel.client.input("late")
    assert kernel.finish(reader).value == "('late', 2)"


def test_a_prompt_says_when_the_work_that_asked_has_ended(kernel):
    cell = kernel.start("import os\nnbc.remote(retries=0)(lambda: input(os.getpid())).remote().result()")
    os.kill(int(kernel.prompt()["prompt"]), signal.SIGKILL)
    kernel.until(lambda: "no longer waits for an answer" in cell.stderr)
    kernel.client.input("")
    assert kernel.finish(cell).error.startswith("WorkerLostError")


def test_stop_at_a_prompt_interrupts_the_cell_and_leaves_no_question_behind(kernel):
    cell = kernel.start("%%remote\nbefore = 1\ninput()")
    kernel.prompt()
    kernel.interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    cell = kernel.start("%%remote\nbefore, input('Next? ')")
    assert kernel.answer("x") == ["Next? "]
    assert kernel.finish(cell).value == "(1, 'x')"


@pytest.mark.parametrize("call", ["input()", "__import__('getpass').getpass()"])
def test_with_no_one_to_answer_the_error_is_the_local_one(kernel, call):
    local = kernel.finish(kernel.start(call, allow_stdin=False)).error
    assert local.startswith("StdinNotImplementedError")
    for code in (f"%%remote\n{call}", f"nbc.get(nbc.remote(lambda: {call}).remote())"):
        assert kernel.finish(kernel.start(code, allow_stdin=False)).error == local


def test_a_secret_reaches_no_output_and_no_log(kernel):
    secret = os.urandom(8).hex()
    cell = kernel.start("%%remote\nfrom getpass import getpass\nlen(getpass('Token: '))")
    assert kernel.prompt() == {"prompt": "Token: ", "password": True}
    kernel.client.input(secret)
    assert kernel.finish(cell).value == "16"
    shown = [cell, kernel.run("%cluster logs --lines 1000"), kernel.run("%cluster tasks")]
    assert "worker" in repr(shown[1])
    assert secret not in repr(shown)


def test_a_script_answers_from_its_standard_input(script):
    process = script("print(nbc.get(nbc.remote(lambda: input('Go? ')).remote()))")
    assert process.communicate("yes\n", timeout=90) == ("Go? yes\n", "")
