"""No work waits for an actor, a group or a stream that only garbage or an old traceback holds."""

import pytest

pytestmark = pytest.mark.slow
ACTOR = """
@nbc.remote(gpus=1)
class Model:
    def ping(self):
        return 1

    def rows(self):
        yield from range(1000)
"""
BOTH = "Model.options(gpus=2).remote()"


@pytest.fixture(autouse=True)
def model(kernel):
    kernel.run(ACTOR)


def test_the_local_of_an_interrupted_function(kernel, gate):
    body = gate.as_code.replace("\n", "\n    ")
    kernel.run(f"def train():\n    model = {BOTH}\n    model.ping.remote().result()\n    {body}")
    cell = kernel.start("train()")
    gate.reached()
    kernel.interrupt()
    assert "KeyboardInterrupt" in kernel.finish(cell).error
    gate.open()
    assert "traceback of the last KeyboardInterrupt" in kernel.run("train()", timeout=30).stderr


@pytest.mark.parametrize("later", ["1 +", "%cluster nonsense", "%%remote --gpus 9\npass"])
def test_the_local_of_an_error_before_the_last(kernel, later):
    kernel.run(f"def train():\n    model = {BOTH}\n    model.ping.remote().result()\n    1 / 0")
    kernel.attempt("train()")
    kernel.attempt(later)
    assert kernel.run(f"{BOTH}.ping.remote().result()", timeout=30).value == "1"


def test_the_subject_of_a_typo(kernel):
    make = "pool = [Model.remote() for _ in range(2)]\nnbc.get([each.ping.remote() for each in pool])"
    kernel.run(make)
    assert "no method 'g'" in kernel.attempt("pool[0].g.remote()").error
    assert kernel.run(make, timeout=30).value == "[1, 1]"


@pytest.mark.parametrize("holder", [BOTH, "nbc.placement_group([{'gpus': 2}])"])
def test_a_cycle(kernel, holder):
    kernel.run(f"import gc\ngc.disable()\ncycle = [{holder}]\ncycle.append(cycle)\ndel cycle")
    assert kernel.run(f"{BOTH}.ping.remote().result()", timeout=30).value == "1"
    kernel.run("gc.enable()")


def test_the_frames_of_a_failed_task(kernel):
    kernel.run(f"def fail():\n    model = {BOTH}\n    model.ping.remote().result()\n    1 / 0")
    assert "ZeroDivisionError" in kernel.attempt("nbc.remote(fail).remote().result()").error
    assert kernel.run(f"{BOTH}.ping.remote().result()", timeout=30).value == "1"


def test_a_traceback_stays_whole_while_a_variable_holds_the_actor_too(kernel):
    kernel.run(f"kept = {BOTH}\nkept.ping.remote().result()\ndef fail(model):\n    1 / 0")
    kernel.attempt("fail(kept)")
    kernel.run("waiting = Model.remote().ping.remote()\nnbc.wait([waiting], timeout=2)")
    assert (
        kernel.value("import sys; 'model' in sys.last_traceback.tb_next.tb_next.tb_frame.f_locals") == "True"
    )
    assert kernel.run("del kept\nwaiting.result()", timeout=30).value == "1"


@pytest.mark.parametrize(
    "failure",
    [
        "[model.ping.remote().result() / 0 for _ in 'a']",
        "(lambda: fail(model))()",
        "(lambda m=model: 1 / 0)()",
    ],
)
def test_a_closure_of_a_failed_function(kernel, failure):
    kernel.run("fail = lambda _: 1 / 0")
    kernel.run(f"def train():\n    model = {BOTH}\n    model.ping.remote().result()\n    {failure}")
    assert "ZeroDivisionError" in kernel.attempt("train()").error
    assert kernel.run(f"{BOTH}.ping.remote().result()", timeout=30).value == "1"


@pytest.mark.parametrize(
    ("stream", "blocked"),
    [
        ("(model := Model.remote()).rows.remote()", "model.ping.remote()"),
        ("Model.remote().rows.remote()", f"{BOTH}.ping.remote()"),
        ("nbc.remote(lambda: (yield from range(1000)), gpus=1).remote()", f"{BOTH}.ping.remote()"),
    ],
)
def test_the_paused_stream_of_a_failed_function(kernel, stream, blocked):
    kernel.run(f"def read():\n    global model\n    rows = {stream}\n    next(rows).reslt()")
    assert "reslt" in kernel.attempt("read()").error
    assert kernel.run(f"{blocked}.result()", timeout=30).value == "1"
