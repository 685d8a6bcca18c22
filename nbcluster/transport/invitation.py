"""How a pool tells a node that was left running where its new head is.

Format 1 is one line of JSON with `version`, `pool`, `job` and `cluster`, which is a cluster file. It is left
in a private folder of the node's, and the node removes it within a second.
"""

import os
import shlex

import msgspec

from nbcluster.errors import ClusterError
from nbcluster.transport.cluster_file import ClusterFile

VERSION = 1
_NAME = "invitation"


class Invitation(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    pool: str
    job: str
    cluster: ClusterFile


def dump_line(invitation: Invitation) -> bytes:
    return msgspec.json.encode(invitation) + b"\n"


def leave(mailbox: str, line: bytes) -> None:
    path = os.path.join(mailbox, _NAME)
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(line)
    os.replace(f"{path}.new", path)


def delivering_script(mailbox: str) -> str:
    """Bash that leaves a line of its input there. If a node takes it, that holds the login open."""
    return f"""\
IFS= read -r nbcluster_line
nbcluster_file={shlex.quote(os.path.join(mailbox, _NAME))}
if (umask 077; printf '%s\\n' "$nbcluster_line" >"$nbcluster_file.new") 2>/dev/null; then
  mv "$nbcluster_file.new" "$nbcluster_file"
  for _ in {{1..200}}; do [ -e "$nbcluster_file" ] || exec cat >/dev/null; sleep 0.1; done
  rm -f "$nbcluster_file"
fi
"""


def take(mailbox: str) -> Invitation | None:
    """Listing the folder makes NFS look again, where opening a name that was missing would not."""
    if _NAME not in os.listdir(mailbox):
        return None
    path = os.path.join(mailbox, _NAME)
    with open(path, "rb") as file:
        data = file.read()
    os.unlink(path)
    try:
        invitation = msgspec.json.decode(data, type=Invitation)
    except msgspec.MsgspecError:
        raise ClusterError(f"{path} is damaged.") from None
    return invitation if invitation.version == VERSION else None
