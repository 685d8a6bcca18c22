"""Each node: what it really uses beside what is reserved, and who holds its cores and GPUs."""

from collections.abc import Iterator
from functools import lru_cache

from nbcluster.jupyter.panel.colours import Colours
from nbcluster.jupyter.panel.header import bar, number, size
from nbcluster.jupyter.panel.markup import Html, badge, dotted, join, percent, sentences, tag
from nbcluster.protocol.amounts import plural, show_size
from nbcluster.protocol.states import NodeState
from nbcluster.protocol.views import GpuInfo, Holding, NodeView, Snapshot

_FRACTIONS = {0.5: "½", 0.25: "¼", 0.75: "¾", 0.333: "⅓", 0.667: "⅔", 0.125: "⅛"}
_MOST_NUMBERED, _MOST_DIVIDED, _MOST_ON_A_GPU, _MOST_CHIPS = 32, 128, 4, 10


def heading(snapshot: Snapshot) -> Html:
    keys = [("used", "in use"), ("reserved", "reserved")]
    if any(gpu.others for view in snapshot.nodes for gpu in view.info.gpus):
        keys.append(("others", "other programs"))
    legend = (tag("span", tag(f"i.key.{key}"), words) for key, words in keys if snapshot.nodes)
    return tag(".heading", tag("b", "Nodes"), tag(".legend", legend))


def overview(snapshot: Snapshot, node_filter: str) -> Html:
    """What stands above the nodes: every node's load if they are too many to show, and nodes to come."""
    parts = []
    if hidden := snapshot.more.get("nodes"):
        shown = sum(view.info.alive for view in snapshot.nodes)
        cells = (
            tag("i", style=f"--v:{load}%", title=f"{name}: {load}% reserved") for name, load in snapshot.loads
        )
        whose = (
            "a node" if len(snapshot.loads) == shown + hidden else f"one of the first {len(snapshot.loads)}"
        )
        note = (
            f"Each box is {whose}, as full as it is reserved. {shown} of {shown + hidden:,} are shown below."
        )
        parts += [tag(".loads", cells), tag(".note", note)]
    for name, status in snapshot.pools.items():
        if status:
            parts.append(tag(".note", tag("b", f"Pool {name}"), f": {status}"))
    if not snapshot.node_count:
        advice = "Waiting for a pool." if snapshot.pools else "Add one with `%cluster add`."
        parts.append(tag(".empty", sentences(f"The cluster has no nodes. {advice}")))
    elif not snapshot.nodes:
        parts.append(tag(".empty", f"No node's name contains “{node_filter}”."))
    return join(parts)


def node(view: NodeView, colours: Colours) -> Html:
    info = view.info
    name = tag("b", info.name, title=f"{info.host}, pid {info.pid}")
    if not info.alive:
        reason = view.loss_reason
        return tag(
            ".node.gone",
            tag(".nameplate", name, badge(NodeState.LOST), tag("span.dim", reason, title=reason)),
        )
    models = [gpu.name.removeprefix("NVIDIA ") for gpu in info.gpus]
    about = dotted(
        *(f"{models.count(model)} \N{MULTIPLICATION SIGN} {model}" for model in dict.fromkeys(models)),
        *(f"{key} {number(view.reserved[key])} of {number(total)}" for key, total in info.resources.items()),
        *(f"{key}={value}" for key, value in info.labels.items()),
        info.pool and f"pool {info.pool}",
    )
    state = None if info.state == NodeState.READY else badge(info.state)
    gpus = [_gpu(gpu, view, colours) for gpu in info.gpus]
    return tag(
        ".node",
        tag(".nameplate", name, state, tag("span.dim", about, title=about)),
        tag(".meters", _meters(view)),
        tag(".map", tag(".gpus", gpus) if gpus else None, _cores(view, colours), _chips(view, colours)),
    )


def _meters(view: NodeView) -> Iterator[Html]:
    def meter(label: str, figure: str, whole: str, note: str, drawn: Html) -> Html:
        rest = tag("span.dim", dotted(whole and f" of {whole}", note))
        line = tag(".line", tag("span.label", label), figure, rest)
        return tag(".meter", line, drawn, _history(tuple(view.history.get(label.lower(), ()))))

    total, held, used = view.info.cpus, view.reserved["cpus"], round(view.cpus_used, 1)
    yield meter("CPU", f"{used:.1f}", number(total), f"{number(held)} reserved", bar(total, held, used))
    total, held, used = view.info.memory, view.reserved["memory"], view.memory_used
    note = f"{show_size(held)} reserved" if held else ""
    yield meter("Memory", size(used), show_size(total), note, bar(total, held, used))
    total, used = view.store_budget, view.stored
    note = f"{size(view.spilled)} on disk" if view.spilled else ""
    yield meter("Store", size(used), show_size(total) if total else "", note, bar(total, 0, used))


@lru_cache(maxsize=32)
def _history(samples: tuple[int, ...]) -> Html:
    """The last minute, in steps of a pixel, so that an idle node's stands still."""
    heights = [20 - round(sample / 5) for sample in samples] or [20, 20]
    last = len(heights) - 1
    corners = (
        f"{x},{y}"
        for x, y in enumerate(heights)
        if x in (0, last) or not heights[x - 1] == y == heights[x + 1]
    )
    points = " ".join(corners)
    return tag(
        "svg.history",
        tag("title", "Use over the last minute"),
        tag("polygon", points=f"0,20 {points} {last},20"),
        tag("polyline", points=points),
        viewBox=f"0 0 {last} 20",
        preserveAspectRatio="none",
    )


def _share(amount: float) -> str:
    return _FRACTIONS.get(round(amount, 3)) or f"{amount:.4g}"


def _name(holding: Holding, count: int) -> str:
    return holding.name + f" \N{MULTIPLICATION SIGN}{count}" * (count > 1)


def _role(holding: Holding) -> str:
    role = holding.kind
    if holding.inside:
        role += f": {', '.join(holding.inside)}"
    elif role == "bundle":
        role = "empty bundle"
    return role if holding.mine else f"{role}, not yours"


def _paint(holding: Holding, colours: Colours) -> str:
    return colours.of(holding.name, holding.kind) + ".bundle" * (holding.kind == "bundle")


def _gpu(gpu: GpuInfo, view: NodeView, colours: Colours) -> Html:
    holders = [(holding, *holding.gpus[gpu.index]) for holding in view.holdings if gpu.index in holding.gpus]
    bands, taken = [], 0.0
    for holding, share, count in holders[:_MOST_ON_A_GPU]:
        name, whole = _name(holding, count), share == 1
        bands.append(
            tag(
                f".band.{_paint(holding, colours)}{'.whole' * whole}",
                tag("i", style=f"width:{percent(share, 1)}"),
                tag("b", name),
                tag("span", _role(holding) if whole else _share(share)),
                title=f"{name} ({_role(holding)}) holds {'all' if whole else _share(share)} of this GPU",
            )
        )
        taken += share
    # A driver keeps a little of every card, which is no other program's doing.
    others = gpu.others if gpu.others * 50 > (gpu.memory or 0) else 0
    free = "other programs" if not gpu.reserved and others * 2 > (gpu.memory or 0) else "free"
    for words, rest in (("other work", gpu.reserved - taken), (free, 1 - gpu.reserved)):
        if rest > 0.0005:
            bands.append(tag(".band.rest", tag("b", words), tag("span", _share(rest)) if rest < 1 else None))

    busy, memory = [], [tag(".dim", "simulated" if gpu.simulated else "memory not reported")]
    if gpu.utilization is not None:
        busy = [_history(tuple(view.history.get(f"gpu{gpu.index}", ()))), tag("span", f"{gpu.utilization}%")]
    if gpu.memory and gpu.used is not None:
        ours = max(0, gpu.used - gpu.others)
        memory = [bar(gpu.memory, 0, ours, others)]
        if ours or not others:
            memory.append(tag(".dim", f"{size(ours)} of {show_size(gpu.memory)}"))
        if others:
            memory.append(tag(".dim", f"others use {size(others)}"))
    top = tag(".top", tag("span.label", f"GPU {gpu.index}", title=gpu.name), busy)
    return tag(".gpu", top, tag(".bands", bands), memory, data_gpu=str(gpu.index))


def _runs(view: NodeView) -> Iterator[tuple[Holding, float, float]]:
    """Each holder's stretches of the row of CPUs. Work that floats is drawn in what is left unpinned."""
    filled: dict[int, float] = {}
    holders = [holding for holding in view.holdings if holding.cpus and not holding.lent]
    for holding in holders:
        for slot, share in holding.slots:
            yield holding, slot + filled.get(slot, 0), share
            filled[slot] = filled.get(slot, 0) + share
    gaps, at = [], 0.0
    for slot in sorted(filled):
        gaps.append((at, float(slot)))
        at = slot + filled[slot]
    gaps.append((at, view.info.cpus))
    for holding in holders:
        left = holding.cpus - sum(share for _, share in holding.slots)
        while left > 1e-6 and gaps:
            start, end = gaps.pop(0)
            if (width := min(left, end - start)) > 1e-6:
                yield holding, start, width
                left -= width
            if start + width < end - 1e-6:
                gaps.insert(0, (start + width, end))


def _cores(view: NodeView, colours: Colours) -> Html:
    runs: list[tuple[Holding, float, float]] = []
    for holding, start, width in _runs(view):
        if runs and runs[-1][0] is holding and abs(runs[-1][1] + runs[-1][2] - start) < 1e-6:
            runs[-1] = holding, runs[-1][1], runs[-1][2] + width
        else:
            runs.append((holding, start, width))
    cpus, cores = view.info.cpus, view.info.cpu_ids
    blocks = (
        tag(
            f"i.{_paint(holding, colours)}{'.floats' * (not holding.cores)}",
            style=f"left:{100 * start / cpus:.3f}%;width:{100 * width / cpus:.3f}%",
            title=f"{_name(holding, holding.count)} {_cpus(holding)}",
        )
        for holding, start, width in runs
    )
    numbered = cpus == len(cores) <= _MOST_NUMBERED
    numbers = (tag("span", str(core)) for core in cores) if numbered else None
    divided = tag(".divisions", numbers, style=f"--n:{cpus:g}") if cpus <= _MOST_DIVIDED else None
    return tag(
        ".cpus", tag("span.label", "Cores" if cpus == len(cores) else "CPUs"), tag(".cores", blocks, divided)
    )


def _cpus(holding: Holding) -> str:
    if not holding.cpus:
        return "reserves no CPU"
    amount = f"{_share(holding.cpus)} CPU{'s' * (holding.cpus > 1)}"
    if holding.lent:
        return f"waits, and lends {amount}"
    if not holding.cores:
        return f"on {amount}"
    cores = f"core{'s' * (not holding.cores.isdigit())} {holding.cores}"
    whole = all(share == 1 for _, share in holding.slots) and holding.cores.isdigit() == (holding.cpus == 1)
    return f"on {cores}" if whole else f"{amount} on {cores}"


def _chips(view: NodeView, colours: Colours) -> Html:
    """The key to the row of CPUs. It also names the work that reserves nothing."""
    holdings = [holding for holding in view.holdings if holding.cpus or not holding.gpus]
    chips = [
        tag(
            f"span.chip.{_paint(holding, colours)}",
            tag("i.swatch"),
            tag("b", _name(holding, holding.count)),
            tag("span.dim", dotted(_cpus(holding), None if holding.mine else "not yours")),
            title=f"{holding.name} ({_role(holding)})",
        )
        for holding in holdings[:_MOST_CHIPS]
    ]
    if more := view.more_holdings + len(holdings[_MOST_CHIPS:]):
        chips.append(tag("span.dim", f"and {plural(more, 'other name')}"))
    return tag(".chips", chips or tag("span.dim", "No CPU is reserved."))
