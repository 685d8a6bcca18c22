"""Which files travel unasked, and which only if the user has named them."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pathspec import GitIgnoreSpec

from nbcluster.files import paths
from nbcluster.protocol.peers import Kind

GITIGNORE = ".gitignore"
NEVER_MIRRORED = "__pycache__"
Gitignores = list[tuple[str, list[str]]]
"""Their lines, the nearest first, each with the path from its own directory to the one that is judged."""
_KEY = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)[\w-]*|.*\.(pem|key|ppk|p12|pfx|jks|kdbx|keytab)"
    r"|(credentials|kaggle|client_secret.*|service[-_]account.*)\.json",
    re.IGNORECASE,
)
_REASONS = {
    Kind.PLAIN: "it was not chosen",
    Kind.IGNORED: "it is ignored, as by .gitignore",
    Kind.LINKED: "it is behind a symbolic link",
    Kind.UNSCANNED: "the notebook's folder has too many files to send them all",
    Kind.ENVIRONMENT: "it is in a virtual environment",
    Kind.HIDDEN: "it is hidden",
    Kind.KEY: "it looks like a key",
    Kind.OUTSIDE: "it is outside the notebook's folder",
}


def reason(kind: Kind) -> str:
    return _REASONS[kind]


def is_hidden(name: str) -> bool:
    return name.startswith(".") and name != ".."


def is_environment(directory: str) -> bool:
    return any(os.path.exists(os.path.join(directory, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def guarded_parts(path: str) -> list[str]:
    """The parts of a path that the user must have named, before a node may read it."""
    parts = [part for part in path.split("/") if part != ".."]
    guarded = [part for part in parts if is_hidden(part) or _KEY.fullmatch(part)]
    return guarded + parts[:1] * paths.is_outside(path)


class Names:
    """What the user has named: in a string in their own code, or with `files=`."""

    def __init__(self, code: Callable[[], Iterable[str]]) -> None:
        self._code = code
        self._patterns: set[str] = set()
        self._found: set[str] = set()

    def add_patterns(self, patterns: Iterable[str]) -> None:
        """A bare wildcard names nothing."""
        parts = {part for pattern in patterns for part in pattern.split("/") if part.strip("*")}
        self._patterns = self._patterns | parts

    def __contains__(self, name: str) -> bool:
        if name not in self._found:
            in_a_string = re.compile(rf"""["'/]{re.escape(name)}(?=["'/\\\s])""")
            globs = (each for each in self._patterns if is_hidden(each) == is_hidden(name))
            if (
                name in self._patterns
                or any(fnmatch.fnmatchcase(name, each) for each in globs)
                or any(map(in_a_string.search, self._code()))
            ):
                self._found.add(name)
        return name in self._found


class Rules:
    """For the entries of one directory. It remembers its verdicts, as matching is slow."""

    def __init__(self, root: str, directory: str, parent: "Rules | None", gitignores: Gitignores) -> None:
        self.parent, self.gitignores = parent, gitignores
        self._root, self._directory = root, directory
        own = [(way, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))) for way, lines in gitignores]
        name = paths.split(directory)[1]
        above = [(f"{way}{name}/", spec) for way, spec in parent._specs] if parent else []
        self._specs: list[tuple[str, GitIgnoreSpec]] = own + above
        self._kind = functools.lru_cache(100_000)(self._judge)

    def of_file(self, name: str) -> Kind:
        return self._kind(name, "")

    def of_directory(self, name: str) -> Kind:
        kind = self._kind(name, "/")
        if kind in (Kind.PLAIN, Kind.IGNORED) and is_environment(f"{self._root}/{self._directory}/{name}"):
            return Kind.ENVIRONMENT
        if kind is Kind.PLAIN and not self._directory and self._root in ("/", os.path.expanduser("~")):
            return Kind.IGNORED
        return kind

    def _judge(self, name: str, slash: str) -> Kind:
        if is_hidden(name):
            return Kind.HIDDEN
        if _KEY.fullmatch(name):
            return Kind.KEY
        if paths.split(self._directory)[1] == "..":
            return Kind.OUTSIDE
        for way, spec in self._specs:
            if (is_ignored := spec.check_file(f"{way}{name}{slash}").include) is not None:
                return Kind.IGNORED if is_ignored else Kind.PLAIN
        return Kind.IGNORED if name.endswith(".ipynb") else Kind.PLAIN  # It changes with every cell.


def _is_pattern(line: str) -> bool:
    """Git passes over a line that it cannot read."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _lines(directory: Path) -> list[str]:
    try:
        return (directory / GITIGNORE).read_text("utf-8-sig", "replace").splitlines()
    except OSError:
        return []


def gitignore_in(directory: str) -> Gitignores:
    return [("", _lines(Path(directory)))]


def gitignores_above(root: str) -> Gitignores:
    """Those of the repository that the notebook's folder is in."""
    lineage = [Path(root), *Path(root).parents]
    top = next((number for number, each in enumerate(lineage) if os.path.exists(each / ".git")), 0)
    return [(f"{Path(root).relative_to(each)}/", _lines(each)) for each in lineage[1 : top + 1]]
