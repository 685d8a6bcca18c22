"""The user's record of the machines that have detached workspaces, by which a later kernel finds them.

Format 1 is one JSON file for each node, with the fields of `Machine`.
"""

import os
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from nbcluster import caches
from nbcluster.errors import ClusterError

VERSION = 1


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    kind: str
    options: dict[str, Any]
    """Those of a pool of this one machine."""
    ticket: str
    """What its engine knows it by: an SSH host, or a Slurm job."""
    pool: str
    node: str
    mailbox: str
    workspaces: list[str]
    folder: str
    """The notebook's folder, to which their files belong."""
    idle: float
    speaks: tuple[int, str]
    """Its wire version and its Python."""

    @property
    def path(self) -> Path:
        return _folder() / f"{os.path.basename(self.mailbox)}.json"


def _folder() -> Path:
    from platformdirs import user_state_path

    return user_state_path("nbcluster") / "left-running"


def listing() -> list[Machine]:
    found = []
    for path in sorted(_folder().glob("*.json")):
        try:
            fields = msgspec.json.decode(path.read_bytes())
            if fields["version"] > VERSION:
                raise ValueError("a later nbcluster wrote it, so upgrade this one")
            found.append(msgspec.convert(fields, Machine))
        except FileNotFoundError:
            continue
        except (OSError, ValueError, KeyError, TypeError, msgspec.MsgspecError) as error:
            raise ClusterError(
                f"{path}, which says where detached workspaces run, cannot be read: {error}. "
                "Delete it to give them up."
            ) from None
    return found


def save(machine: Machine) -> None:
    machine.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=machine.path.parent, suffix=".new", delete=False) as file:
        file.write(msgspec.json.encode(machine))
    os.replace(file.name, machine.path)


def claim(machine: Machine) -> BinaryIO | None:
    """None while a pool has the machine, which no other may then take from it."""
    machine.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return caches.claim(machine.path)


def remove(machine: Machine) -> None:
    machine.path.unlink(missing_ok=True)
    Path(f"{machine.path}.lock").unlink(missing_ok=True)
