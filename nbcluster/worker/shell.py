"""A worker's IPython shell: magics, `display`, figures and widgets, all sent on to the notebook."""

import builtins
import importlib
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from IPython.core import page
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbcluster._imports import when_imported
from nbcluster.cells import data_parallel
from nbcluster.process_state.libraries import ipython
from nbcluster.process_state.registry import settings
from nbcluster.protocol.request import RUN_ID
from nbcluster.worker import comms, notebook_defaults, shell_commands
from nbcluster.worker.runner import Runner
from nbcluster.worker.streams import OutputPipe

Message = tuple[str, dict[str, Any]]
_BACKEND = "matplotlib_inline.backend_inline"


class _Publisher(DisplayPublisher):
    output_pipe: OutputPipe
    held: list[Message] | None = None

    def send(self, kind: str, content: dict[str, Any]) -> None:
        if self.held is None:
            self.output_pipe.publish(kind, content)
        else:
            self.held.append((kind, content))

    def publish(  # type: ignore[override]
        self, data: Any, metadata: Any = None, *, transient: Any = None, update: bool = False, **_: Any
    ) -> None:
        content = {"data": data, "metadata": metadata or {}, "transient": transient or {}}
        self.send("update_display_data" if update else "display_data", content)

    def clear_output(self, wait: bool = False) -> None:
        self.send("clear_output", {"wait": wait})


class ZMQInteractiveShell(InteractiveShell):
    """Libraries tell a notebook from a terminal by this class's full name, and by its having a `kernel`."""

    __module__ = "ipykernel.zmqshell"
    kernel: object = None
    own_names: dict[str, Any]
    """What the shell itself puts in the namespace."""

    def init_virtualenv(self) -> None:
        """The node has chosen the interpreter."""

    def enable_gui(self, gui: object = None) -> None:
        """There is no screen."""

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        """Of an error that ends no cell, as in a widget's callback."""
        _Publisher.output_pipe.publish(
            "error", {"ename": etype.__name__, "evalue": str(evalue), "traceback": stb}
        )

    def ask_exit(self) -> NoReturn:
        raise SystemExit

    def show_widgets(self, wanted: bool) -> None:
        """`tqdm.auto` looks for this section of the configuration in its older versions."""
        if wanted and "IPKernelApp" not in self.config:
            self.config["IPKernelApp"] = Config()
            when_imported("tqdm", lambda _: notebook_defaults.allow_widget_bars())

    def show_figures(self, clients_modules: Collection[str]) -> None:
        """Only drawing one loads the backend, which a figure that came as an input needs too."""
        if "matplotlib.figure" in sys.modules and _BACKEND in clients_modules:
            importlib.import_module(_BACKEND)

    @contextmanager
    def holding_displays(self, held: list[Message]) -> Iterator[None]:
        _Publisher.held = held
        try:
            yield
        finally:
            _Publisher.held = None


def start(runner: Runner) -> ZMQInteractiveShell:
    if ZMQInteractiveShell.initialized():
        return ZMQInteractiveShell.instance()
    _Publisher.output_pipe = runner.output_pipe
    config = Config()
    config.HistoryManager.enabled = False
    shell = ZMQInteractiveShell.instance(
        config=config, user_module=sys.modules["__main__"], display_pub_class=_Publisher
    )
    shell.set_hook("show_in_pager", page.as_hook(page.display_page), 90)  # type: ignore[no-untyped-call]
    comms.install(shell, runner)
    runner.post_mortems.namespace = shell.user_ns
    shell.own_names = dict(shell.user_ns)
    vars(builtins)["get_ipython"] = shell.get_ipython
    notebook_defaults.choose_again()
    when_imported("pexpect", shell_commands.read_to_the_end)
    settings.add(ipython.SHELL)
    if RUN_ID in os.environ:
        _become_a_rank()
    return shell


def _become_a_rank() -> None:
    # Lightning takes a prompt to mean that it must fork its own ranks, and refuses to join any others.
    vars(sys).pop("ps1", None)
    data_parallel.watch()
