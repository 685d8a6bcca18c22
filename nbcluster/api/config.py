"""`nbcluster_config.py`, a traitlets file beside Jupyter's own.

Format 1 has one section, `c.NBCluster`. A file without `version` is read as format 1.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbcluster.client.client import BACKUP_LIMIT, MAX_QUEUED
from nbcluster.errors import ClusterError
from nbcluster.protocol import amounts
from nbcluster.protocol.request import Parser, parse_options, parse_switch
from nbcluster.protocol.settings import LOCAL_NODES, NODE_OPTIONS

if TYPE_CHECKING:
    from nbcluster.launch.pool_options import PoolPlan

VERSION = 1
FILE = "nbcluster_config.py"
INIT_OPTIONS: dict[str, Parser] = {**NODE_OPTIONS, "local_nodes": LOCAL_NODES, "pin_kernel": parse_switch}


def _pools(option: str, value: object) -> dict[str, dict[str, Any]]:
    pools = amounts.parse_pairs(option, value)
    for name, pool in pools.items():
        if not isinstance(pool, dict) or "kind" not in pool:
            raise ValueError(f"{option}[{name!r}] must be a dict with a 'kind', such as {{'kind': 'slurm'}}.")
    return {name: dict(pool) for name, pool in pools.items()}


_OPTIONS: dict[str, Parser] = {
    "version": partial(amounts.parse_count, least=1),
    "cluster": lambda option, value: amounts.parse_text(option, str(value)),
    "fetch_limit": amounts.parse_size,
    "files_limit": amounts.parse_size,
    "backup_limit": lambda option, value: 0 if value == 0 else amounts.parse_size(option, value),
    "mirror": parse_switch,
    "keep_alive": amounts.parse_duration,
    "max_queued": partial(amounts.parse_count, least=1),
    "pools": _pools,
}


@dataclass
class Config:
    version: int = VERSION
    cluster: str = ""
    fetch_limit: int = 10**9
    files_limit: int = 2 * 10**9
    backup_limit: int = BACKUP_LIMIT
    mirror: bool = True
    keep_alive: float = 1800.0
    max_queued: int = MAX_QUEUED
    pools: dict[str, dict[str, Any]] = field(default_factory=dict)
    init: dict[str, Any] = field(default_factory=dict)
    """Defaults for `init`, already parsed."""


def path() -> Path | None:
    if named := os.environ.get("NBCLUSTER_CONFIG"):
        return Path(named).expanduser()
    user_folder = os.environ.get("JUPYTER_CONFIG_DIR") or os.path.expanduser("~/.jupyter")
    folders = (user_folder, os.path.join(sys.prefix, "etc", "jupyter"), "/etc/jupyter")
    return next(
        (Path(folder, FILE) for folder in folders if os.path.isfile(os.path.join(folder, FILE))), None
    )


def load() -> Config:
    file = path()
    if file is None:
        return Config()
    try:
        return _parse(file)
    except Exception as error:
        raise ClusterError(f"The configuration file {file} cannot be used. {error}") from None


def plan_pools(config: Config) -> list[PoolPlan]:
    """Check the pools' options. Only what starts a cluster pays for loading their engines."""
    plans = []
    for name, pool in config.pools.items():
        from nbcluster.launch.pool_options import plan_pool

        options = {"name": name, **pool}
        try:
            plans.append(plan_pool(options.pop("kind"), options, repr, name))
        except (TypeError, ValueError, ClusterError) as error:
            raise ClusterError(f"Pool {name!r} in the configuration file {path()}: {error}") from None
    return plans


def _parse(file: Path) -> Config:
    import traitlets.config

    source: bytes | str = file.read_bytes()
    if source[:2] in (b"\xff\xfe", b"\xfe\xff") and isinstance(source, bytes):
        source = source.decode("utf-16")
    c = traitlets.config.Config()
    exec(compile(source, file, "exec"), {"c": c, "get_config": lambda: c, "__file__": str(file)})
    if strays := [name for name in c if name != "NBCluster"]:
        raise ValueError(f"It sets c.{strays[0]}, but every setting belongs under c.NBCluster.")
    lazy = traitlets.config.loader.LazyConfigValue
    given = {
        key: value.get_value({}) if isinstance(value, lazy) else value for key, value in c.NBCluster.items()
    }
    if (version := _OPTIONS["version"]("version", given.get("version", 1))) > VERSION:
        raise ValueError(
            f"It has format {version}, and this nbcluster reads up to {VERSION}. Upgrade nbcluster."
        )
    parsed = parse_options(given, {**_OPTIONS, **INIT_OPTIONS}, lambda option: f"c.NBCluster.{option}")
    own = {key: parsed.pop(key) for key in _OPTIONS if key in parsed}
    return Config(**own, init=parsed)
