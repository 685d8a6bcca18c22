"""A pod's first process. It finds a way to the head, runs the node, and passes on invitations."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nbcluster.launch.kubernetes.tunnel import Relay
from nbcluster.transport import cluster_file, invitation
from nbcluster.transport.cluster_file import ClusterFile

SECRET = "/var/run/nbcluster"
KEYS, INVITATION = "cluster.json", "invitation"
"""Files in the Secret. An invitation's second line makes it differ from any earlier one."""
OWN_ADDRESS = "NBCLUSTER_POD_IP"
MAILBOXES = "/tmp/nbcluster-mailboxes"
BOOT = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import main; main()"
_ASKING = "nbcluster is waiting for a tunnel to port "
_PATIENCE = 60.0


def tunnel_port(log: str) -> int:
    """The port to which the pod with this log wants a tunnel; 0 if it wants none."""
    found = re.search(rf"^{_ASKING}(\d+)$", log, re.MULTILINE)
    return int(found[1]) if found else 0


def without_port(progress: str) -> str:
    return "nbcluster is connecting" if progress.startswith(_ASKING) else progress


def _is_in_reach(address: str) -> bool:
    """The head's loopback is not this pod's. A NetworkPolicy, as JupyterHub has, may bar any other way."""
    host, port = cluster_file.host_and_port(address)
    if host.startswith("127.") or host in ("localhost", "::1"):
        return False
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def _routed(cluster: ClusterFile, relay: Relay) -> ClusterFile | None:
    """With the address that works from here, if any does."""
    if _is_in_reach(cluster.address):
        return cluster
    print(f"{_ASKING}{relay.port}", flush=True)
    return replace(cluster, address=relay.address) if relay.wait_for_pool(_PATIENCE) else None


def _pass_on_invitations(relay: Relay) -> None:
    delivered = b""
    while True:
        time.sleep(1)
        with suppress(OSError):
            if (text := Path(SECRET, INVITATION).read_bytes()) != delivered:
                delivered = text
                found = msgspec.json.decode(text.partition(b"\n")[0], type=invitation.Invitation)
                if cluster := _routed(found.cluster, relay):
                    for mailbox in Path(MAILBOXES).iterdir():
                        invitation.leave(str(mailbox), invitation.dump_line(replace(found, cluster=cluster)))


def main() -> None:
    """Its arguments are those for the node's Python."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # A first process ignores it by default.
    relay = Relay()
    cluster = _routed(cluster_file.read(Path(SECRET, KEYS)), relay)
    if cluster is None:
        sys.exit(f"nbcluster: this pod cannot reach the head, and no tunnel came within {_PATIENCE:g} s.")
    command = [sys.executable, *sys.argv[1:], f"--host={os.environ[OWN_ADDRESS]}"]
    node = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(node.pid, signal.SIGTERM))
    assert node.stdin
    with suppress(BrokenPipeError):
        node.stdin.write(cluster_file.dump_line(cluster))
    threading.Thread(target=_pass_on_invitations, args=(relay,), daemon=True).start()
    code = node.wait()
    sys.exit(code if code >= 0 else 128 - code)
