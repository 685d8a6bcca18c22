"""The script that gives a host an environment with this very nbcluster, unless it has one."""

import base64
import functools
import inspect
import io
import re
import shlex
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

import nbcluster
from nbcluster.packages import bootstrap, builds, installed


def _needs(distribution: metadata.Distribution) -> list[Requirement]:
    """For any platform, but for no extra."""
    return [it for it in map(Requirement, distribution.requires or ()) if "extra" not in str(it.marker)]


def _preferences() -> list[str]:
    """The notebook's versions of all that nbcluster needs."""
    present = {package.name: (package, it) for package, it in installed.distributions()}
    names = ["nbcluster"]
    for name in names:
        needed = {canonicalize_name(it.name) for it in _needs(present[name][1])}
        names += sorted(needed.intersection(present).difference(names))
    return builds.preferences(present[name][0] for name in names[1:])


def _source() -> str:
    """The files as they are now, so that an edited checkout is what runs there."""
    top, distribution, data = (
        Path(nbcluster.__file__).parent,
        metadata.distribution("nbcluster"),
        io.BytesIO(),
    )
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(top.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.write(path, path.relative_to(top.parent))
        for name in ("METADATA", "entry_points.txt"):
            archive.writestr(
                f"nbcluster-{distribution.version}.dist-info/{name}", distribution.read_text(name) or ""
            )
    return base64.b64encode(data.getvalue()).decode()


def _index() -> str:
    """Where uv would look here, without any password. A host that names no index fetches uv from there."""
    command = [find_uv_bin(), "pip", "compile", "-", "--emit-index-url", "--offline", "--no-cache"]
    command += ["--python", sys.executable]
    done = subprocess.run(
        command, input="", capture_output=True, text=True, env=bootstrap.uv_environment(".")
    )
    found = re.search(r"^--index-url (\w+://)(?:[^/]*@)?(\S+)", done.stdout, re.MULTILINE)
    return found[1] + found[2] if found else ""


@functools.cache
def _program() -> str:
    namespace: dict[str, Any] = {}
    exec(bootstrap.FINGERPRINT, namespace)
    plan = {
        "fingerprint": namespace["fingerprint"](),
        "python": "{}.{}".format(*sys.version_info),
        "requirements": "\n".join(map(str, _needs(metadata.distribution("nbcluster")))),
        "preferences": "\n".join(_preferences()),
    }
    plan |= {"key": xxhash.xxh3_64_hexdigest(repr(plan).encode()), "index": _index(), "source": _source()}
    return f"{inspect.getsource(bootstrap)}\nmain({plan!a}, {[sys.executable, 'python3']!a})\n"


def building_script(arguments: str) -> str:
    """Like `node_script`, for a pool that was given no `python` and no `setup`."""
    return f"""\
nbcluster_python=$(command -v python3 || command -v {shlex.quote(sys.executable)}) || {{
  echo "nbcluster: this host has no python3 on its PATH. Give python= or setup=." >&2; exit 1
}}
nbcluster_python=$("$nbcluster_python" -I - <<'NBCLUSTER_BOOTSTRAP'
{_program()}NBCLUSTER_BOOTSTRAP
) || exit 1
[ ! -e "${{nbcluster_python%/*}}/../{bootstrap.BUILT}" ] || export PATH="${{nbcluster_python%/*}}:$PATH"
exec "$nbcluster_python" {arguments}
"""


def progress(log: str) -> str:
    """How far the script is, if the last thing that it printed says so."""
    line = log.rpartition("\n")[2]
    return line if line.startswith(bootstrap.PROGRESS) else ""


def without_progress(log: str) -> str:
    return "\n".join(line for line in log.splitlines() if not line.startswith(bootstrap.PROGRESS))
