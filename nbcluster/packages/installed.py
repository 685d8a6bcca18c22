"""What this process's environment has installed."""

import functools
import json
import re
from collections.abc import Iterator
from importlib import metadata

from packaging.utils import canonicalize_name

from nbcluster.protocol.peers import Installed, Package

_MODULE = re.compile(r"^(\w+)(?:/(\w+))?(?:/.*)?(?:\.[\w-]+)?\.(?:py|so),", re.MULTILINE)


def _source(distribution: metadata.Distribution) -> str:
    """conda notes the folder in which it built a package, though an index has the same release."""
    direct = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not direct or (distribution.read_text("INSTALLER") or "").strip() == "conda":
        return ""
    url = direct["url"]
    if vcs := direct.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return str(url + f"#subdirectory={direct['subdirectory']}" if "subdirectory" in direct else url)


def _modules(distribution: metadata.Distribution) -> set[str]:
    """Of a namespace package, also the modules in it, as several packages may share one."""
    record = distribution.read_text("RECORD") or ""
    found = set((distribution.read_text("top_level.txt") or "").split())
    pairs = set(_MODULE.findall(record))
    for top, inner in pairs:
        is_namespace = inner and (top, "__init__") not in pairs
        found |= {top, f"{top}.{inner}"} if is_namespace else {top}
    return found - {"__pycache__"}


def distributions() -> Iterator[tuple[Package, metadata.Distribution]]:
    """Of several with one name, the one that would be imported."""
    seen = set()
    for distribution in metadata.distributions():
        fields = distribution.metadata
        if fields and fields["Name"] and (name := canonicalize_name(fields["Name"])) not in seen:
            seen.add(name)
            yield Package(name, fields["Version"] or "", _source(distribution)), distribution


@functools.lru_cache(1)
def describe(installations: int) -> Installed:
    """`installations` counts the changes to the environment, and so says when to look again."""
    found = Installed([], {})
    for package, distribution in distributions():
        found.packages.append(package)
        for module in _modules(distribution):
            found.modules.setdefault(module, []).append(package.name)
    return found
