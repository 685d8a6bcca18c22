"""The real sshd on test hosts, with a key and a client configuration of their own."""

import json
import os
import shutil
from pathlib import Path

from tests.support.needs import need

TUNNEL = "127.0.0.1:7700"
STRANGER = 54321


def _start_sshd(lab, host, prefix):
    folder = lab.folder
    settings = {
        "HostKey": folder / "key",
        "AuthorizedKeysFile": folder / "key.pub",
        "ListenAddress": host.address,
        "PermitRootLogin": "prohibit-password",
        "StrictModes": "no",
        "UsePAM": "yes",
        "PidFile": "none",
        "SetEnv": f"HOME={host.folder} TMPDIR={lab.temporary}",
        # The second port stands for a site that allows no tunnels.
        "Port 22\nPort": 2222,
        "Match LocalPort 2222\nAllowTcpForwarding": "no",
    }
    config = folder / f"sshd_{host.name}"
    config.write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
    host.run("mkdir", "/run/sshd")
    lab.start(*prefix, shutil.which("sshd"), "-D", "-e", "-f", config, on=host, ready="port 22.")


def as_a_stranger(lab, host, hidden):
    """A prefix for sshd, under which the user `stranger` exists, and these folders are empty."""
    lab.folder.chmod(0o755)
    lab.temporary.chmod(0o1777)
    os.chown(host.folder, STRANGER, STRANGER)
    script = ["cd /"]
    for name, line in {
        "passwd": f"stranger:x:{STRANGER}:{STRANGER}::{host.folder}:/bin/bash",
        "shadow": "stranger:*:::::::",
    }.items():
        (lab.folder / name).write_text(f"{Path('/etc/passwd').read_text() * (name == 'passwd')}{line}\n")
        script.append(f"mount --bind {lab.folder / name} /etc/{name}")
    script += (f"[ ! -e {folder} ] || mount -t tmpfs hidden {folder}" for folder in hidden)
    return ["unshare", "--mount", "sh", "-ec", "; ".join([*script, 'exec "$@"']), "_"]


def serve_ssh(lab, servers, prefix=()):
    """The client's configuration file. `strict` and `off` are the first server, without tunnels or sshd."""
    need("ssh", "sshd", "ssh-keygen", root=True)
    lab.here.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", lab.folder / "key")
    for server in servers:
        _start_sshd(lab, server, prefix)
    (lab.folder / "known").write_text(f"* {(lab.folder / 'key.pub').read_text()}")
    config = lab.folder / "ssh_config"
    config.write_text(
        "".join(f"Host {server.name}\n HostName {server.address}\n" for server in servers)
        + f"Host strict\n HostName {servers[0].address}\n Port 2222\n"
        + f"Host off\n HostName {servers[0].address}\n Port 1\n"
        + f"Host *\n IdentityFile {lab.folder}/key\n UserKnownHostsFile {lab.folder}/known\n"
    )
    return config


def open_tunnel(lab, config, laptop):
    """From `TUNNEL` on the laptop to the lab's head, by way of the host called `server`."""
    head = json.loads(lab.file.read_text())["address"].removeprefix("tcp://")
    command = ["ssh", "-F", config, "-v", "-N", "-L", f"{TUNNEL}:{head}", "server"]
    return lab.start(*command, on=laptop, ready="Local forwarding listening")
