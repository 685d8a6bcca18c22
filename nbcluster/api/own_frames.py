"""Telling the user's frames from ours by their files alone, which may be another machine's."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

_NOISE = re.compile(r"^<frozen importlib|/IPython/core/interactiveshell\.py$")
_PLUMBING = re.compile(
    r"^<(string|frozen .*)>$|/tqdm/_monitor\.py$"
    r"|/python3[^/]*/(asyncio/|concurrent/futures/|(threading|selectors|queue|contextlib)\.py$)"
)
"""What runs between our frames and the user's, or under ours while they wait."""
_PARTS = "|".join(each.removesuffix(".py") for each in os.listdir(os.path.dirname(os.path.dirname(__file__))))
_OURS = re.compile(rf"/nbcluster/({_PARTS})(\.py|/.*\.py)$")


class InFile(Protocol):
    @property
    def file(self) -> str: ...


F = TypeVar("F", bound=InFile)


def users_frames(frames: Iterable[F]) -> Iterator[F]:
    """The outermost must come first. `NBCLUSTER_DEBUG=1` keeps them all."""
    if os.environ.get("NBCLUSTER_DEBUG"):
        yield from frames
        return
    is_under_ours = True
    for frame in frames:
        if _OURS.search(frame.file):
            is_under_ours = True
        elif not (_NOISE.search(frame.file) or (is_under_ours and _PLUMBING.search(frame.file))):
            is_under_ours = False
            yield frame


def short_path(file: str) -> str:
    """A library's file as it is imported, such as `torch/nn/module.py`."""
    return re.sub(r".*/(site-packages|dist-packages|lib/python3[^/]*)/", "", file)
