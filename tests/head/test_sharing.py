"""Two notebooks on one standing cluster."""

import os
import signal

import pytest

from tests.support.waiting import is_running, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(_module_lab):
    ann = _module_lab.notebook(env={"NBCLUSTER_CLUSTER": "lab"})
    bob = _module_lab.notebook()
    bob.run(f"%cluster connect {_module_lab.file}")
    return ann, bob


def test_they_take_turns(pair, tmp_path):
    ann, bob = pair
    gate, order = tmp_path / "gate", tmp_path / "order"
    work = f"""
@nbc.remote
def work(who):
    while not os.path.exists({str(gate)!r}):
        time.sleep(0.02)
    with open({str(order)!r}, "a") as file:
        file.write(who)
    time.sleep(0.03)  # Shorter tasks go several to a turn.
"""
    ann.run(f"{work}refs = [work.remote('a') for _ in range(30)]; nbc.tasks();")
    bob.run(f"{work}refs = [work.remote('b') for _ in range(5)]; nbc.tasks();")
    gate.touch()
    for kernel in pair:
        kernel.run("nbc.get(refs);")
    assert sorted(order.read_text()[:11]) == ["a"] * 6 + ["b"] * 5


def test_they_see_nothing_of_each_other(pair):
    ann, bob = pair
    quiet = bob.run("seen = 'nothing'")
    loud = ann.run("%%remote\nimport builtins\nbuiltins.leaked = secret = 'hers'\nprint('my output')")
    assert loud.stdout == "my output\n"
    look = bob.run("%%remote\nimport builtins\nseen = ['secret' in globals(), hasattr(builtins, 'leaked')]")
    assert bob.get("[*seen, 'secret' in globals()]") == [False, False, False]
    assert quiet.stdout + look.stdout == ""

    ann.run("%%remote --workspace w --cpus 0.1\nwho = 'ann'")
    bob.run("%%remote --workspace w --cpus 0.1\nwho = globals().get('who', 'nobody')")
    assert (ann.get("who"), bob.get("who")) == ("ann", "nobody")
    for kernel in pair:
        kernel.run("%cluster close w")


def test_a_killed_kernel_takes_its_actors_with_it_unless_they_are_detached(running_lab, pair):
    _, bob = pair
    doomed = running_lab.notebook(connect="lab")
    doomed.run("Box = nbc.remote(type('Box', (), {'pid': lambda self: os.getpid()}))")
    doomed.run(
        "own, kept = Box.options(name='own').remote(), Box.options(name='kept', detached=True).remote()"
    )
    own, kept = doomed.get("nbc.get([own.pid.remote(), kept.pid.remote()])")
    os.kill(doomed.pid, signal.SIGKILL)
    until(lambda: not is_running(own))
    assert bob.get("nbc.get_actor('kept').pid.remote().result()") == kept
    bob.run("nbc.kill(nbc.get_actor('kept'))")
