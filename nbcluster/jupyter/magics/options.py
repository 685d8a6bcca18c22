"""What the line after `%%remote` asks for."""

import re
from functools import partial
from typing import Any

from msgspec.structs import replace

from nbcluster.jupyter.execution.layouts import CellOptions, Layout
from nbcluster.jupyter.magics import flags
from nbcluster.protocol import amounts
from nbcluster.protocol.request import (
    WORK_OPTIONS,
    Parser,
    as_flag,
    parse_choice,
    parse_options,
    parse_request,
)

MOST_RANKS = 10_000


def _names(option: str, value: object) -> list[str]:
    text = " ".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)
    names = [name for name in re.split(r"[,\s]+", text) if name]
    if not names or not all(map(str.isidentifier, names)):
        raise ValueError(f"{option} takes names of variables, such as a,b, not {value!r}.")
    return names


_CELL_OPTIONS: dict[str, Parser] = {
    "in": _names,
    "out": _names,
    "workspace": lambda option, value: amounts.parse_text(option, str(value)),
    "each": partial(parse_choice, choices=("node", "gpu")),
    "ranks": partial(amounts.parse_count, least=1),
    "ranks_per_node": partial(amounts.parse_count, least=1),
}
_SWITCHES = ("no_out", "background", "detached", "no_files", "profile")
_CLASHES = (
    ("out", "no_out"),
    ("files", "no_files"),
    ("each", "ranks"),
    ("each", "group"),
    ("ranks", "group"),
    ("ranks", "gpu_ids"),
    ("detached", "each"),
    ("detached", "ranks"),
    ("detached", "group"),
)
FLAGS = [as_flag(option) for option in (*WORK_OPTIONS, *_CELL_OPTIONS, *_SWITCHES)]


def parse(line: str, namespace: dict[str, Any]) -> CellOptions:
    words = flags.split(line, namespace)
    loose, given = flags.parse(
        words, [*WORK_OPTIONS, *_CELL_OPTIONS], _SWITCHES, {"-w": "workspace", "-b": "background"}
    )
    if loose:
        raise ValueError(
            f"{str(loose[0])!r} is not a flag. "
            "Flags look like --gpus 1, and the code goes on the lines below."
        )
    for one, other in _CLASHES:
        if one in given and other in given:
            raise ValueError(f"{as_flag(one)} and {as_flag(other)} cannot be used together.")
    for option, needed in (("ranks_per_node", "ranks"), ("detached", "workspace")):
        if option in given and needed not in given:
            raise ValueError(f"{as_flag(option)} needs {as_flag(needed)} as well.")
    if isinstance(group := given.get("group"), str):
        if group not in namespace:
            raise ValueError(
                f"--group takes the variable that holds a placement group, and there is no `{group}`."
            )
        given["group"] = namespace[group]
    if "name" in given:
        given["name"] = str(given["name"])
    own = parse_options({key: given[key] for key in _CELL_OPTIONS if key in given}, _CELL_OPTIONS, as_flag)
    request = parse_request({key: given[key] for key in WORK_OPTIONS if key in given}, spell=as_flag)
    ranks, per_node = own.get("ranks", 0), own.get("ranks_per_node", 0)
    if ranks > MOST_RANKS:
        raise ValueError(f"--ranks must be at most {MOST_RANKS:,}.")
    if per_node and ranks % per_node:
        raise ValueError(f"--ranks {ranks} is not a multiple of --ranks-per-node {per_node}.")
    if request.retries and (ranks or "workspace" in own):
        raise ValueError("--retries cannot be used with --ranks or --workspace, whose processes hold state.")
    layout = Layout(replace(request, name="", files=None), own.get("each", ""), ranks, per_node)
    no_out, background, detached, no_files, profile = (switch in given for switch in _SWITCHES)
    also_in, out, workspace = own.get("in", []), own.get("out", []), own.get("workspace", "")
    files = () if no_files else request.files
    return CellOptions(
        layout, request.name, also_in, out, no_out, workspace, background, detached, files, profile
    )
