"""On a node: a mirror's files, and what work has done to them since they were in step with the notebook's.

Format 1 of the index is MessagePack: a map with `version`, and `held`, which maps each path to a `Held`.
"""

import contextlib
import os
import shutil
import stat
import time
from pathlib import Path

import msgspec

from nbcluster import system
from nbcluster.files import paths, rules
from nbcluster.protocol.peers import FOLDER, Item, Stamp

VERSION = 1
_UNRETURNED = "has-unreturned-files"


class Held(msgspec.Struct, array_like=True, gc=False):
    source: Stamp | None
    """The stamp of the notebook's file. None if it has no place there, and so is the node's own."""
    digest: bytes
    own: Stamp


class _Index(msgspec.Struct):
    version: int
    held: dict[str, Held]


def has_unreturned_files(directory: Path) -> bool:
    return (directory / _UNRETURNED).exists()


class Contents:
    def __init__(self, directory: Path, root: str) -> None:
        self._directory, self._root = directory, root
        self.prefix = str(directory / "tree")
        """It stands for `/` of the notebook's machine, so that `..` leads where it does there."""
        self.top = self.prefix + root.rstrip("/")
        self.staging = str(directory / "incoming")
        self.changed: dict[str, Stamp | None] = {}
        """As of the last `look`. None stands for a removal."""
        self.links: set[str] = set()
        """Symbolic links that cannot travel as the file that they lead to."""
        self._watch: system.FolderWatch | None = None
        self._make_folders()
        try:
            index = msgspec.msgpack.decode((directory / "index").read_bytes(), type=_Index)
        except (OSError, msgspec.MsgspecError):
            index = _Index(VERSION, {})
        # Without an index every file counts as work's own, so the notebook compares it, and nothing is lost.
        self.held = index.held if index.version == VERSION else {}

    def _make_folders(self) -> None:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.makedirs(self.top, exist_ok=True)
        (self._directory / "in-use").touch()

    def place(self, path: str) -> str:
        return os.path.normpath(f"{self.top}/{path}") if path[:2] == ".." else f"{self.top}/{path}"

    def save(self) -> None:
        temporary = self._directory / "index.new"
        temporary.write_bytes(msgspec.msgpack.encode(_Index(VERSION, self.held)))
        temporary.replace(self._directory / "index")

    def mark_unreturned(self, is_so: bool) -> None:
        """A mirror that is marked is never removed from the cache."""
        mark = self._directory / _UNRETURNED
        mark.touch() if is_so else mark.unlink(missing_ok=True)

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        os.mkdir(self.staging)

    # Finding what work has done.

    @property
    def may_have_changed(self) -> bool:
        return self._watch is None or self._watch.has_fired()

    def look(self, has_worked: bool, thoroughly: bool = False) -> bool:
        """False if nothing has happened since the last look.

        A file that vanished while no work ran was removed by a cleaner of caches, or by hand. That must
        never remove the notebook's, so it only counts as not being here.
        """
        if not (thoroughly or self.may_have_changed):
            return False
        if self._watch:
            self._watch.close()
        self._watch = system.FolderWatch()
        is_intact = os.path.isdir(self.top) and (self._directory / "in-use").exists()
        if not is_intact:
            self._make_folders()
        found = self._scan()
        removed = {path for path, stamp in self.changed.items() if stamp is None}
        self.changed = {}
        for path in self.held.keys() - found.keys():
            if is_intact and (has_worked or path in removed):
                self.changed[path] = None
            else:
                del self.held[path]
        for path, stamp in found.items():
            held = self.held.get(path)
            if held and held.own == stamp:
                continue
            if held and held.own[0] == stamp[0] and held.digest == paths.digest_of(self.place(path)):
                held.own = stamp
            else:
                self.changed[path] = stamp
        return True

    def _scan(self) -> dict[str, Stamp]:
        found: dict[str, Stamp] = {}
        self.links = set()
        way = self._root.strip("/").split("/") if self._root != "/" else []
        todo = [("", ""), *(("/".join([".."] * n), way[-n]) for n in range(1, len(way) + 1))]
        now = time.time_ns()
        for directory, way_back in todo:
            place = self.place(directory)
            assert self._watch
            self._watch.add(place)
            try:
                with os.scandir(place) as listing:
                    entries = list(listing)
            except FileNotFoundError:
                continue
            except OSError:  # What cannot be seen has not been removed.
                found |= {it: held.own for it, held in self.held.items() if paths.matches(it, [directory])}
                continue
            for entry in entries:
                path = paths.join(directory, entry.name)
                if entry.name in (way_back, rules.NEVER_MIRRORED) or not paths.is_text(entry.name):
                    continue
                if entry.is_symlink() and not self._leads_to_own_file(entry.path):
                    self.links.add(path)
                    found |= {path: self.held[path].own} if path in self.held else {}
                elif entry.is_dir():
                    if path in self.held or not rules.is_environment(entry.path):
                        found[path] = FOLDER
                        todo.append((path, ""))
                else:
                    with contextlib.suppress(FileNotFoundError):
                        if stat.S_ISREG((status := entry.stat()).st_mode):
                            found[path] = paths.stamp_of(status, now)
        return found

    def _leads_to_own_file(self, link: str) -> bool:
        return os.path.isfile(link) and os.path.realpath(link).startswith(os.path.realpath(self.prefix) + "/")

    # Following the notebook.

    def install(self, path: str, temporary: str, item: Item, digest: bytes) -> None:
        stamp, is_executable, _ = item
        place = self.place(path)
        os.utime(temporary, ns=(stamp[1], stamp[1]))
        if is_executable:
            os.chmod(temporary, 0o700)
        try:
            os.replace(temporary, place)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.replace(temporary, place)
        self.held[path] = Held(stamp, digest, paths.stamp_of(os.stat(place)))

    def make_folder(self, path: str) -> None:
        os.makedirs(self.place(path), exist_ok=True)
        self.held[path] = Held(FOLDER, b"", FOLDER)

    def remove(self, path: str) -> None:
        """A folder that is not empty stays."""
        try:
            (os.rmdir if self.held[path].own == FOLDER else os.unlink)(self.place(path))
        except FileNotFoundError:
            pass
        except OSError:
            return
        del self.held[path]

    def close(self) -> None:
        if self._watch:
            self._watch.close()
