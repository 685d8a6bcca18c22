"""The client's frontend in IPython: output lands under the cell that submitted the work."""

import itertools
import linecache
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from nbcluster.api import session
from nbcluster.client import curves, lost_interrupts
from nbcluster.client.frontend import Frontend, Origin
from nbcluster.client.reporting import Source, reporter
from nbcluster.jupyter import cards, debugging, interrupts, referrers
from nbcluster.jupyter.kernel import link
from nbcluster.jupyter.output import cell_numbers, late_prints, occupancy, tracebacks
from nbcluster.jupyter.output.destination import Destination, Labelled
from nbcluster.jupyter.output.remote_comms import RemoteComms
from nbcluster.jupyter.output.status_line import StatusLine
from nbcluster.jupyter.panel.cell_curves import CellCurves
from nbcluster.protocol import messages as m
from nbcluster.protocol import steering

_REMEMBERED = 1000
"""Output of work from an older cell than this many goes under the latest one."""


class NotebookFrontend(Frontend):
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.on_shutdown: Callable[[bool], None] = lambda discard: None
        self.on_close: Callable[[str, bool], None] | None = None
        self.on_kept_worker_ended: Callable[[m.KeptWorkerEnded], None] = lambda message: None
        self.on_peek: Callable[[str, object], Any] = super().peek
        self._curves = CellCurves()
        self._numbers = itertools.count(1)
        self._cell_numbers = cell_numbers.by_filename(shell)
        self._destinations: dict[str, Destination | Labelled] = {}
        self._cell_begins()
        self.comms = RemoteComms(shell)
        shell.events.register("pre_run_cell", self._cell_begins)
        shell.events.register("post_run_cell", self.show_reports)

    def _cell_begins(self, info: object = None) -> None:
        self.here = Destination(self.shell)
        self._running_code: str = getattr(info, "raw_cell", "")
        self._origin: tuple[str, Origin] | None = None
        self._reporter: Source | None = None

    @property
    def count(self) -> int:
        """The running cell's number. IPython 8 and 9 advance `execution_count` at different moments."""
        return int(self.shell.displayhook.prompt_count)

    @property
    def label(self) -> str:
        return f"In[{self.count}]"

    def origin(self, client_id: str) -> Origin:
        known = self._origin
        if known is None or known[0] != client_id:
            known = self._origin = client_id, Origin(self.tag_for(client_id, self.here), self.label)
        return known[1]

    def tag_for(self, client_id: str, destination: Destination | Labelled) -> str:
        tag = f"{client_id}-{next(self._numbers)}"
        self._destinations[tag] = destination
        if len(self._destinations) > _REMEMBERED:
            self._destinations.pop(next(iter(self._destinations)), None)
        return tag

    def output(self, output: m.Output) -> None:
        try:
            if output.kind.startswith("comm_"):
                self.comms.note(output.kind, output.text, self._cell_of(output.tag))
            self._destinations.get(output.tag, self.here).deliver(output.kind, output.text)
        except Exception as error:  # It must not end the connection's thread.
            self.notice(f"Some output could not be shown: {error!r}")

    def _cell_of(self, tag: str) -> Destination:
        destination = self._destinations.get(tag, self.here)
        return destination.whole if isinstance(destination, Labelled) else destination

    @property
    def can_prompt(self) -> bool:
        """A kernel lends its prompt only to a cell, and so not to a widget's callback."""
        kernel = getattr(self.shell, "kernel", None)
        return kernel is None or kernel.get_parent().get("header", {}).get("msg_type") == "execute_request"

    def refusal(self, tag: str, is_secret: bool) -> Exception | None:
        if self._cell_of(tag).is_attended:
            return None
        from IPython.core.error import StdinNotImplementedError

        called = "getpass" if is_secret else "raw_input"
        return StdinNotImplementedError(
            f"{called} was called, but this frontend does not support input requests."
        )

    @contextmanager
    def prompting(self, tag: str, asker: str) -> Iterator[str]:
        """A question from another cell's work says whose it is."""
        destination = self._destinations.get(tag, self.here)
        label = destination.prefix if isinstance(destination, Labelled) else ""
        with interrupts.handled_by(lambda: signal.default_int_handler(signal.SIGINT, None)):
            yield label if self._cell_of(tag) is self.here else f"[{asker}] {label}"

    def console(self, client_id: str, tag: str = "") -> steering.Console:
        if not tag or self._cell_of(tag) is not self.here:
            tag = self.origin(client_id).tag
        cells = (name for name in list(linecache.cache) if self.name_of_cell(name))
        return steering.Console(tag, {name: "".join(linecache.getlines(name)) for name in cells})

    def log(self, output: m.Output) -> None:
        destination = self._destinations.get(output.tag, self.here)
        destination.within(partial(super().log, output))

    def reporter(self) -> Source:
        if self._reporter is None:
            tag = self.tag_for("here", self.here)
            self._reporter = Source(tag, self.label, tag)
        return self._reporter

    def take_reports(self, tag: str, batch: curves.Batch) -> None:
        if isinstance(copy := self._destinations.get(tag), Labelled):
            batch = batch._replace(name=copy.prefix + batch.name)
        cell = self._cell_of(tag)
        curves.runs.add(batch, cell)
        self._curves.note(cell)

    def show_reports(self, result: object = None) -> None:
        """At once, as a cell ends."""
        reporter.flush()
        self._curves.draw()

    def peek(self, expression: str, where: object) -> Any:
        return self.on_peek(expression, where)

    def flush(self) -> None:
        """The kernel flushes by itself, and so joins many small prints into one message."""

    def notice(self, text: str) -> None:
        self.here.write("stderr", f"nbcluster: {text}\n")

    @contextmanager
    def waiting_line(self) -> Iterator[Callable[[str], None]]:
        with StatusLine(self.here) as line:
            yield line.say

    def users_code(self) -> Iterator[str]:
        yield from self.shell.history_manager.input_hist_raw.copy()
        yield self._running_code

    def name_of_cell(self, filename: str) -> str:
        count = self._cell_numbers.get(filename)
        return "" if count is None else f"In[{count}]"

    def referrers(self, actor_id: str) -> list[str]:
        return referrers.find(self.shell.user_ns, actor_id)

    def variables(self) -> list[Any]:
        return list(self.shell.user_ns.values())

    def clear_tracebacks(self, ids: set[str]) -> None:
        """IPython keeps the last traceback that it drew, even once a later error has made it useless."""
        super().clear_tracebacks(ids)
        self.shell.InteractiveTB.tb = getattr(sys, "last_traceback", None)

    def kept_worker_ended(self, message: m.KeptWorkerEnded) -> None:
        self.on_kept_worker_ended(message)

    def close_workspace(self, name: str, discard: bool = False) -> None:
        (self.on_close or super().close_workspace)(name, discard)

    def before_shutdown(self, discard: bool) -> None:
        self.on_shutdown(discard)


def attach(shell: Any = None) -> NotebookFrontend | None:
    """Put the notebook in front of this process's client. It does nothing in a script or a worker."""
    shell = shell or getattr(sys.modules["IPython"], "get_ipython", lambda: None)()
    if shell is None or (session.active and session.active.client.in_worker):
        return None
    if isinstance(session.frontend, NotebookFrontend) and session.frontend.shell is shell:
        return session.frontend
    occupancy.install(shell)
    link.of(shell)
    frontend = session.frontend = NotebookFrontend(shell)
    if session.active:
        session.active.client.frontend = frontend
    late_prints.install(shell)
    tracebacks.install(shell)
    debugging.install(shell)
    lost_interrupts.resend((KeyboardInterrupt,))
    cards.register(shell)
    return frontend
