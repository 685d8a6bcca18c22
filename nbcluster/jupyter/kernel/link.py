"""What widgets need of their kernel: their pages' messages at once, and whether it is busy or ending."""

import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from nbcluster.jupyter.kernel import shell_socket
from nbcluster.jupyter.kernel.loading_pages import LoadingPages
from nbcluster.jupyter.kernel.page_clock import PageClock

Message = dict[str, Any]
Handler = Callable[[Message], None]


class _Listener(NamedTuple):
    handle: Handler
    wants: Callable[[Message], bool]


class KernelLink:
    """Until something listens, it only notes whether the kernel is busy."""

    def __init__(self, shell: Any) -> None:
        """With no shell, or one that has no kernel, nothing is ever heard."""
        self._kernel: Any = getattr(shell, "kernel", None)
        self._clock = PageClock()
        self._listeners: dict[str, _Listener] = {}
        self.pages = LoadingPages(self._kernel, self.publish)
        self.on_cell: list[Callable[[], None]] = []
        self.on_ending: list[Callable[[], None]] = []
        self.is_ending = False
        self.is_busy = False
        """Whether the main thread is serving a request, such as a cell or a widget's callback."""
        self._tap: shell_socket.Tap | None = None
        self._has_served = False
        if hasattr(self._kernel, "pre_handler_hook"):
            self._watch_requests()
            shell.observe(self._kernel_ends, "exit_now")

    def listen(
        self, comm_id: str, handle: Handler, wants: Callable[[Message], bool] = lambda message: True
    ) -> None:
        """Give `handle` each `comm_msg` and `comm_close` of this comm that `wants` accepts, as it arrives.

        Both are called on a thread that serves the whole kernel, so they must not wait. The rest reach the
        comm in the usual way, as all do in a kernel that cannot be tapped. Any thread may call this.
        """
        self._listeners[comm_id] = _Listener(handle, wants)
        if self._tap:
            self._tap.open()

    def forget(self, comm_id: str) -> None:
        self._listeners.pop(comm_id, None)

    @property
    def hears_now(self) -> bool:
        """Whether a click would be served without waiting."""
        return bool(self._tap) or not self.is_busy

    def made_at(self, message: Message) -> float:
        """When its page sent a message that has just arrived, on the clock of `time.monotonic`."""
        return self._clock.made_at(message.get("header", {}), time.monotonic())

    def request(self) -> Message:
        """The one that the kernel is serving."""
        return self._kernel.get_parent() if self._kernel else {}

    def publish(self, kind: str, content: Message, parent: Message, **more: Any) -> None:
        self._kernel.session.send(self._kernel.iopub_socket, kind, content, parent=parent, **more)

    def _watch_requests(self) -> None:
        """The kernel ignores interrupts outside these two hooks, so none can leave `is_busy` wrong."""
        kernel = self._kernel
        allow_interrupts, ignore_interrupts = kernel.pre_handler_hook, kernel.post_handler_hook

        def before() -> None:
            if _is_main_thread():
                self._request_begins()
            allow_interrupts()

        def after() -> None:
            try:
                ignore_interrupts()
            finally:
                if _is_main_thread():
                    self._set_busy(False)

        kernel.pre_handler_hook, kernel.post_handler_hook = before, after
        if _is_main_thread() and self.request():
            self._request_begins()

    def _request_begins(self) -> None:
        if not self._has_served:  # A kernel that loads nbcluster as it starts has no socket to tap yet.
            self._has_served = True
            self._tap = shell_socket.tap(self._kernel, self._takes)
            if self._tap and self._listeners:
                self._tap.open()
        self._set_busy(True)
        request = self.request()
        if not (self._tap and self._listeners):
            self.made_at(request)  # The clock must know a page before that page's first click.
        if request.get("msg_type") == "execute_request":
            for tell in self.on_cell:
                try:
                    tell()
                except Exception:  # The cell must still be interruptible.
                    self._kernel.log.exception("nbcluster could not tell a widget that a cell begins")

    def _set_busy(self, is_busy: bool) -> None:
        self.is_busy = is_busy
        if self._tap:
            self._tap.set_busy(is_busy)

    def _kernel_ends(self, change: object) -> None:
        self.is_ending = True
        for tell in self.on_ending:
            tell()

    def _takes(self, frames: shell_socket.Frames) -> bool:
        if not self._listeners:
            return False
        session = self._kernel.session
        try:
            _, parts = session.feed_identities(frames, copy=False)
            # This checks the signature. Only reading the content too marks that as used.
            message = session.deserialize(list(parts), content=False, copy=False)
            self.made_at(message)
            if not message["msg_type"].startswith("comm_"):
                return False
            handle = self._handler_of(message | {"content": session.unpack(message["content"])})
            if handle is None:
                return False
            message = session.deserialize(parts, copy=False)
        except Exception:
            return False  # The kernel reports what is wrong with it.
        try:
            handle(message)
        except Exception:
            self._kernel.log.exception("nbcluster could not serve a widget's message")
        self._acknowledge(message)
        return True

    def _handler_of(self, message: Message) -> Handler | None:
        if listener := self._listeners.get(message["content"]["comm_id"]):
            return listener.handle if listener.wants(message) else None
        return self.pages.handler_of(message, self.is_busy)

    def _acknowledge(self, message: Message) -> None:
        """A widget sends no more until it has seen `idle`, which its page takes for the whole kernel's."""
        self.publish("status", {"execution_state": "idle"}, message)
        if self.is_busy:
            self.publish("status", {"execution_state": "busy"}, message)
            if not self.is_busy:  # The cell's own `idle` may have gone first.
                self.publish("status", {"execution_state": "idle"}, message)


def _is_main_thread() -> bool:
    """ipykernel 7 also serves requests on the threads of subshells."""
    return threading.current_thread() is threading.main_thread()


@cache
def of(shell: Any) -> KernelLink:
    """Made as nbcluster attaches to the shell, so that it is ready for a widget that a busy cell shows."""
    return KernelLink(shell)


def current() -> KernelLink:
    ipython = sys.modules.get("IPython")
    return of(ipython and ipython.get_ipython())
