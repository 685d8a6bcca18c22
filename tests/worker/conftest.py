import os

import pytest

from nbcluster.node.trackers import Trackers
from nbcluster.node.worker_handle import WorkerHandle
from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.transport.loop import Loop
from tests.support.waiting import is_running
from tests.support.workers import FakeHead, arguments


class Worker(FakeHead):
    """One real worker process, driven through its socket pairs."""

    def __init__(self):
        super().__init__(Loop())
        self.allocation = m.Allocation("a", (), (), {})
        self.handle = WorkerHandle(
            self.loop, dict(os.environ), ("a", ""), self.heard.append, lambda _, new: self.heard.extend(new)
        )

    def turn(self):
        running = is_running(self.handle.pid)
        super().turn()
        assert running, f"the worker has died: {self.handle.output.stderr_tail}"

    def define(self, kind="task", request=None, tag="cell", **fields):
        return m.TaskSpec(self.new_id(), kind, "work", request or Request(), tag=tag, **fields)

    def assign(self, task_spec, args, task=None, **fields):
        run = m.Run("lease", task or self.new_id(), task_spec.id, args, **fields)
        self.handle.assign(
            run.id, m.encode(m.Assignment(run, m.encode(task_spec), m.encode(self.allocation)))
        )
        return run.id

    def submit(self, function, *args, **kwargs):
        return self.assign(self.define(), arguments(*args, function=function, **kwargs))

    def call(self, function, *args, **kwargs):
        return self.result(self.submit(function, *args, **kwargs))

    def become(self, actor_class, *args, **request):
        task_spec = self.define("actor", Request(**request))
        self.result(self.assign(task_spec, arguments(*args, function=actor_class)))

    def submit_method(self, method, *args, tag="cell"):
        return self.assign(self.define("call", actor="actor", method=method, tag=tag), arguments(*args))

    def interrupt(self, task):
        self.handle.send(m.Interrupt("lease", task))

    def printed(self, stream="stdout", tag="cell"):
        return "".join(output.text for output in self.messages(m.Output, kind=stream, tag=tag))

    def end(self):
        self.handle.kill()
        self.handle.finalize(os.waitpid(self.handle.pid, 0)[1], Trackers())
        self.loop.close()


@pytest.fixture
def fresh_worker():
    worker = Worker()
    yield worker
    worker.end()


@pytest.fixture(scope="module")
def _module_worker():
    worker = Worker()
    yield worker
    worker.end()


@pytest.fixture
def worker(_module_worker):
    """A worker that the tests of a module share. It must still run tasks afterwards."""
    yield _module_worker
    _module_worker.allocation = m.Allocation("a", (), (), {})
    assert _module_worker.call(os.getpid) == _module_worker.handle.pid
    _module_worker.heard.clear()
