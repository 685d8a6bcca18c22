"""A run's figures as Markdown, as a plot, and in their places in docs/performance.md."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.cells import LOCAL
from benchmarks.table import ROWS, SYSTEMS, US, verdict
from benchmarks.variables import STEPS

DOCS = Path(__file__).parents[1] / "docs"
_HOLDS = {True: "yes", False: "**no**", None: ""}
_COLOURS = {US: "#0072b2", "ray": "#e69f00", "dask": "#009e73", "ipyparallel": "#999999"}


def _number(figure):
    return f"{float(f'{figure:.3g}'):,g}"


def _markdown(*lines):
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = (lines[0], ["-" * width for width in widths], *lines[1:])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def table(medians):
    systems = [system for system in SYSTEMS if any(system in figures for figures in medians.values())]
    lines = [["Work", "Unit", *map(SYSTEMS.get, systems), "Target", "Lead", "Holds"]]
    losses = []
    for key, figures in medians.items():
        row = ROWS[key]
        target, lead, holds = verdict(row, figures)
        shown = [_number(figures[system]) if system in figures else "" for system in systems]
        lines.append([row.title, row.unit, *shown, target, lead, _HOLDS[holds]])
        losses += [
            f"- {row.title}: {SYSTEMS[peer]}, {_number(figure)} against {_number(figures[US])} {row.unit}."
            for peer, figure in figures.items()
            if US in figures and peer not in (US, LOCAL) and row.advantage(figures[US], figure) < 1
        ]
    if US not in systems or len(systems) == 1:
        return _markdown(*lines)
    summary = "\n".join(["Where a peer wins:\n", *losses]) if losses else "No peer wins a row."
    return f"{_markdown(*lines)}\n\n{summary}"


def costs(rows):
    lines = [["Value", "Cell", "Unit, ms", *(title for title, _ in STEPS.values())]]
    lines.append(["Target, at most", "", "", *(f"{most:g}" for _, most in STEPS.values())])
    for title, place, seconds in rows:
        ratios = ((seconds[step] / seconds["unit"], most) for step, (_, most) in STEPS.items())
        shown = (f"{ratio:.2f}" if ratio <= most else f"**{ratio:.2f}**" for ratio, most in ratios)
        lines.append([title, place, _number(1000 * seconds["unit"]), *shown])
    return _markdown(*lines)


def findings(found):
    lines = ([each.what, each.figure, each.target, _HOLDS[each.holds]] for each in found)
    return _markdown(["Measurement", "Result", "Target", "Holds"], *lines)


def machine(packages=()):
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    cores = f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()})"
    kind = "a virtual machine" if " hypervisor" in cpuinfo else "a machine"
    software = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in packages)]
    memory = f"{psutil.virtual_memory().total / 1e9:.0f} GB"
    return f"Measured on {cores} of {kind} with {memory}, under Linux, with {', '.join(software)}."


def write(part, text):
    """Replace what stands between `<!-- part -->` and `<!-- /part -->`."""
    page = DOCS / "performance.md"
    before, start, rest = page.read_text().partition(f"<!-- {part} -->\n")
    _, end, after = rest.partition(f"<!-- /{part} -->\n")
    if not end:
        raise ValueError(f"{page} has no place marked for {part}.")
    page.write_text(f"{before}{start}{text}\n{end}{after}")


def plot(medians):
    from matplotlib.figure import Figure

    picture = Figure(figsize=(10, 7), dpi=100, layout="constrained")
    for number, (key, figures) in enumerate(medians.items(), 1):
        row, axes = ROWS[key], picture.add_subplot(4, 3, number)
        names = [SYSTEMS.get(name, "A local cell") for name in figures]
        bars = axes.barh(names, figures.values(), color=[_COLOURS.get(name, "#cccccc") for name in figures])
        axes.bar_label(bars, map(_number, figures.values()), padding=3, fontsize=9)
        better = "more" if row.unit.endswith("/s") else "less"
        axes.set_title(f"{row.title}\n{row.unit}, {better} is better", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.25 * max(figures.values())), ylim=(len(SYSTEMS) - 0.5, -0.5))
        axes.tick_params(left=False, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    (DOCS / "images").mkdir(exist_ok=True)
    picture.savefig(DOCS / "images" / "speed.png")
