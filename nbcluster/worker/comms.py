"""Widgets in a worker, which has no kernel. One appears and updates in the notebook, but hears no clicks."""

import uuid
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from nbcluster._imports import when_imported
from nbcluster.worker.streams import OutputPipe


class _NoKernel:
    """ipywidgets 7 needs a kernel to register with, and sends nothing through a comm that has none."""

    comm_manager = SimpleNamespace(register_target=lambda name, callback: None)

    def __bool__(self) -> bool:
        return False


class Comm:
    """It has no base, as the `comm` package is not installed beside ipykernel 6.17."""

    output_pipe: OutputPipe
    kernel = _NoKernel()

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
        self._closed = False
        if primary:
            self._publish(
                "comm_open", data, metadata, buffers, target_name=target_name, target_module=target_module
            )

    def _publish(self, kind: str, data: Any, metadata: Any, buffers: Any, **keys: Any) -> None:
        content = {"data": data or {}, "comm_id": self.comm_id, **keys}
        self.output_pipe.publish(kind, {"content": content, "metadata": metadata, "buffers": buffers})

    def send(self, data: Any = None, metadata: Any = None, buffers: Any = None) -> None:
        self._publish("comm_msg", data, metadata, buffers)

    def close(self, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any) -> None:
        if not self._closed:
            self._closed = True
            self._publish("comm_close", data, metadata, buffers)

    def on_msg(self, callback: object) -> None:
        """Nothing arrives."""

    on_close = on_msg

    def __reduce__(self) -> NoReturn:
        raise TypeError("a widget belongs to the process that made it")


def install(shell: Any, output_pipe: OutputPipe) -> None:
    """ipywidgets 8 gets its comms from the `comm` package, and 7 from ipykernel."""

    def replace_ipykernels(module: ModuleType) -> None:
        vars(module)["Comm"] = Comm
        shell.kernel = Comm.kernel

    Comm.output_pipe = output_pipe
    when_imported("comm", lambda module: setattr(module, "create_comm", Comm))
    when_imported("ipykernel.comm", replace_ipykernels)
