"""Layers: cached folders of packages that a worker puts on its `sys.path`. No environment is ever changed."""

import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

import xxhash
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from nbcluster import caches
from nbcluster.errors import ClusterError
from nbcluster.packages import bootstrap, builds, installed
from nbcluster.packages.builds import Recipe
from nbcluster.protocol import messages as m

CACHE_SIZE = 40 * 10**9
_REMEMBER_FAILURE = 5.0
"""Seconds in which the workers that waited for a failed install take its reason, and do not try again."""
_claims: list[BinaryIO] = []
"""They keep the layers that this process uses in the cache."""


def get(recipe: Recipe, say: Callable[[str], None]) -> Path:
    """The layer's `site-packages`. Of all the processes that ask at once, one builds it.

    `say` takes what the caller waits for. Raises ClusterError with uv's reason.
    """
    cache = caches.folder("packages")
    has = {package.name: package.version for package, it in installed.distributions() if _is_own(it, cache)}
    entry = cache / xxhash.xxh3_64_hexdigest(m.encode((recipe, has, sys.executable, sys.version)))
    done, failed = entry / "done-1", entry / "failed"
    what = f"{', '.join(recipe.requirements)} to be installed"
    while True:
        is_done = done.exists()
        if (claim := caches.claim(entry, shared=is_done)) is None:
            say(f"{what} by another worker")
            time.sleep(0.1)
        elif is_done and done.exists():
            _claims.append(claim)
            return entry / "site-packages"
        else:
            with claim:
                if failed.exists() and abs(time.time() - failed.stat().st_mtime) < _REMEMBER_FAILURE:
                    raise ClusterError(failed.read_text())
                if not (is_done or done.exists()):
                    say(what)
                    try:
                        _build(entry, recipe, has, lambda line: say(f"{what} ({line})"))
                    except ClusterError as error:
                        failed.write_text(str(error))
                        raise
                    done.touch()
                    trim = threading.Thread(
                        target=caches.trim, args=(cache, CACHE_SIZE), name="nbcluster-trim"
                    )
                    trim.daemon = True
                    trim.start()


def _is_own(distribution: metadata.Distribution, cache: Path) -> bool:
    """Not in a layer."""
    return not str(distribution.locate_file("")).startswith(str(cache))


def _build(entry: Path, recipe: Recipe, has: dict[str, str], say: Callable[[str], None]) -> None:
    shutil.rmtree(entry, ignore_errors=True)
    (entry / "site-packages").mkdir(parents=True)
    pins = _resolve(entry, recipe, [], say)
    if recipe.has_gpus:
        new = {name: version for name, version in pins.items() if name not in has}
        recipe = recipe._replace(requirements=[*recipe.requirements, *builds.with_cuda(new)])
    # What the environment has is left out, and with it all that only those need, such as CUDA for torch.
    with_extras = {canonicalize_name(it.name) for it in map(Requirement, recipe.requirements) if it.extras}
    present = [name for name, version in pins.items() if builds.release(has.get(name, "")) == version]
    if _resolve(entry, recipe, sorted(set(present) - with_extras), say):
        _uv(
            entry,
            say,
            "install",
            "--no-deps",
            "--target",
            "site-packages",
            "-r",
            "pins.txt",
            "-c",
            "constraints.txt",
        )


def _resolve(entry: Path, recipe: Recipe, present: list[str], say: Callable[[str], None]) -> dict[str, str]:
    """uv keeps the versions in an existing output file where it can."""
    files = {
        "wanted.txt": recipe.requirements,
        "pins.txt": recipe.preferences,
        "constraints.txt": recipe.constraints,
        "present.txt": [*present, *recipe.excluded],
    }
    for name, lines in files.items():
        (entry / name).write_text("".join(f"{line}\n" for line in lines))
    _uv(
        entry,
        say,
        "compile",
        "wanted.txt",
        "-o",
        "pins.txt",
        "-c",
        "constraints.txt",
        "--excludes",
        "present.txt",
    )
    return dict(re.findall(r"^([\w.-]+)(?:==| @ )(\S+)", (entry / "pins.txt").read_text(), re.MULTILINE))


def _uv(entry: Path, say: Callable[[str], None], *arguments: str) -> None:
    downloads = entry.with_name("downloads")
    environment = bootstrap.uv_environment(str(downloads))
    environment.pop("PYTHONPATH", None)
    printed = []
    with (
        caches.claim(downloads, shared=True) or open(os.devnull),
        subprocess.Popen(
            [find_uv_bin(), "pip", *arguments, "--python", sys.executable],
            cwd=entry,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process,
    ):
        assert process.stderr
        for line in process.stderr:
            if line.startswith(("Downloading", "   Building")):
                say(line.strip()[:80])
            elif "does not contain any dependencies" not in line:
                printed.append(line)
    if process.returncode:
        raise ClusterError("".join(printed)[-3000:].strip())
