"""Simulated stores of large values, and reading a value as a client does: from wherever it now is."""

from nbcluster.protocol import messages as m

SEGMENT_SIZE = 100


class Store:
    def __init__(self, world, send):
        self._world, self._send = world, send
        self.segments = set()
        self.is_full = False
        self.pulls = []
        """The segments that the head has asked it to copy."""

    def receive(self, message):
        match message:
            case m.Forget():
                self.segments.discard(message.id)
            case m.Read() if self.is_full:
                self._send(m.Answer(message.id, error="its disk has failed"))
            case m.Read():
                self._send(m.Answer(message.id, bytes(SEGMENT_SIZE * (message.segment in self.segments))))
            case m.Replicate():
                self.pulls.append(message.segment)
                self._world.after(0.05, lambda: self._replicate(message.segment))

    def _replicate(self, segment):
        world = self._world
        if self.is_full or not can_pull(world, world.scheduler.locate(segment), segment):
            world.seen["a copy failed"] += 1
            self._send(m.Copied(segment, "its store is full" if self.is_full else "no store answers"))
        else:
            world.seen["a value was copied"] += 1
            self.admit(segment)

    def admit(self, segment):
        self.segments.add(segment)
        self._send(m.Copied(segment))


def store_of(world, name):
    """None if that node cannot be reached."""
    known = world.state.nodes_by_name.get(name)
    node = known and world.peers.get(known.id)
    return node.store if node and not world.connections[node.id].is_mute else None


def can_pull(world, location, segment):
    stores = (store_of(world, source.name) for source in location.sources)
    on_head = m.Source(m.HEAD) in location.sources and segment in world.head.disk.files
    return on_head or any(store and segment in store.segments for store in stores)


def load(frame, object_id, value):
    """For `yield from`. False if its segment is lost."""
    process, world, data = frame.process, frame.process.world, value.data
    if value.withheld:
        (data,) = yield from frame.ask(m.Fetch([value.withheld]))
        world.seen["a withheld value was fetched"] += 1
        holder, entry = world.state.processes.get(process.id), world.state.entries.get(object_id)
        assert data or not (holder and object_id in holder.holds) or entry.recipe, f"{object_id} has no data"
    assert not data or data.split()[0] == object_id.encode(), f"{object_id} has another's value"
    while value.segment and not (process.store and value.segment in process.store.segments):
        location = yield from frame.ask(m.Locate(value.segment))
        if location.lost:
            return False
        if not can_pull(world, location, value.segment):
            yield 0.2
        elif process.store:
            process.store.admit(value.segment)
        else:
            break
    return True


def get(frame, object_id, timeout=None):
    """For `yield from`. Like `nbc.get`, it asks again for a value that is lost. None if that fails."""
    process, lost = frame.process, ""
    while True:
        value = yield from frame.outcome(object_id, timeout)
        if value is None or value.error or (lost and value.segment == lost):
            return None
        if (yield from load(frame, object_id, value)):
            process.world.seen["a value was read after it was computed again"] += bool(lost)
            return value
        lost = value.segment
        if process.outcomes.get(object_id) is value:
            del process.outcomes[object_id]
            process.watch([object_id])
