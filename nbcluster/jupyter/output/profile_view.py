"""What `--profile` shows under a cell, as HTML and as text."""

import html
from dataclasses import dataclass
from typing import NamedTuple

from nbcluster.cells.profile import Call, Profile
from nbcluster.jupyter.output import flame_graph
from nbcluster.protocol.amounts import listed, plural, show_duration, show_size

_MOST_VARIABLES = 5
_SMALLEST_VARIABLE = 10_000
_MOST_COPIES = 8
_LEAST_SHARE = 0.003
_COLOURS = {"sending": "#c5e1a5", "loading": "#a5d8d0", "running": "#ffcc80", "returning": "#d7c0ea"}
_TOO_SHORT = "The code ended too soon to be sampled."


class Variable(NamedTuple):
    names: list[str]
    """Those that share objects, and so travel together."""
    size: int
    how: str
    is_at_least: bool = False


@dataclass
class Report:
    steps: dict[str, float]
    """The seconds of each, in order."""
    variables: list[Variable]
    copies: dict[str, Profile]
    """By label, which is empty for a cell that ran once."""
    slowest: str
    """The copy whose steps and variables these are."""
    lost: list[str]
    """The copies that sent no profile."""
    name_of_cell: flame_graph.NameOfCell


def as_text(report: Report) -> str:
    steps = ", ".join(f"{step} {show_duration(seconds)}" for step, seconds in report.steps.items())
    lines = [f"{_heading(report)}: {steps}", *_facts(report)]
    if report.copies:
        graph = flame_graph.as_text(_mean_calls(report), report.name_of_cell)
        lines += [f"{_graph_title(report)}:", *graph] if graph else [_TOO_SHORT]
    return "\n".join([*lines, *(_summary(*each) for each in _listed_copies(report)), *_left_out(report)])


def as_html(report: Report) -> str:
    total = sum(report.steps.values()) or 1.0
    bars, legend = [], []
    for step, seconds in report.steps.items():
        colour, text = _COLOURS.get(step, flame_graph.NEUTRAL), f"{step} {show_duration(seconds)}"
        share = seconds / total
        bars.append(flame_graph.bar(step if share > 0.1 else "", text, colour, share))
        legend.append(f'<span style="white-space:nowrap"><span style="color:{colour}">■</span> {text}</span>')
    parts = [f"<div><b>{html.escape(_heading(report))}</b> &ensp;{' &ensp;'.join(legend)}</div>"]
    parts += [flame_graph.row("".join(bars)), *map(_paragraph, _facts(report))]
    if report.copies:
        parts.append(f'<div style="margin-top:8px"><b>{html.escape(_graph_title(report))}</b></div>')
        parts.append(_graph(_mean_calls(report), report))
    for label, profile in _listed_copies(report):
        summary = f"<summary>{html.escape(_summary(label, profile))}</summary>"
        parts.append(f"<details>{summary}{_graph(profile.calls, report)}</details>")
    parts += map(_paragraph, _left_out(report))
    # The first class keeps MathJax from reading `$` in users' code.
    return (
        f'<div class="tex2jax_ignore nbc-profile" style="width:100%;line-height:22px">{"".join(parts)}</div>'
    )


def _paragraph(text: str) -> str:
    return f"<div>{html.escape(text)}</div>"


def _graph(calls: Call, report: Report) -> str:
    return flame_graph.as_html(calls, report.name_of_cell) if calls.callees else _paragraph(_TOO_SHORT)


def _heading(report: Report) -> str:
    whose = f" (slowest: {report.slowest})" if len(report.copies) > 1 else ""
    return f"Took {show_duration(sum(report.steps.values()))}{whose}"


def _graph_title(report: Report) -> str:
    mean = f", as the mean of {len(report.copies):,} copies" if len(report.copies) > 1 else ""
    return f"Where the code spent its time{mean}"


def _facts(report: Report) -> list[str]:
    facts = []
    variables = [each for each in report.variables if each.size >= _SMALLEST_VARIABLE]
    if largest := sorted(variables, key=lambda each: -each.size)[:_MOST_VARIABLES]:
        facts.append(f"Largest variables: {'; '.join(map(_describe, largest))}")
    if report.copies:
        usage = _usage(list(report.copies.values()))
        facts.append(
            f"The most in any copy: {usage}" if len(report.copies) > 1 else usage[0].upper() + usage[1:]
        )
    if report.lost:
        which = listed(report.lost) if any(report.lost) else "this cell"
        facts.append(f"There are no samples of {which}, as its process sent no result.")
    return facts


def _describe(variable: Variable) -> str:
    size = f"{'over ' if variable.is_at_least else ''}{show_size(variable.size)}"
    return f"{listed(variable.names, most=4)} ({size}, {variable.how})"


def _usage(profiles: list[Profile]) -> str:
    parts = [f"peak memory {show_size(max(each.peaks.memory for each in profiles))}"]
    tensors = max(each.peaks.tensors or 0 for each in profiles)
    held = max(each.peaks.gpu_memory or 0 for each in profiles)
    if held and tensors:
        parts.append(f"peak GPU memory {show_size(held)} ({show_size(tensors)} in torch tensors)")
    elif held or tensors:
        parts.append(f"peak GPU memory {show_size(held or tensors)}{' in torch tensors' if tensors else ''}")
    if cores := [each.cpu_seconds / each.running for each in profiles if each.calls.callees]:
        parts.append(f"{max(cores):.1f} cores busy")
    return ", ".join(parts)


def _mean_calls(report: Report) -> Call:
    mean = Call()
    for profile in report.copies.values():
        mean.add(profile.calls, 1 / len(report.copies))
    mean.drop_shorter_than(mean.seconds * _LEAST_SHARE)
    return mean


def _listed_copies(report: Report) -> list[tuple[str, Profile]]:
    """The slowest, in their own order."""
    if len(report.copies) < 2:
        return []
    slowest = sorted(report.copies, key=lambda label: -report.copies[label].running)[:_MOST_COPIES]
    return [(label, profile) for label, profile in report.copies.items() if label in slowest]


def _summary(label: str, profile: Profile) -> str:
    return f"{label}: ran {show_duration(profile.running)}, {_usage([profile])}"


def _left_out(report: Report) -> list[str]:
    count = len(report.copies) - _MOST_COPIES
    return [f"Not listed: {plural(count, 'faster run')}."] if count > 0 else []
