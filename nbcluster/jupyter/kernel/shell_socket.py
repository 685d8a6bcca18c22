"""Taking messages off the kernel's shell socket before they queue behind the running cell.

ipykernel 7 reads that socket on a thread of its own, so a filter is all that it needs. ipykernel 6 reads it
on the thread that runs cells. There a thread of ours reads it while a cell runs, and a lock keeps the two
apart. Either way, what is not taken reaches the kernel unchanged and in order.
"""

import select
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

Frames = list[Any]
Filter = Callable[[Frames], bool]
"""Returns whether it has taken the message. It must be quick, and must not raise."""

_TOUCH_THE_SOCKET = ("_handle_events", "_update_handler")
_LOOK_AGAIN = 0.2
"""The socket's descriptor signals only changes, and the kernel's own thread may have used up the signal."""


class Tap:
    """Of a socket that the kernel reads whatever its cells do."""

    def __init__(self, stream: Any, takes: Filter) -> None:
        self._stream, self._takes = stream, takes
        self._kernels_callback = stream._recv_callback

    def install(self) -> None:
        self._stream.io_loop.add_callback(self._stream.on_recv, self._receive, copy=False)
        self._stream.io_loop.add_callback(self._look_again)

    def _look_again(self) -> None:
        """Poll the socket, as ipykernel 7.0 to 7.3 can miss its edge-triggered wake-up and go deaf."""
        stream = self._stream
        if not stream.closed():
            stream.io_loop.call_later(_LOOK_AGAIN, self._look_again)
            stream._handle_events(stream.socket, 0)

    def open(self) -> None:
        """From now on, the filter may want messages."""

    def set_busy(self, is_busy: bool) -> None:
        """Whether a cell is running."""

    def _receive(self, frames: Frames) -> Any:
        return None if self._takes(frames) else self._kernels_callback(frames)


class SharedTap(Tap):
    """Of a socket that belongs to the thread that runs cells. An `await` in a cell lets that read it too."""

    def __init__(self, stream: Any, takes: Filter) -> None:
        super().__init__(stream, takes)
        self._lock = threading.RLock()
        self._busy = threading.Event()
        self._for_the_kernel: deque[Frames] = deque()
        self._flush = stream.flush
        self._descriptor: int = stream.socket.FD
        self._is_open = False

    def install(self) -> None:
        stream = self._stream
        for name in _TOUCH_THE_SOCKET:
            setattr(stream, name, self._locked(getattr(stream, name)))
        stream.flush = self._locked(self._flush_all)
        stream.io_loop.remove_handler(stream.socket)
        stream.io_loop.add_handler(stream.socket, stream._handle_events, stream.io_loop.READ)
        stream.on_recv(self._receive, copy=False)

    def open(self) -> None:
        with self._lock:
            if not self._is_open:
                self._is_open = True
                threading.Thread(target=self._read, name="nbcluster-clicks", daemon=True).start()

    def set_busy(self, is_busy: bool) -> None:
        # Between cells the socket is left alone: a GUI's event loop waits for its descriptor's signal.
        with self._lock:
            if is_busy:
                self._busy.set()
            else:
                self._busy.clear()

    def _locked(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def locked(*args: Any, **options: Any) -> Any:
            with self._lock:
                return method(*args, **options)

        return locked

    def _flush_all(self, *args: Any, **options: Any) -> Any:
        """After an error the kernel flushes, to find the queued cells that it must not run."""
        handed = self._hand_over()
        return handed + self._flush(*args, **options)

    def _receive(self, frames: Frames) -> Any:
        self._hand_over()
        return super()._receive(frames)

    def _hand_over(self) -> int:
        """Only on the kernel's thread, as its queue has no lock."""
        count = len(self._for_the_kernel)
        for _ in range(count):
            self._kernels_callback(self._for_the_kernel.popleft())
        return count

    def _read(self) -> None:
        """It ends with the process."""
        signals = select.poll()
        signals.register(self._descriptor, select.POLLIN)
        socket = self._stream.socket
        while self._busy.wait():
            signals.poll(_LOOK_AGAIN * 1000)
            with self._lock:
                while self._busy.is_set() and socket.poll(0):
                    frames = socket.recv_multipart(copy=False)
                    if not self._takes(frames):
                        self._for_the_kernel.append(frames)
                        self._stream.io_loop.add_callback(self._hand_over)


def tap(kernel: Any, takes: Filter) -> Tap | None:
    """Call it on the thread that runs cells. None if this kernel is built in a way that is not known here."""
    stream: Any = getattr(kernel, "shell_stream", None)
    if not all(getattr(stream, name, None) for name in ("_recv_callback", *_TOUCH_THE_SOCKET)):
        return None
    if stream.io_loop is not kernel.io_loop:
        made = Tap(stream, takes)
    elif hasattr(kernel, "msg_queue"):
        made = SharedTap(stream, takes)
    else:
        return None
    made.install()
    return made
