"""What `why` says while work waits."""

import pytest

import nbcluster as nbc
from nbcluster.api import session
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("shared_cluster")


@nbc.remote
def call(function, *args):
    return function(*args)


@nbc.remote
class Holder:
    def ready(self): ...


def test_why_follows_a_task_from_its_inputs_to_its_end(gate):
    holder = call.options(gpus=2, name="train").remote(gate.pause)
    gate.reached()
    first, second = (call.options(gpus=1, name="score").remote(abs, 1) for _ in range(2))
    report = call.options(name="report").remote(int, "a", second)
    assert "'train' has been running on local, simulated GPU 0-1" in nbc.why(holder)
    assert (
        nbc.why(first)
        == nbc.why()
        == nbc.why("score")
        == (
            "Task 'score' waits for 1 CPU and 1 GPU. On local, simulated GPU 0-1 are held by task 'train'. "
            "It can start when enough of that work finishes or is cancelled."
        )
    )
    assert nbc.why(report).startswith("Task 'report' waits for 1 input. Task 'score' waits for")
    assert nbc.why(report).endswith("1 with the same request will go first.")
    first.cancel()
    gate.open()
    nbc.wait([report])
    assert "was cancelled" in nbc.why(first) and "finished on local" in nbc.why(holder)
    assert "failed on local: ValueError" in nbc.why(report)
    assert "knows of no" in nbc.why("nobody") and nbc.why() == "Nothing is waiting for resources."
    with pytest.raises(TypeError, match="why takes"):
        nbc.why(3)


def test_why_says_what_would_free_an_actors_gpu():
    unnamed, named = Holder.options(gpu_ids=0).remote(), Holder.options(gpu_ids=1, name="rank_1").remote()
    waiter = Holder.options(gpus=2).remote()
    ref = waiter.ready.remote()
    for text in (nbc.why(waiter), nbc.why(ref)):
        assert "held by actor 'Holder' and actor 'rank_1'" in text
        assert (
            "kept alive by a handle in this program" in text and "nbc.kill(nbc.get_actor('rank_1'))" in text
        )
    del unnamed
    nbc.kill(named)
    ref.result(timeout=60)
    assert "is alive on local" in nbc.why(waiter) and "ended by nbc.kill()" in nbc.why(named)


def test_why_names_the_output_that_keeps_an_actor_alive(new_kernel):
    kernel = new_kernel()
    kernel.run(
        "nbc.init(cpus=1, simulate_gpus=1, gpu_ids=[])\nTrainer = nbc.remote(type('Trainer', (), {}), gpus=1)"
    )
    kernel.run("Trainer.remote()")
    assert "`Out[3]`" in kernel.run("print(nbc.why(Trainer.remote()))").stdout


def test_why_follows_a_parent_to_the_group_that_keeps_its_child_out():
    with nbc.placement_group([{"cpus": 2}], name="everything") as group:
        parent = call.options(group=group).remote(lambda: call.remote(abs, -1).result())
        story = until(lambda: "group= puts it inside" in (text := nbc.why([parent])) and text)
        assert "all 2 CPUs went to group 'everything'" in story
        assert session.client().why(parent.id).stalled
        parent.cancel()


@pytest.mark.slow
def test_an_await_and_a_call_behind_an_async_one_say_why_they_wait(new_kernel):
    kernel = new_kernel()
    kernel.run(
        "import asyncio\nnbc.init(cpus=1, simulate_gpus=1, gpu_ids=[])\n"
        "@nbc.remote(gpus=1)\nclass Signal:\n    async def wait(self): await asyncio.sleep(600)\n"
        "signal = Signal.remote()\nfirst = signal.wait.remote()"
    )
    for code, words in [
        ("nbc.get(signal.wait.remote())", "concurrency="),
        ("await asyncio.wait_for(nbc.remote(abs, gpus=1).remote(1), 6)", "kept alive by `signal`"),
    ]:
        cell = kernel.start(code)
        kernel.until(lambda: any(words in line for line in cell.status_lines))  # noqa: B023
        if "await" not in code:
            kernel.interrupt()
        kernel.finish(cell)


@pytest.mark.parametrize("request_", [{"gpus": 2}, {"gpu_ids": [0, 1]}])
def test_why_names_only_the_gpus_that_are_held(request_):
    holder = Holder.options(gpu_ids=1).remote()
    holder.ready.remote().result()
    waiter = call.options(**request_).remote(int)
    text = nbc.why(waiter)
    nbc.kill(holder)
    assert waiter.result() == 0
    assert "simulated GPU 1 is held by actor 'Holder'" in text
