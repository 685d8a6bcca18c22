"""Running work in a mirror of the notebook's folder, on a node that cannot see the folder itself.

The node copies the files. A worker says when, and which: those that its work names, and those that it opens.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, TypeVar

from nbcluster import system
from nbcluster._imports import when_imported
from nbcluster.errors import ClusterError
from nbcluster.files import paths
from nbcluster.process_state import folders
from nbcluster.protocol import messages as m
from nbcluster.protocol import peers as p
from nbcluster.protocol.ids import maker_of
from nbcluster.worker import named_paths
from nbcluster.worker.channel import WorkerClient

T = TypeVar("T")
_ALL_LEVELS = 1_000
_DEPTHS = {
    **dict.fromkeys(("open", "os.chdir", "os.mkdir", "os.remove", "sqlite3.connect"), 0),
    **dict.fromkeys(("os.listdir", "os.scandir"), 1),
    **dict.fromkeys(("os.rename", "shutil.rmtree"), _ALL_LEVELS),
}
"""For each audit event that touches a path, how many levels below that path it touches."""


def _is_own_folder(origin: p.Origin) -> bool:
    with contextlib.suppress(OSError):
        status = os.stat(origin.root)
        return origin.machine == system.machine_id() and (status.st_dev, status.st_ino) == origin.inode
    return False


class Files:
    def __init__(self, client: WorkerClient) -> None:
        self._client = client
        self.origin: p.Origin | None = None
        """Given while its work runs in a mirror."""
        self._written: set[str] | None = None
        self._cell = ""
        self._opened: p.Origin | None = None
        self._root = self._top = self._prefix = ""
        self._patterns: tuple[str, ...] | None = None
        self._actors_patterns: tuple[str, ...] | None = None
        self._submitted = 0
        """The client's work up to this number needs nothing newer than the mirror has."""
        self._needed: set[tuple[str, int]] = set()
        """The paths that the node has been asked for since then, each with its depth."""
        self._texts: set[str] = set()
        self._warnings: set[str] = set()
        self._is_watching = False

    def _ask(self, query: m.Query[T]) -> T:
        try:
            return self._client.node_replies.ask_peer(p.OWN_NODE, query)(None)
        except LookupError as error:
            raise ClusterError(str(error)) from None
        except KeyboardInterrupt:
            self._client.node_replies.ask_peer(p.OWN_NODE, p.Abandon())
            raise

    def open(self, origin: p.Origin) -> str:
        """Returns the folder that stands for the client's `/`. Empty if work runs in the client's own."""
        if origin != self._opened:
            prefix = "" if not origin.root or _is_own_folder(origin) else self._ask(p.OpenMirror(origin))
            self._opened, self.origin, self._submitted = origin, origin if prefix else None, 0
            self._root, self._prefix, self._top = origin.root, prefix, prefix + origin.root.rstrip("/")
            folders.use_mirror(prefix)
            if prefix:
                self._watch()
                self._wrap_stat()
        return self._prefix

    def enter(self, task_spec: m.TaskSpec, run: m.Run) -> None:
        """Bring the mirror up to date for this work."""
        if self.origin is None or task_spec.kind == "workspace":
            return
        patterns = self._actors_patterns if task_spec.kind == "call" else task_spec.request.files
        if task_spec.kind == "actor":
            self._actors_patterns = patterns
        is_clients = maker_of(run.id) == self.origin.client and not run.has_waited and not run.attempt
        number = int(run.id.partition("-")[2]) if is_clients else None
        if number is None or number > self._submitted or patterns != self._patterns:
            listing = task_spec.listing if is_clients else b""
            self._submitted = self._ask(p.Update(self.origin, patterns, number, task_spec.tag, listing))
            self._patterns, self._needed, self._texts, self._warnings = patterns, set(), set(), set()

    def bring_named(self, texts: set[str]) -> set[str]:
        """For what opens files without Python's knowledge: libraries in C, and other programs.

        Returns the words that it took for paths, and that no earlier work had.
        """
        texts = texts - self._texts
        self._texts |= texts if self.origin else set()
        words = {path for text in texts for path in named_paths.paths_in(text)}
        self._need(words, _ALL_LEVELS)
        return words

    def leave(self, tag: str, may_map: bool) -> None:
        """Wait until the notebook has what the work has changed."""
        if self.origin:
            # What is written through a memory map tells the node nothing.
            is_open = may_map and any(
                each.startswith(self._prefix) for each in system.files_being_written(os.getpid())
            )
            cell, self._cell = self._cell, ""
            try:
                self._ask(p.SendBack(self.origin, tag, cell, is_open))
            except ClusterError as error:
                print(f"nbcluster: This work's files have not reached the notebook: {error}", file=sys.stderr)

    def _relative(self, path: Any) -> str | None:
        """To the notebook's folder. None if it has no place in the mirror."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        with contextlib.suppress(OSError, ValueError, TypeError):
            place = os.path.abspath(os.fsdecode(path))
            if place.startswith(self._top + "/"):
                relative = place[len(self._top) + 1 :]
            elif self._prefix and place.startswith(self._prefix + "/"):
                relative = os.path.relpath(place, self._top).removeprefix("." * (place == self._top))
            else:
                return None
            return relative if paths.is_text(relative) and "\0" not in relative else None
        return None

    def _need(self, places: Iterable[Any], depth: int) -> bool:
        """False if there was nothing to ask for."""
        found = (path for path in map(self._relative, places) if path is not None)
        wanted = [path for path in found if (path, depth) not in self._needed]
        if not wanted or self.origin is None or self._client.ended:
            return False
        if not self._ask(p.Need(self.origin, wanted, depth, self._patterns is None, self._client.work.tag())):
            self._warn(
                f"The notebook has gone, so what was left out of `{paths.split(wanted[0])[0] or wanted[0]}` "
                "cannot be fetched, and may seem not to exist. Next time, choose it with --files."
            )
        self._needed |= {(path, depth) for path in wanted}
        return True

    def _warn(self, text: str) -> None:
        """Once for each update."""
        if text not in self._warnings:
            self._warnings.add(text)
            print(f"nbcluster: {text}", file=sys.stderr)

    def _advice_for(self, absolute: str) -> str:
        """Empty unless it is the notebook's own path for something in its folder."""
        if not (absolute + "/").startswith(self._root.rstrip("/") + "/") or absolute.startswith(self._prefix):
            return ""
        relative = os.path.relpath(absolute, folders.directory())
        return f"This node does not see the notebook's folder, only a mirror. Use the path `{relative}`."

    def _note_absolute(self, path: Any) -> None:
        """A glob or `exists` would find nothing there, and raise nothing. Tracebacks look for sources."""
        text = os.fspath(path) if isinstance(path, str | PurePath) else ""
        if (
            self.origin
            and not text.endswith(".py")
            and self._advice_for(text)
            and not os.access(self._root, os.F_OK)
        ):
            self._warn(
                f"This node does not see {self._root}, only a mirror of it, so absolute paths into that "
                "folder lead nowhere. Use relative ones."
            )

    def explain(self, error: BaseException) -> str:
        """Why the file that an error is about is missing. Empty if that is none of our doing."""
        if self.origin is None or not isinstance(error, Exception):
            return ""
        try:
            names = {each for each in [getattr(error, "filename", None)] if isinstance(each, str)}
            names = names or {it.rstrip(".") for it in named_paths.paths_in(str(error)[:2000])} - {""}
            if advice := next(filter(None, map(self._advice_for, sorted(names))), ""):
                return advice
            if not isinstance(error, OSError):
                names = {name for name in names if "." in name or "/" in name}
            wanted = sorted(filter(None, map(self._relative, names)), key=len, reverse=True)
            return self._ask(p.WhyMissing(self.origin, wanted)) if wanted else ""
        except Exception:  # The work's own error matters more.
            return ""

    # Hearing of the files that the work touches.

    @contextlib.contextmanager
    def noting_writes(self, cell: str) -> Iterator[set[str]]:
        """Given the id of a cell with many copies, the set takes the files that this one writes anew."""
        written: set[str] = set()
        if cell:
            self._watch()
            self._written, self._cell = written, cell
        try:
            yield written
        finally:
            self._written = None
            written -= {path for path in written if not self._is_a_result(path)}

    def _is_a_result(self, path: str) -> bool:
        """Not a lock, a temporary file or a cache."""
        place = f"{self._top}/{path}"
        is_cached = "/." in f"/{path}" or "__pycache__" in path
        return not is_cached and os.access(place, os.F_OK) and os.path.getsize(place) > 0

    def _watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            sys.addaudithook(self._hear)
            when_imported("torch.serialization", _audit_torch_save)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _DEPTHS or threading.current_thread().name == "nbcluster-reader":
            return
        place, depth = "." if arguments[0] is None else arguments[0], _DEPTHS[event]
        if self._written is not None:
            is_replaced = event == "os.rename" or (event == "open" and arguments[2] & os.O_TRUNC)
            if is_replaced and (path := self._relative(arguments[event == "os.rename"])):
                self._written.add(path)
        if self.origin is None or sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            return
        if self._relative(place) is None:
            self._note_absolute(place)
        elif depth or not os.access(place, os.F_OK):
            self._need([place], depth)
        if event == "os.rename":
            self._need([arguments[1]], 0)

    def _wrap_stat(self) -> None:
        """It has no audit event, and `exists` must not deny a file that was only left out."""
        plain = os.stat
        if plain.__module__ == "os":
            return

        @functools.wraps(plain, assigned=("__name__", "__qualname__", "__doc__"))
        def stat(path: Any, **options: Any) -> os.stat_result:
            try:
                return plain(path, **options)
            except FileNotFoundError:
                if threading.current_thread().name == "nbcluster-reader" or options.get("dir_fd") is not None:
                    raise
                self._note_absolute(path)
                if not self._need([path], 0):
                    raise
            return plain(path, **options)

        stat.__module__ = "os"
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            able.add(stat)
        os.stat = stat


def _audit_torch_save(serialization: Any) -> None:
    """It opens its file in C++."""
    if not (writer := getattr(serialization, "_open_zipfile_writer_file", None)):
        return
    plain = writer.__init__

    def init(self: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        sys.audit("open", name, "wb", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        plain(self, name, *args, **kwargs)

    writer.__init__ = init
