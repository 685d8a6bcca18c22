"""What work asks for. One parser serves flags, keywords, the command line and configuration."""

import difflib
import numbers
import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple, get_args

from msgspec import Struct

from nbcluster.protocol import amounts
from nbcluster.protocol.amounts import UNIT

STRATEGIES = ("pack", "spread", "strict_pack", "strict_spread")
RUN_ID = "TORCHELASTIC_RUN_ID"
"""The environment variable by which libraries, and workers, know a rank."""


def parse_resources(option: str, value: object) -> tuple[tuple[str, int], ...]:
    pairs = amounts.parse_pairs(option, value)
    for name in pairs:
        if name.lower() in _BUILT_IN or name == "workers":
            meant = _BUILT_IN.get(name.lower(), "max_workers")
            raise ValueError(f"{option} is for resources that nodes declare. For {name!r}, use {meant}.")
    parsed = {name: amounts.parse_amount(f"{option} {name}", amount) for name, amount in pairs.items()}
    return tuple(sorted((name, amount) for name, amount in parsed.items() if amount))


def parse_strings(option: str, value: object) -> tuple[tuple[str, str], ...]:
    pairs = {}
    for key, item in amounts.parse_pairs(option, value).items():
        if not isinstance(item, str | numbers.Number | os.PathLike):
            raise TypeError(f"{option} needs a string or a number for {key!r}, not {amounts.a_kind(item)}.")
        text = pairs[key] = os.fsdecode(item) if isinstance(item, os.PathLike) else str(item)
        if "=" in key or re.search("[\0\ud800-\udfff]", text):
            raise ValueError(f"{option} cannot hold {key!r}={text!r}: use plain text, and no '=' in a key.")
    return tuple(sorted(pairs.items()))


def _env(option: str, value: object) -> tuple[tuple[str, str], ...]:
    pairs = parse_strings(option, value)
    if "CUDA_VISIBLE_DEVICES" in dict(pairs):
        raise ValueError(f"{option} cannot set CUDA_VISIBLE_DEVICES. Ask for those GPUs with gpu_ids.")
    return pairs


def _texts(option: str, value: object) -> list[str]:
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return [amounts.parse_text(option, os.fspath(it) if isinstance(it, os.PathLike) else it) for it in items]


def _files(option: str, value: object) -> tuple[str, ...] | None:
    if isinstance(value, bool):
        return None if value else ()
    patterns = _texts(option, value)
    if absolute := [pattern for pattern in patterns if pattern.startswith(("/", "~/"))]:
        raise ValueError(
            f"{option} takes paths inside the notebook's folder, such as data/*.csv, not {absolute[0]!r}."
        )
    return tuple(sorted(set(patterns)))


def _packages(option: str, value: object) -> tuple[str, ...]:
    from packaging.requirements import InvalidRequirement, Requirement

    found = set()
    for text in _texts(option, value):
        try:
            found.add(str(Requirement(text)))
        except InvalidRequirement:
            raise ValueError(
                f"{option} takes a list of requirements, such as xgboost==3.0 or 'name @ URL', not {text!r}."
            ) from None
    return tuple(sorted(found))


def parse_choice(option: str, value: object, choices: Collection[str]) -> str:
    text = amounts.parse_text(option, value).lower().replace("-", "_")
    if text not in choices:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return text


def parse_switch(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, not {value!r}.")
    return value


def _group(option: str, value: object) -> str:
    group = getattr(value, "_group_id", None)
    if not isinstance(group, str):
        raise TypeError(f"{option} must be what nbc.placement_group() returned, not {value!r}.")
    return group


def _node(option: str, value: object) -> str:
    return amounts.parse_text(option, getattr(value, "name", value))


Parser = Callable[[str, Any], Any]


class Option(NamedTuple):
    """Marks a field of `Request` as one that users give, and says how."""

    parse: Parser
    for_actors_only: bool = False
    in_bundles: bool = False
    as_resource: tuple[str, ...] = ()
    """The keys that mean this option in a bundle, and that a declared resource therefore cannot have."""
    flag: str = ""
    """Its flag, where that is not its name."""


def _built_in(parse: Parser, *keys: str) -> Option:
    return Option(parse, in_bundles=True, as_resource=keys)


def _for_actors(parse: Parser) -> Option:
    return Option(parse, for_actors_only=True)


class Request(Struct, frozen=True, omit_defaults=True):
    """Amounts are in `UNIT`s, sizes in bytes and times in seconds. Zero or empty means not asked for.

    This is the one list of options. The keywords, flags and bundle keys are all derived from it.
    """

    cpus: Annotated[int | None, _built_in(amounts.parse_amount, "cpu", "cpus", "num_cpus")] = None
    gpus: Annotated[int, _built_in(amounts.parse_amount, "gpu", "gpus", "num_gpus")] = 0
    gpu_ids: Annotated[tuple[int, ...], _built_in(amounts.parse_ids, "gpu_ids")] = ()
    gpu_memory: Annotated[int, _built_in(amounts.parse_size, "gpu_memory")] = 0
    memory: Annotated[int, _built_in(amounts.parse_size, "memory")] = 0
    resources: Annotated[tuple[tuple[str, int], ...], Option(parse_resources, flag="resource")] = ()
    node: Annotated[str, Option(_node, in_bundles=True)] = ""
    labels: Annotated[tuple[tuple[str, str], ...], Option(parse_strings, in_bundles=True, flag="label")] = ()
    group: Annotated[str, Option(_group)] = ""
    bundle: Annotated[int | None, Option(amounts.parse_count)] = None
    env: Annotated[tuple[tuple[str, str], ...], Option(_env)] = ()
    files: Annotated[tuple[str, ...] | None, Option(_files)] = None
    packages: Annotated[tuple[str, ...], Option(_packages)] = ()
    time_limit: Annotated[float, Option(amounts.parse_duration)] = 0
    """A default is left out of a message if it is the same object, which 0.0 is not once it was pickled."""
    retries: Annotated[int, Option(amounts.parse_count)] = 0
    priority: Annotated[int, Option(partial(amounts.parse_count, least=None))] = 0
    name: Annotated[str, Option(amounts.parse_text)] = ""
    restarts: Annotated[int, _for_actors(amounts.parse_count)] = 0
    concurrency: Annotated[int, _for_actors(partial(amounts.parse_count, least=1))] = 0
    detached: Annotated[bool, _for_actors(parse_switch)] = False
    if_exists: Annotated[str, _for_actors(partial(parse_choice, choices=("replace", "reuse", "error")))] = ""
    # Groups.
    bundles: "tuple[Request, ...]" = ()
    strategy: str = ""
    per_node: int = 0
    # Set by nbcluster itself.
    asynchronous: bool = False
    reserve_nothing: bool = False
    visible_gpus: tuple[int, ...] = ()
    single_use: bool = False
    unpinned: bool = False
    """Its `cpus` are counted, but are no particular cores."""
    worker: str = ""
    """The id of a kept worker on `node`, which alone can run it."""
    near: str = ""
    """The id of a warm worker, whose GPUs it gets if they are free."""
    installations: int = 0
    """How often its client's packages have changed. A worker from before may have imported older ones."""
    outlives_head: bool = False
    """Only a node that has a mailbox will do."""
    is_brief: bool = False
    """Its tasks take less time than a process does to start, so one worker on a node serves them all."""
    call_retries: int | None = None
    """For a call, in place of its actor's `retries`."""

    @property
    def wants_gpu(self) -> bool:
        return bool(self.gpus or self.gpu_ids or self.gpu_memory)

    @property
    def gpu_count(self) -> int:
        return len(self.gpu_ids) or max(self.gpus // UNIT, self.wants_gpu)

    @property
    def ranks_on_node(self) -> int:
        """For a rank, how many of its gang share its node. For other work, 1."""
        count = dict(self.env).get("LOCAL_WORLD_SIZE", "") if self.group else ""
        return max(1, int(count)) if count.isdecimal() else 1


_OPTIONS: dict[str, Option] = {
    name: part
    for name, hint in Request.__annotations__.items()
    for part in get_args(hint)
    if isinstance(part, Option)
}
ACTOR_OPTIONS = {name: option.parse for name, option in _OPTIONS.items()}
WORK_OPTIONS = {name: option.parse for name, option in _OPTIONS.items() if not option.for_actors_only}
GROUP_OPTIONS = {name: WORK_OPTIONS[name] for name in ("name", "priority", "node", "labels")}
"""What a placement group takes as a whole, in the order in which an error offers them."""
_BUNDLE_OPTIONS = {name for name, option in _OPTIONS.items() if option.in_bundles}
_BUILT_IN = {key: name for name, option in _OPTIONS.items() for key in option.as_resource}
_FLAGS = {name: option.flag for name, option in _OPTIONS.items() if option.flag}

_FROM_ELSEWHERE = {
    "num_cpus": ["cpus"],
    "num_gpus": ["gpus"],
    "gpu": ["gpus", "gpu_ids"],
    "max_retries": ["retries"],
    "max_task_retries": ["retries"],
    "max_restarts": ["restarts"],
    "max_concurrency": ["concurrency"],
    "lifetime": ["detached"],
    "get_if_exists": ["if_exists"],
    "runtime_env": ["env", "files", "packages"],
    "working_dir": ["files"],
    "pip": ["packages"],
    "placement_group": ["group"],
    "scheduling_strategy": ["group", "node"],
    "timeout": ["time_limit"],
    "mem": ["memory"],
    "n_workers": ["cpus"],
}
_NOT_NEEDED = {
    "address": "nbc.connect() uses a standing cluster, by its name or its cluster file.",
    "mp_context": "Workers are always processes of the cluster. Leave it out.",
    "namespace": "An actor's name is known throughout its cluster.",
}


def as_keyword(option: str) -> str:
    return f"{option}="


def as_flag(option: str) -> str:
    return "--" + _FLAGS.get(option, option).replace("_", "-")


def unknown_option(option: str, known: Collection[str], spell: Callable[[str], str] = as_keyword) -> str:
    """The message for an option that does not exist, offering those that were probably meant."""
    if option in _NOT_NEEDED:
        return f"There is no option {spell(option)}. {_NOT_NEEDED[option]}"
    meant = [name for name in _FROM_ELSEWHERE.get(option, []) if name in known]
    meant = meant or [name for name in known if option and name.startswith(option)]
    meant = meant or difflib.get_close_matches(option, known, n=2)
    typed = f"--{option.replace('_', '-')}" if spell is as_flag else spell(option)
    if meant:
        return f"There is no option {typed}. Did you mean {' or '.join(map(spell, meant))}?"
    return f"There is no option {typed}. The options are {', '.join(map(spell, known))}."


def parse_options(
    options: Mapping[str, Any], parsers: Mapping[str, Parser], spell: Callable[[str], str] = as_keyword
) -> dict[str, Any]:
    """Check each option on its own. None stands for an option that was not given."""
    for option in options:
        if option not in parsers:
            raise TypeError(unknown_option(option, parsers, spell))
    return {
        option: parsers[option](spell(option).rstrip("="), value)
        for option, value in options.items()
        if value is not None
    }


def parse_request(
    options: Mapping[str, Any],
    parsers: Mapping[str, Parser] = WORK_OPTIONS,
    spell: Callable[[str], str] = as_keyword,
    **defaults: Any,
) -> Request:
    request = Request(**{**defaults, **parse_options(options, parsers, spell)})
    gpus, ids = spell("gpus").rstrip("="), spell("gpu_ids").rstrip("=")
    if request.gpus > UNIT and request.gpus % UNIT:
        raise ValueError(f"{gpus} must be a whole number or a fraction of one GPU, not {options['gpus']!r}.")
    if request.gpu_ids and options.get("gpus") is not None:
        fraction = 0 < request.gpus < UNIT
        if not fraction and request.gpus != len(request.gpu_ids) * UNIT:
            raise ValueError(
                f"{gpus} asks for {amounts.show_amount(request.gpus)} but {ids} names "
                f"{len(request.gpu_ids)}. Leave {gpus} out, or make them agree."
            )
    if request.bundle is not None and not request.group:
        raise ValueError(f"{spell('bundle')} needs {spell('group')} as well.")
    if (request.detached or request.if_exists) and not request.name:
        raise ValueError("detached= and if_exists= need name=, which is how the actor is found again.")
    return request


def parse_bundle(bundle: object) -> Request:
    """One bundle of a placement group. Any key that is not built in is a declared resource."""
    if not isinstance(bundle, Mapping):
        raise TypeError(f"A bundle must be a dict such as {{'cpus': 1, 'gpus': 1}}, not {bundle!r}.")
    options: dict[str, Any] = {"resources": {}}
    for key, value in amounts.parse_pairs("a bundle", bundle).items():
        name = _BUILT_IN.get(key.lower(), key)
        if name == "resources":
            options[name].update(amounts.parse_pairs(name, value))
        elif name in options:
            raise ValueError(f"The bundle {bundle!r} gives {name} twice.")
        elif name in _BUNDLE_OPTIONS:
            options[name] = value
        else:
            options["resources"][name] = value
    request = parse_request(options)
    if not (request.cpus or request.wants_gpu or request.memory or request.resources):
        raise ValueError(f"The bundle {bundle!r} reserves nothing. Give it an amount, such as {{'cpus': 1}}.")
    return request


def describe(request: Request, default_cpus: int = 0) -> str:
    """Such as `1 CPU and GPU 2 on gpu-a`."""
    if request.bundles:
        distinct = dict.fromkeys(describe(bundle) for bundle in request.bundles)
        what = f"{amounts.plural(len(request.bundles), 'bundle')} of {'; '.join(distinct)}"
        what += f" ({request.per_node} a node)" if request.per_node else f" ({request.strategy})"
    else:
        cpus = default_cpus if request.cpus is None else request.cpus
        parts = [amounts.show_resource("cpus", cpus)] if cpus else []
        if request.gpu_ids:
            share = f"{amounts.show_amount(request.gpus)} of " if 0 < request.gpus < UNIT else ""
            parts.append(f"{share}GPU {amounts.show_ids(request.gpu_ids)}")
        elif request.gpus:
            parts.append(amounts.show_resource("gpus", request.gpus))
        if request.gpu_memory:
            parts.append(f"{amounts.show_size(request.gpu_memory)} of GPU memory")
        if request.memory:
            parts.append(amounts.show_resource("memory", request.memory))
        parts += [amounts.show_resource(*pair) for pair in request.resources]
        what = amounts.listed(parts) or "no resources"
    if request.node:
        what += f" on {request.node}"
    if request.packages:
        what += f" with {amounts.listed(request.packages)}"
    if request.outlives_head:
        what += " in an SSH, Slurm or Kubernetes pool"
    if request.labels:
        what += " on a node labelled " + ", ".join(f"{key}={value}" for key, value in request.labels)
    return what
