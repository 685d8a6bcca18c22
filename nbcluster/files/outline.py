"""On a node: what it knows of the notebook's folder, and which files a piece of work should get."""

from collections import Counter
from collections.abc import Iterable, Iterator

from nbcluster.files import paths
from nbcluster.files.listing import BELOW_A_CHOICE
from nbcluster.protocol.peers import FOLDER, Directory, Item, Kind

Selection = dict[str, Item]
_SHOWN_EMPTY = (*BELOW_A_CHOICE, Kind.LINKED)
"""Such a folder exists in the mirror even if its files do not, so that work can write into it."""


class Outline:
    def __init__(self) -> None:
        self.directories: dict[str, Directory] = {}

    def versions(self) -> dict[str, bytes]:
        return {path: each.version for path, each in self.directories.items()}

    def take(self, news: dict[str, Directory | None]) -> None:
        for path, directory in news.items():
            if directory:
                self.directories[path] = directory
            else:
                self.directories.pop(path, None)

    def forget_below(self, top: str) -> None:
        """So that the notebook need not look there for each cell."""
        self.directories = {
            path: it for path, it in self.directories.items() if top not in paths.parents(path)
        }

    def item(self, path: str) -> Item | None:
        directory, name = paths.split(path)
        if name in ("", ".."):
            return FOLDER, False, Kind.PLAIN
        listed = self.directories.get(directory)
        return listed.items.get(name) if listed else None

    def is_unknown(self, path: str) -> bool:
        """Whether the notebook may have it, in a directory that has not been listed."""
        below = path
        for parent in paths.parents(path):
            if parent in self.directories:
                item = self.item(below)
                return below != path and item is not None and item[0] == FOLDER
            below = parent
        return bool(path)

    def unlisted(self, top: str) -> list[str]:
        """The folders that `below` cannot see into."""
        found = {top: self.item(top), **self.below(top, BELOW_A_CHOICE)}
        return [
            path
            for path, item in found.items()
            if item and item[0] == FOLDER and path not in self.directories
            if path == top or item[2] in BELOW_A_CHOICE
        ]

    def below(self, top: str, kinds: tuple[Kind, ...], depth: float = float("inf")) -> Selection:
        found: Selection = {}
        directory = self.directories.get(top)
        for name, item in directory.items.items() if directory and depth else ():
            path = paths.join(top, name)
            if item[2] in kinds or (item[0] == FOLDER and item[2] in _SHOWN_EMPTY):
                found[path] = item
            if item[0] == FOLDER and item[2] in kinds:
                found |= self.below(path, kinds, depth - 1)
        return found

    def folders_of(self, path: str) -> Selection:
        """Those on the way to it that the notebook has, and itself if it is one."""
        lineage = (each for each in (path, *paths.parents(path)) if paths.split(each)[1] not in ("", ".."))
        return {each: item for each in lineage if (item := self.item(each)) and item[0] == FOLDER}

    def chosen(self, wanted: Iterable[str], depth: float = float("inf")) -> Selection:
        found: Selection = {}
        for path in wanted:
            found |= self.folders_of(path)
            if (item := self.item(path)) and item[0] == FOLDER:
                found |= self.below(path, BELOW_A_CHOICE, depth)
            elif item and item[2] is not Kind.ELSEWHERE:
                found[path] = item
        return found

    def kinds_of(self, path: str) -> Iterator[Kind]:
        """Its own and its parents'."""
        return (item[2] for each in (path, *paths.parents(path)) if (item := self.item(each)))


def too_large(selection: Selection, limit: int) -> tuple[dict[str, int], set[str]]:
    """The sizes of the files and top-level folders to leave out so that the rest fits, and their files."""
    sizes = {path: item[0][0] for path, item in selection.items() if item[0] != FOLDER}
    if sum(sizes.values()) <= limit:
        return {}, set()
    group_of = {path: path if size > limit else _top(path) for path, size in sizes.items()}
    totals: Counter[str] = Counter()
    for path, group in group_of.items():
        totals[group] += sizes[path]
    large = largest_beyond(totals, limit)
    return large, {path for path, group in group_of.items() if group in large}


def _top(path: str) -> str:
    return next((each for each in reversed(list(paths.parents(path))) if each.strip("./")), path)


def largest_beyond(sizes: dict[str, int], limit: int) -> dict[str, int]:
    """The largest, down to where the rest are within the limit."""
    left, found = sum(sizes.values()), {}
    for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if left <= limit:
            break
        found[path] = sizes[path]
        left -= sizes[path]
    return found
