"""Playing the head for real worker processes, with no scheduler and no network."""

import itertools
import os
import time

from nbcluster.client.outcomes import error_of
from nbcluster.protocol import messages as m
from nbcluster.values import layout, pickling


def value_of(obj):
    return m.Value(layout.inline(pickling.dumps(obj)))


def arguments(*args, function=None, holes=None, **kwargs):
    """A `Run`'s arguments. `holes` maps a position or keyword to the id of the input that goes there."""
    return value_of((function, list(args), kwargs, holes))


def outcome_of(value):
    """Return or raise what a caller would get."""
    pickled = layout.from_inline(value.data)
    if value.error:
        raise error_of(value, pickled)
    return pickling.loads(pickled)


class FakeHead:
    """Collects the messages meant for the head, and turns the node's loop while a test waits."""

    def __init__(self, loop):
        self.loop = loop
        self.heard = []
        self._numbers = itertools.count(1)

    def new_id(self):
        return f"client-{next(self._numbers)}"

    def turn(self):
        self.loop.wait(lambda: False, 0.01, 0)

    def until(self, condition):
        """The condition's first true value. The timeout only turns a hang into a failure."""
        deadline = time.monotonic() + 60
        while not (value := condition()):
            assert time.monotonic() < deadline, f"still false, having heard {self.heard}"
            self.turn()
        return value

    def messages(self, kind, /, **fields):
        return [
            message
            for message in self.heard
            if isinstance(message, kind) and all(getattr(message, name) == it for name, it in fields.items())
        ]

    def expect(self, kind, /, **fields):
        """Wait for the first message of this type that has these fields."""
        return self.until(lambda: self.messages(kind, **fields))[0]

    def result(self, task):
        return outcome_of(self.expect(m.Done, id=task).value)


def open_descriptors():
    return set(os.listdir("/proc/self/fd"))
