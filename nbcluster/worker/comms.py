"""Widgets in a worker, which has no kernel. Their messages travel by way of the notebook's."""

import pickle
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar, NoReturn

from nbcluster._imports import when_imported
from nbcluster.protocol import steering
from nbcluster.worker import capturing
from nbcluster.worker.runner import Runner

_DEAF = "This widget's cell has ended. To keep it working, make it in a cell with --workspace NAME."


class _NoKernel:
    """ipywidgets 7 needs a kernel to register with, and sends nothing through a comm that has none."""

    comm_manager = SimpleNamespace(register_target=lambda name, callback: None)

    def __bool__(self) -> bool:
        return False


class Comm:
    """It has no base, as the `comm` package is not installed beside ipykernel 6.17."""

    runner: Runner
    kernel = _NoKernel()
    by_id: ClassVar[dict[str, "Comm"]] = {}

    def __init__(
        self,
        target_name: str = "comm",
        data: Any = None,
        metadata: Any = None,
        buffers: Any = None,
        comm_id: str | None = None,
        target_module: str | None = None,
        primary: bool = True,
        **_: Any,
    ) -> None:
        self.comm_id, self.target_name = comm_id or uuid.uuid4().hex, target_name
        self._callback: Callable[[Any], None] | None = None
        self._maker = self.runner.client.work.current()[0]
        self._has_explained = False
        self.by_id[self.comm_id] = self
        if primary:
            self._publish(
                "comm_open", data, metadata, buffers, target_name=target_name, target_module=target_module
            )

    def _publish(self, kind: str, data: Any, metadata: Any, buffers: Any, **keys: Any) -> None:
        content = {"data": data or {}, "comm_id": self.comm_id, **keys}
        message = {"content": content, "metadata": metadata, "buffers": buffers}
        self.runner.output_pipe.publish(kind, message | {"worker": self.runner.client.id})

    def send(self, data: Any = None, metadata: Any = None, buffers: Any = None) -> None:
        self._publish("comm_msg", data, metadata, buffers)

    def close(self, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any) -> None:
        if self.by_id.pop(self.comm_id, None):
            self._publish("comm_close", data, metadata, buffers)

    def on_msg(self, callback: Callable[[Any], None] | None) -> None:
        self._callback = callback

    def on_close(self, callback: object) -> None:
        """Only this side closes it."""

    def handle_msg(self, message: dict[str, Any]) -> None:
        if self._callback:
            self._callback(message)

    def handle_beside_work(self, message: dict[str, Any]) -> None:
        """On the widgets' thread. A callback cannot do without the variables of the cell that made it."""
        runner = self.runner
        runner.client.work.console_tag.set(self._maker.tag)
        latest = runner.client.work.current()[0]
        if (
            self._maker.kind != "cell"
            or latest.actor
            or (latest is self._maker and runner.interrupts.running)
        ):
            self.handle_msg(message)
        elif not self._has_explained:
            self._has_explained = True
            print(f"nbcluster: {_DEAF}", file=sys.stderr)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a widget belongs to the process that made it")


def deliver(pickled: bytes, handle: Callable[[Comm, Any], None] = Comm.handle_msg) -> None:
    """A front end's message. An idle workspace runs this as a cell, so that variables travel both ways."""
    message = pickle.loads(pickled)
    if comm := Comm.by_id.get(message["content"]["comm_id"]):
        handle(comm, message)


def install(shell: Any, runner: Runner) -> None:
    """ipywidgets 8 gets its comms from the `comm` package, and 7 from ipykernel."""

    def replace_ipykernels(module: ModuleType) -> None:
        vars(module)["Comm"] = Comm
        shell.kernel = Comm.kernel

    def deliver_beside_work(query: steering.CommMessage) -> None:
        thread.submit(deliver, query.message, Comm.handle_beside_work)

    thread = ThreadPoolExecutor(1, "nbcluster-widgets")
    Comm.runner = runner
    runner.client.steering[steering.CommMessage] = deliver_beside_work
    when_imported("ipywidgets.widgets.widget_output", partial(capturing.install, shell, runner.output_pipe))
    when_imported("comm", lambda module: setattr(module, "create_comm", Comm))
    when_imported("ipykernel.comm", replace_ipykernels)
