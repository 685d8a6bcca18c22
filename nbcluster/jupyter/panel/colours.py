"""One colour for each name, the same in the map, the work list and the timeline."""

from collections import Counter

from nbcluster.protocol.views import Snapshot

_COUNT = 8
"""`theme.css` defines `nbc-c0` and on."""


def _key(name: str, kind: str) -> str:
    """A call has the colour of its actor."""
    return name.rsplit(".", 1)[0] if kind == "call" else name


class Colours:
    """A name keeps its colour while it is in sight, and a new one takes the least used."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def update(self, snapshot: Snapshot) -> None:
        names = [_key(each.name, each.kind) for node in snapshot.nodes for each in node.holdings]
        names += (_key(each.name, each.kind) for each in snapshot.work)
        names += (each.name for each in (*snapshot.residents, *snapshot.ended))
        names += (_key(each.name, each.kind) for row in snapshot.timeline.rows for each in row.spans)
        numbers = {name: self._numbers[name] for name in names if name in self._numbers}
        used = Counter(numbers.values())
        for name in names:
            if name not in numbers:
                numbers[name] = min(range(_COUNT), key=used.__getitem__)
                used[numbers[name]] += 1
        self._numbers = numbers

    def of(self, name: str, kind: str) -> str:
        """A class, for a selector."""
        return f"c{self._numbers.get(_key(name, kind), 0)}"
