"""On the notebook's side: listing its folder for a node."""

import contextlib
import glob
import math
import operator
import os
import posixpath
import stat
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from nbcluster.files import paths, rules
from nbcluster.files.rules import Rules
from nbcluster.protocol import messages as m
from nbcluster.protocol.peers import FOLDER, Directory, Item, Kind, ListFolder

MOST_SCANNED = 50_000
"""Entries that are looked at for each cell. Folders beyond that are sent only if the work needs them."""
BELOW_A_CHOICE = (Kind.PLAIN, Kind.IGNORED, Kind.UNSCANNED)
"""What goes with a folder that was chosen or named."""
_Entry = tuple[str, bool, tuple[int, int, int, int]]
"""A name, whether it is a link, and the `_FIELDS` of what it leads to."""
_FIELDS = operator.attrgetter("st_mode", "st_size", "st_mtime_ns", "st_ctime_ns")


class _Seen(NamedTuple):
    rules: Rules
    entries: list[_Entry] | None
    items: dict[str, Item]


def _entries(place: str) -> list[_Entry]:
    found = []
    fd = os.open(place, os.O_RDONLY | os.O_DIRECTORY)  # Looking up a name is quicker than a whole path.
    try:
        for entry in os.scandir(fd):
            try:
                found.append((entry.name, entry.is_symlink(), _FIELDS(entry.stat())))
            except OSError:
                continue
    finally:
        os.close(fd)
    return found


def digest_of_listing(versions: dict[str, bytes], matches: dict[str, list[str]]) -> bytes:
    """`versions` are those of the directories."""
    return xxhash.xxh3_128_digest(m.encode((sorted(versions.items()), matches)))


class Lister:
    def __init__(self, root: str, amend: Callable[[str, dict[str, Item]], None]) -> None:
        """`amend` is given each directory's absolute path and items, and may change those."""
        self._root, self._amend = root, amend
        self._rules: dict[str, Rules] = {}
        self._last: dict[str, _Seen] = {}
        self._oversized: set[str] = set()
        """Directories that are too large to be read for each cell."""

    def match(self, pattern: str) -> list[str]:
        is_literal = os.path.lexists(os.path.join(self._root, pattern))
        found = [pattern] if is_literal else glob.glob(pattern, root_dir=self._root, recursive=True)
        relative = (posixpath.relpath(os.path.join(self._root, each), self._root) for each in found)
        return ["" if path == "." else path for path in relative if paths.is_text(path)]

    def changes(self, query: ListFolder, chosen: list[str]) -> dict[str, Directory | None]:
        seen: dict[str, dict[str, Item] | None] = {}
        if "" in query.known:
            self._walk("", (Kind.PLAIN,), seen, MOST_SCANNED)
        for path in query.trees:
            self._walk(path, BELOW_A_CHOICE, seen, MOST_SCANNED)
        for path in chosen:
            self._walk(path, BELOW_A_CHOICE, seen, math.inf)
        for directory in query.known:
            self._look(directory, seen)
        found: dict[str, Directory | None] = {}
        for directory, items in seen.items():
            if items is None:
                found |= {directory: None} if directory in query.known else {}
            elif (version := xxhash.xxh3_64_digest(m.encode(items))) != query.known.get(directory):
                found[directory] = Directory(version, items)
        return found

    def _walk(
        self, top: str, kinds: tuple[Kind, ...], seen: dict[str, dict[str, Item] | None], room: float
    ) -> None:
        """Breadth first, so that it is the deepest folders that are left out when there is no more room."""
        queue = deque([top])
        while queue:
            directory = queue.popleft()
            is_oversized = directory in self._oversized and room < math.inf
            items = {} if room < 0 or is_oversized else self._look(directory, seen) or {}
            if directory and len(items) > MOST_SCANNED and room < math.inf:
                self._oversized.add(directory)
                del seen[directory]
            if directory not in seen:
                parent, name = paths.split(directory)
                above = self._look(parent, seen) or {}
                if name in above and above[name][2] is Kind.PLAIN:
                    above[name] = (FOLDER, False, Kind.UNSCANNED)
                continue
            room -= len(items)
            folders = (name for name, item in items.items() if item[0] is FOLDER and item[2] in kinds)
            queue.extend(paths.join(directory, name) for name in sorted(folders))

    def _look(self, directory: str, seen: dict[str, dict[str, Item] | None]) -> dict[str, Item] | None:
        """Its parents are looked at first, as their rules hold in it."""
        if directory not in seen:
            parent, name = paths.split(directory)
            above = self._look(parent, seen) if directory else {}
            is_folder = name in ("", "..") or (above and name in above and above[name][0] is FOLDER)
            seen[directory] = None
            if is_folder:
                with contextlib.suppress(OSError):
                    seen[directory] = self._read(directory)
        return seen[directory]

    def _rules_for(self, directory: str, gitignores: rules.Gitignores) -> Rules:
        above, name = paths.split(directory)
        parent = None if name in ("", "..") else self._rules[above]
        known = self._rules.get(directory)
        if known is None or known.parent is not parent or known.gitignores != gitignores:
            known = self._rules[directory] = Rules(self._root, directory, parent, gitignores)
        return known

    def _read(self, directory: str) -> dict[str, Item]:
        """This runs for each cell, so an unchanged directory costs only its `stat` calls."""
        place = os.path.normpath(os.path.join(self._root, directory))
        entries, now = _entries(place), time.time_ns()
        has_gitignore = any(entry[0] == rules.GITIGNORE for entry in entries)
        gitignores = rules.gitignore_in(place) if has_gitignore else []
        its_rules = self._rules_for(
            directory, gitignores + ([] if directory else rules.gitignores_above(place))
        )
        last = self._last.pop(directory, None)
        if last is None or last.rules is not its_rules or last.entries != entries:
            last = _Seen(its_rules, entries, self._items(place, entries, its_rules, now))
            if any(item[0][2] == -now for item in last.items.values()):  # A file has only just changed.
                last = last._replace(entries=None)
        self._last[directory], items = last, last.items.copy()
        if paths.split(directory)[1] == "..":  # The way back in has its own paths.
            items.pop(os.path.relpath(self._root, place).partition(os.sep)[0], None)
        self._amend(place, items)
        return items

    def _items(self, place: str, entries: list[_Entry], its_rules: Rules, now: int) -> dict[str, Item]:
        items: dict[str, Item] = {}
        for name, is_link, (mode, size, modified, changed) in entries:
            if stat.S_ISREG(mode) and paths.is_text(name):
                items[name] = (
                    paths.stamp(size, modified, changed, now),
                    bool(mode & stat.S_IXUSR),
                    its_rules.of_file(name),
                )
            elif stat.S_ISDIR(mode) and paths.is_text(name) and name != rules.NEVER_MIRRORED:
                items[name] = (FOLDER, False, its_rules.of_directory(name))
            if is_link and name in items and items[name][2] in BELOW_A_CHOICE:
                items[name] = (*items[name][:2], self._kind_of_link(place, name, items[name]))
        return items

    def _kind_of_link(self, place: str, name: str, item: Item) -> Kind:
        """A link to a folder is not followed unasked, as it may lead anywhere, or in a circle."""
        target = os.path.relpath(os.path.realpath(os.path.join(place, name)), self._root)
        if item[0] is FOLDER or rules.guarded_parts(os.path.basename(target)):
            return Kind.LINKED
        return Kind.IGNORED if rules.guarded_parts(target) else item[2]
