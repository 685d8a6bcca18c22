"""The real core of a head, which can be killed and restarted, with a dict for its disk."""

import errno

import msgspec

from nbcluster.head import snapshot, standing
from nbcluster.head.core import Core, HeadState, Send, Served
from nbcluster.head.head_store import HeadStore
from nbcluster.transport.hub import Connections


class Disk:
    def __init__(self):
        self.files, self.is_full = {}, False

    def write(self, name, size, offset, data):
        if self.is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        self.files[name] = self.files.get(name, b"")[:offset] + data

    def read(self, name, offset):
        return self.files.get(name, b"")[offset:]

    def forget(self, name):
        self.files.pop(name, None)


class Head:
    def __init__(self, transmit, seen):
        self.disk, self._transmit, self._seen = Disk(), transmit, seen
        self.records = []
        """As in a state file: a snapshot and the steps since. Empty until it is first saved."""
        self.is_up = False
        self._open(HeadState(Connections(60, can_restart=True)))

    def _open(self, state):
        self.core, self.is_up = Core(state), True
        self.core.hub._transmit = lambda _, token, frame: self._transmit(token.decode(), frame) or True
        self._store = HeadStore("", self.core.scheduler)
        self._store._opened = self.disk

    @property
    def checksum(self):
        return self.core.state.connections.checksum

    def take(self, step):
        if self.records:
            self.records.append(msgspec.msgpack.encode(step))
        self.core.take(step)

    def send(self, everything, dies_in_a_chore=False):
        chores = self.core.state.chores
        self.take(Send(everything, self.checksum))
        while chores:
            while chores:
                self._seen[f"chore: {type(chores[0]).__name__}"] += 1
                outcomes = list(self._store.handle(chores[0]))
                if dies_in_a_chore:
                    self._seen["a chore was done twice"] += 1
                    self.is_up = False
                    return
                self.take(Served(outcomes))
            self.take(Send(everything, self.checksum))

    def save(self):
        self.records = [snapshot.dumps(self.core.state)]

    def restart(self):
        checksum = self.checksum
        self._open(replay(self.records))
        assert self.checksum == checksum, "a replay sent other messages"


def replay(records):
    return standing._replay(iter(records))
