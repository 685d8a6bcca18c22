"""From what the user typed to a pool's size and its engine."""

import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import msgspec

from nbcluster.launch.engine import Engine
from nbcluster.protocol import amounts
from nbcluster.protocol.request import Parser, parse_options
from nbcluster.protocol.settings import NODE_OPTIONS, NodeSettings
from nbcluster.transport import cluster_file

IDLE = 300.0


@dataclass(frozen=True)
class PoolPlan:
    name: str
    engine: Engine
    first: int
    """Nodes to ask for at once."""
    least: int
    most: int
    idle: float
    """Seconds after which an unused node is given back; 0 if it never is."""
    kind: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    """Those that describe one machine, as JSON."""
    resumes: str = ""
    """The mailbox of a node that was left running, if the pool is to invite that."""


def _name(option: str, value: object) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,39}", name := amounts.parse_text(option, value)):
        raise ValueError(f"{option} must be up to 40 letters, digits, dots and dashes, not {value!r}.")
    return name


def _count(option: str, value: object, least: int = 0, most: int = 10_000) -> int:
    if (count := amounts.parse_count(option, value, least)) > most:
        raise ValueError(f"{option} must be at most {most:,}, not {value!r}.")
    return count


_OPTIONS: dict[str, Parser] = {
    "name": _name,
    "nodes": _count,
    "min_nodes": _count,
    "max_nodes": partial(_count, least=1),
    "idle": amounts.parse_duration,
    "listen": lambda option, value: cluster_file.listen_address(amounts.parse_text(option, value)),
}


def _engine_class(kind: object) -> type[Engine]:
    known = {entry.name: entry for entry in entry_points(group="nbcluster.engines")}
    if not isinstance(kind, str) or kind.lower() not in known:
        raise ValueError(
            f"There is no kind of pool called {kind!r}. There are {amounts.listed(sorted(known))}."
        )
    try:
        engine: type[Engine] = known[kind.lower()].load()
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"The engine {kind!r} cannot be loaded from {known[kind.lower()].value}: {error}."
        ) from error
    return engine


def plan_pool(
    kind: str, options: Mapping[str, Any], spell: Callable[[str], str], name: str, resumes: str = ""
) -> PoolPlan:
    """`name` serves if the options have none. Raises ValueError or TypeError, and starts nothing."""
    engine_class = _engine_class(kind)
    node_options = dict(NODE_OPTIONS)
    if engine_class.ALLOCATES:
        del node_options["cpu_ids"], node_options["gpu_ids"]
        node_options["gpus"] = partial(_count, most=256)
    if engine_class.ticket is not Engine.ticket:
        node_options["detached_idle"] = amounts.parse_duration
    given = parse_options(options, {**_OPTIONS, **engine_class.OPTIONS, **node_options}, spell)
    engine = engine_class(
        NodeSettings(**{key: given[key] for key in node_options if key in given}),
        given.get("listen", ""),
        **{key: given[key] for key in engine_class.OPTIONS if key in given},
    )
    try:
        pickle.dumps(engine)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The engine {kind!r} must be pickled for its pool's process: {error}. Make that in `open`."
        ) from error
    least = given.get("min_nodes", 0)
    bounded = "min_nodes" in given or "max_nodes" in given
    first = max(least, given.get("nodes", 0 if bounded else engine.size or 1))
    most = given.get("max_nodes") or (not given.get("nodes") and engine.size) or max(1, first)
    if first > most:
        culprit = spell("min_nodes" if least > most else "nodes").rstrip("=")
        limit = spell("max_nodes").rstrip("=") if "max_nodes" in given else "the number of hosts"
        raise ValueError(f"{culprit} is {first}, which is more than {limit}, {most}.")
    if engine.size and most > engine.size:
        raise ValueError(f"{most} nodes need as many hosts, but the pool has {engine.size}.")
    idle = given.get("idle", IDLE if bounded else 0.0)
    of_a_machine = {key: options[key] for key in given if key not in _OPTIONS or key == "listen"}
    plain = msgspec.to_builtins(of_a_machine, enc_hook=_plain, str_keys=True)
    return PoolPlan(given.get("name", name), engine, first, least, most, idle, kind.lower(), plain, resumes)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, Iterable) else str(value)
