"""The file that says where a cluster's head is, and holds the keys to it.

Format 1 is a JSON object with `version`, `name`, `address`, `listen` and `keys` (`server`, `member`).
"""

import json
import os
import re
import tempfile
from pathlib import Path

import msgspec

from nbcluster.errors import ClusterError
from nbcluster.protocol.keys import Keys
from nbcluster.transport.keys import is_key

VERSION = 1
SIZE_LIMIT = 65536
EVERYWHERE = ("*", "0.0.0.0", "[::]")


class ClusterFile(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    name: str
    address: str
    """What members connect to."""
    listen: str = ""
    """What the head binds when it starts again."""
    keys: Keys


def path_of(name: str) -> Path:
    from platformdirs import user_config_path

    return user_config_path("nbcluster") / "clusters" / f"{name}.json"


def locate(cluster: str | os.PathLike[str]) -> Path:
    """The path of a cluster's file, given that path or the cluster's name."""
    text = os.fspath(cluster)
    if not isinstance(cluster, str) or os.sep in text or text.endswith(".json"):
        return Path(text).expanduser()
    named = path_of(text)
    return Path(text) if not named.exists() and Path(text).is_file() else named


def tcp_address(text: str) -> str:
    """`tcp://HOST:PORT`, with or without its scheme."""
    match = re.fullmatch(r"(?:tcp://)?([\w.*-]+|\[[\w:.%]+\]):(\d{1,5})", text.strip(), re.ASCII)
    if not match or int(match[2]) > 65535:
        raise ValueError("an address must be HOST:PORT, such as 10.0.0.5:7700")
    return f"tcp://{match[1]}:{match[2]}"


def listen_address(text: str) -> str:
    """Like `tcp_address`, but without a port any free one is meant."""
    try:
        return tcp_address(text if re.search(r":[^\]/]*$", text) else f"{text.strip()}:0")
    except ValueError:
        raise ValueError(f"{text!r} is not an address to listen on, such as 0.0.0.0:7700.") from None


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def parse(data: bytes, path: object) -> ClusterFile:
    """No error quotes the file, as it holds keys."""
    try:
        # Given bytes, json finds UTF-16 and a byte order mark by itself.
        fields = json.loads(data)
        version = fields.get("version") if isinstance(fields, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("its version is missing, or is not a whole number")
        if version > VERSION:
            raise ClusterError(
                f"The cluster file {path} has format {version}, and this nbcluster reads up to {VERSION}. "
                "Upgrade nbcluster here."
            )
        file = msgspec.convert(fields, ClusterFile)
        dump_line(file)  # JSON allows half a surrogate pair, which cannot be written or sent.
        if not (is_key(file.keys.server) and is_key(file.keys.member)):
            raise ValueError("a key in it is damaged")
        return msgspec.structs.replace(file, address=tcp_address(file.address))
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        problem = "it is not text" if isinstance(error, UnicodeError) else error
        raise ClusterError(
            f"{path} is not a usable cluster file: {problem}. Copy it from the head's machine again."
        ) from None


def read(cluster: str | os.PathLike[str]) -> ClusterFile:
    path = locate(cluster)
    try:
        with path.open("rb") as file:
            return parse(file.read(SIZE_LIMIT), path)
    except OSError as error:
        raise ClusterError(
            f"Cannot read the cluster file {path}: {error.strerror}. Start a cluster with "
            "`nbcluster head --name NAME`, or copy its file from the head's machine."
        ) from None


def exposure(cluster: str | os.PathLike[str]) -> str:
    """A warning if other users can read the file, as they often can after it was copied."""
    path = locate(cluster)
    if not path.stat().st_mode & 0o044:
        return ""
    return f"Other users can read {path}, and with it run code on the cluster. Use: chmod 600 {path}"


def dump_line(file: ClusterFile) -> bytes:
    return msgspec.json.encode(file) + b"\n"


def write(path: Path, file: ClusterFile) -> None:
    """Replace the file in one step. At no moment can another user read it."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    fd, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    with open(fd, "wb") as out:
        out.write(msgspec.json.format(dump_line(file), indent=2).rstrip() + b"\n")
    os.replace(temporary, path)
