"""Running a generator for a stream: each item goes to the head, until the reader is too far behind."""

import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from nbcluster.protocol import messages as m
from nbcluster.worker import packing
from nbcluster.worker.channel import WorkerClient
from nbcluster.worker.interrupts import Interrupts

ITEMS_AHEAD = 64
BYTES_AHEAD = 64 * 10**6
_BRIEF = 0.02
"""It does not lend its CPUs for a pause as short as this."""
_LOOK_FOR_CANCEL = 0.2


class Producer:
    def __init__(
        self,
        client: WorkerClient,
        interrupts: Interrupts,
        task_spec: m.TaskSpec,
        run: m.Run,
        before_item: Callable[[], None],
    ) -> None:
        self._client, self._interrupts, self._before_item = client, interrupts, before_item
        self._id, self._name = run.id, task_spec.name
        resume = run.resume or m.Resume(0)
        self._start, self._lost = resume.start, set(resume.lost)
        self._index = 0
        self._taken = resume.start or 0
        self._ahead: deque[tuple[int, int]] = deque()
        """The index and the size of each item that the reader has yet to take."""
        self._bytes_ahead = 0

    def run(self, generator: Generator[Any, None, Any]) -> None:
        progress = threading.Event()
        try:
            with self._hearing(progress.set):
                for item in generator:
                    if not self._offer(item):
                        return
                    del item
                    if self._is_ahead():
                        self._pause(progress)
        finally:
            generator.close()

    def _pause(self, progress: threading.Event) -> None:
        def wait(seconds: float) -> None:
            progress.clear()
            if self._is_ahead():
                progress.wait(seconds)

        wait(_BRIEF)
        with self._client.lending([self._id] if self._is_ahead() else [], 1, False):
            while self._is_ahead():
                wait(_LOOK_FOR_CANCEL)

    async def run_async(self, generator: AsyncGenerator[Any, None] | Generator[Any, None, Any]) -> None:
        import asyncio

        items = generator if isinstance(generator, AsyncGenerator) else _as_async(generator)
        loop, progress = asyncio.get_running_loop(), asyncio.Event()
        try:
            with self._hearing(lambda: loop.is_closed() or loop.call_soon_threadsafe(progress.set)):
                async for item in items:
                    if not self._offer(item):
                        return
                    del item
                    await asyncio.sleep(0)  # Other calls get their turn.
                    if self._is_ahead():
                        await self._pause_async(progress)
        finally:
            await items.aclose()

    async def _pause_async(self, progress: Any) -> None:
        import asyncio

        async def wait(seconds: float) -> None:
            progress.clear()
            if self._is_ahead():
                timer = asyncio.get_running_loop().call_later(seconds, progress.set)
                await progress.wait()
                timer.cancel()

        await wait(_BRIEF)
        with self._client.lending([self._id] if self._is_ahead() else [], 1, False):
            while self._is_ahead():
                await wait(_LOOK_FOR_CANCEL)

    @contextmanager
    def _hearing(self, wake: Callable[[], object]) -> Iterator[None]:
        def hear(count: int) -> None:
            self._taken = max(self._taken, count)
            wake()

        try:
            self._client.on_taken[self._id] = hear
            yield
        finally:
            self._client.on_taken.pop(self._id, None)

    def _offer(self, item: Any) -> bool:
        """Send it, unless an earlier run has. Returns whether any later one is wanted."""
        index = self._index
        self._index += 1
        is_new = self._start is not None and index >= self._start
        if is_new or index in self._lost:
            self._lost.discard(index)
            value, pickled = packing.pack(self._client, item, f"An item of {self._name}", "item")
            self._before_item()
            self._client.send(m.Yield(self._id, index, value))
            if is_new:
                size = pickled.size if pickled else len(value.data)
                self._ahead.append((index, size))
                self._bytes_ahead += size
        return self._start is not None or bool(self._lost)

    def _is_ahead(self) -> bool:
        """Raises if the stream was cancelled, as no signal reaches a call that runs on another thread."""
        if self._id in self._interrupts.wanted:
            raise KeyboardInterrupt
        while self._ahead and self._ahead[0][0] < self._taken:
            self._bytes_ahead -= self._ahead.popleft()[1]
        return len(self._ahead) >= ITEMS_AHEAD or self._bytes_ahead >= BYTES_AHEAD


async def _as_async(generator: Generator[Any, None, Any]) -> AsyncGenerator[Any, None]:
    try:
        for item in generator:
            yield item
    finally:
        generator.close()
