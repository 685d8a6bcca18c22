"""Interrupting a worker. The storm found this fault, which is made to happen every time here."""

import sys

import nbcluster as nbc
from tests.support.gates import Gate

HALF_IMPORTED = """
import builtins, time
assert not hasattr(builtins, "began"), "like numpy, this cannot be loaded twice in one process"
builtins.began = True
builtins.gate.arrive()
time.sleep(0.5)
"""


def test_a_task_that_is_cancelled_during_an_import_does_not_spoil_its_worker(cluster, tmp_path):
    cluster(cpus=1)
    (tmp_path / "touchy.py").write_text(HALF_IMPORTED)
    gate = Gate(tmp_path)

    @nbc.remote
    def use(linger):
        import builtins

        builtins.gate = gate
        sys.path.append(str(tmp_path))
        __import__("touchy")
        return gate.pause() if linger else "imported"

    first = use.remote(linger=True)
    gate.reached()
    assert first.cancel()
    assert use.remote(linger=False).result() == "imported"
