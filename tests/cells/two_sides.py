"""Both halves of some variables in one process, with nothing between them but pickles."""

from nbcluster.cells import pickled_variables
from nbcluster.cells.objects import patches
from nbcluster.cells.objects.merging import MergeBase
from nbcluster.cells.objects.replica import Lenders
from nbcluster.values import layout


class Box:
    def __init__(self, item=None):
        self.item = item


class Slots:
    __slots__ = ("item",)

    def __init__(self, item=None):
        self.item = item


def over_the_wire(pickled):
    return layout.from_inline(layout.inline(pickled))


class TwoSides:
    def __init__(self, **values):
        self.sent = pickled_variables.dump(values, {})
        self.there, listing, _ = pickled_variables.load(over_the_wire(self.sent.pickled), {})
        self.replica = pickled_variables.replica_of(self.there, listing, {})
        self.base = MergeBase(self.sent.graph)

    def changes(self):
        """The patches for the originals, and the size of their pickle."""
        lenders = Lenders({"key": self.replica.objects})
        diff = self.replica.diff(lenders)
        lenders.withdraw(diff.replaced)
        dumped = pickled_variables.dump({"<patches>": self.replica.patches(diff)}, {}, lenders)
        loaded = pickled_variables.load(over_the_wire(dumped.pickled), {}, self.sent.listing.objects)
        return loaded.values["<patches>"], dumped.size

    def write_back(self):
        for patch in self.changes()[0]:
            patches.apply(patch)

    def merge(self):
        """True if it overwrote a change that was made here."""
        changes, _ = self.changes()
        self.base.prepare(changes)
        return any([self.base.apply(patch) for patch in changes])  # noqa: C419 (all must be applied)
