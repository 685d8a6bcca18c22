"""Simulated generators and their readers."""

from nbcluster.protocol import messages as m
from tests.scheduler.processes import Wait

WINDOW = 4
ENDLESS = 10**6


class Generator:
    """A program that yields `count` items. `make` takes the Frame and gives one."""

    def __init__(self, count, make, seconds=0.05):
        self.count, self._make, self._seconds = count, make, seconds

    def __call__(self, frame):
        seen, resume = frame.process.world.seen, frame.resume or m.Resume(0)
        frame.taken, lost = resume.start or 0, set(resume.lost)
        seen["a stream resumed"] += bool(resume.start)
        for index in range(self.count):
            if resume.start is None and not lost:
                return
            is_new = resume.start is not None and index >= resume.start
            if not is_new and index not in lost:
                continue
            yield self._seconds
            seen["an item was made again"] += index in lost
            lost.discard(index)
            held, value = len(frame.held), self._make(frame)
            value.data = f"{frame.task.partition('.')[0]}.{index} ".encode() + value.data
            frame.process.send(m.Yield(frame.task, index, value))
            frame.drop(*frame.held[held:])
            if is_new and index + 1 - frame.taken >= WINDOW:
                seen["a stream paused"] += 1
                yield Wait(
                    [frame.task], until=lambda index=index: index + 1 - frame.taken < WINDOW, pauses=True
                )


def take(frame, stream, timeout=None):
    """For `yield from`. The next item's id, which the frame then holds; None at the end or the timeout."""
    process = frame.process
    inbox = process.inboxes[stream]
    yield Wait([stream], timeout=timeout, until=lambda: inbox.items or stream in process.outcomes)
    if not inbox.items:
        return None
    frame.held.append(item := inbox.items.popleft())
    process.send(m.Taken(stream, inbox.received - len(inbox.items)))
    return item
