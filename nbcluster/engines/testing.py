"""The tests that every engine should pass, for pytest. They start real nodes, one at a time.

from nbcluster.engines.testing import EngineTests

class TestPbs(EngineTests):
    kind = "pbs"
    options = {"queue": "debug"}

    def jobs(self):
        return subprocess.check_output(["qselect", "-N", "nbcluster"]).split()
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import psutil
import pytest

import nbcluster as nbc
from nbcluster.api import session
from nbcluster.protocol.messages import Listen
from nbcluster.transport import cluster_file

_NOTEBOOK = """
import nbcluster as nbc, sys
nbc.init(local_nodes=0)
nbc.add_nodes({kind!r}, **{options!r})
nbc.wait_for_nodes(1)
print("joined", flush=True)
sys.stdin.read()
"""


class EngineTests:
    kind: str
    """The engine's name among the entry points."""
    options: Mapping[str, Any] = MappingProxyType({})
    """Plain values, for a pool that can have one node."""
    timeout = 120.0
    """Seconds that a job may take to start, or to end."""

    def jobs(self) -> Collection[object]:
        """All that the engine has made and has not yet removed, as the provider itself lists it."""
        raise NotImplementedError("Define `jobs`, by which the tests see that nothing is left.")

    @pytest.fixture(autouse=True)
    def _cluster(self) -> Iterator[None]:
        nbc.init(local_nodes=0)
        yield
        nbc.shutdown()
        self._until(lambda: not self.jobs(), "its jobs to end with the cluster")

    def _until(self, is_true: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + self.timeout
        while not is_true():
            assert time.monotonic() < deadline, f"Waited in vain for {what}. It has {self.jobs()}."
            time.sleep(0.1)

    def _run(self, function: Callable[..., Any], *arguments: object, **options: Any) -> Any:
        return nbc.remote(function, **options).remote(*arguments).result(self.timeout)

    def test_a_node_has_its_settings_runs_work_and_is_given_back(self) -> None:
        pool = nbc.add_nodes(self.kind, **self.options, labels={"odd": "a 'b' $c"}, resources={"licence": 1})
        nbc.wait_for_nodes(1, self.timeout)
        assert self.jobs()
        large = os.urandom(3_000_000)
        wanted = {"labels": {"odd": "a 'b' $c"}, "resources": {"licence": 1}}
        assert self._run(lambda data: data[::-1], large, **wanted) == large[::-1]
        self._check_arguments()
        nbc.remove_nodes(pool)
        self._until(lambda: not self.jobs(), "its job to end with its pool")

    def _check_arguments(self) -> None:
        """Every user of a machine can read a process's arguments."""
        keys = cluster_file.parse(session.client().ask(Listen("127.0.0.1:0")), "The head's answer").keys
        seen = self._run(lambda: [it.info["cmdline"] or [] for it in psutil.process_iter(["cmdline"])])
        words = [word for command in seen for word in command]
        is_exposed = any(keys.member in word or keys.server in word for word in words)
        assert words
        assert not is_exposed, "The cluster's keys are among a process's arguments."

    def test_a_node_comes_when_work_waits_is_replaced_and_goes_when_idle(self) -> None:
        nbc.add_nodes(self.kind, **self.options, max_nodes=1, idle="1s")
        assert not self.jobs()

        def kill_the_first_node() -> int:
            if not (attempt := nbc.context().attempt):
                os.kill(os.getppid(), signal.SIGKILL)
                time.sleep(60)
            return attempt

        assert self._run(kill_the_first_node, retries=1) == 1
        self._until(lambda: not self.jobs(), "its idle node to be given back")

    def test_its_jobs_end_with_a_notebook_that_is_killed(self) -> None:
        code = _NOTEBOOK.format(kind=self.kind, options=dict(self.options))
        with subprocess.Popen(
            [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as notebook:
            try:
                assert "joined\n" in (notebook.stdout or ())
                assert self.jobs()
            finally:
                notebook.kill()
        self._until(lambda: not self.jobs(), "its job to end with the notebook")
