"""Runs' curves as SVG: a chart for each metric, with a line for each run."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby

from nbcluster.client import curves
from nbcluster.client.curves import Point, Run
from nbcluster.jupyter.panel.markup import Html, join, tag
from nbcluster.protocol.amounts import plural

_MOST_CHARTS, _MOST_LINES, _COLOURS = 6, 48, 8
_POINTS_A_CHART = 2400
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 150, 46, 8, 8, 18

Lines = dict[Run, list[Point]]


def _by_metric(runs: list[Run]) -> dict[str, Lines]:
    """Of the latest runs."""
    found: dict[str, Lines] = {}
    with curves.runs.lock:
        for run in runs[-_MOST_LINES:]:
            for metric, curve in run.curves.items():
                found.setdefault(metric, {})[run] = curve.points()
    return found


def as_text(runs: list[Run]) -> str:
    """The last value of each curve that has a place in a legend."""
    latest: dict[str, list[str]] = {}
    with curves.runs.lock:
        for run in runs[-_MOST_LINES:]:
            for metric, curve in run.curves.items():
                latest.setdefault(metric, []).append(f"{run.name} {curve.last_value:.4g}")
    return "\n".join(f"{metric}: {', '.join(texts[-_COLOURS:])}" for metric, texts in latest.items())


def charts(runs: list[Run]) -> Html:
    """The metrics of the latest runs come first."""
    metrics = sorted(_by_metric(runs).items(), key=lambda each: -max(run.number for run in each[1]))
    left_out = [
        plural(count, noun)
        for count, noun in ((len(runs) - _MOST_LINES, "earlier run"), (len(metrics) - _MOST_CHARTS, "metric"))
        if count > 0
    ]
    note = tag(".dim", f"Not shown: {' and '.join(left_out)}. nbc.metrics() has them.") if left_out else None
    return join([tag(".charts", (_chart(*each) for each in sorted(metrics[:_MOST_CHARTS]))), note])


def _colours(lines: Lines) -> dict[Run, str]:
    """The latest runs have a colour, which each keeps, and a place in the legend."""
    numbers: dict[Run, int] = {}
    for run in list(lines)[-_COLOURS:]:
        wanted = (each % _COLOURS for each in range(run.number, run.number + _COLOURS))
        numbers[run] = next(each for each in wanted if each not in numbers.values())
    return {run: f"c{number}" for run, number in numbers.items()}


def _chart(metric: str, lines: Lines) -> Html:
    steps = [point[1] for points in lines.values() for point in (points[0], points[-1])]
    values = [point[3] for points in lines.values() for point in points if math.isfinite(point[3])] or [0.0]
    first, last, low, high = min(steps), max(steps), min(values), max(values)
    is_log = low > 0 and high > 100 * low
    x = _scale(first, last, _LEFT, _WIDTH - _RIGHT, float)
    y = _scale(low, high, _HEIGHT - _BOTTOM, _TOP, math.log if is_log else float)
    middle = math.sqrt(low) * math.sqrt(high) if is_log else low / 2 + high / 2
    drawn: list[Html] = []
    for value in dict.fromkeys((low, middle, high)):
        drawn.append(tag("path.grid", d=f"M{_LEFT} {y(value):.1f}H{_WIDTH - _RIGHT}"))
        drawn.append(_label(f"{value:.3g}", _LEFT - 5, y(value) + 3, "end"))
    for step, anchor in {last: "end", first: "start"}.items():
        drawn.append(_label(f"{step:,.10g}", x(step), _HEIGHT - 4, anchor))
    colours = _colours(lines)
    for run, points in lines.items():
        path = "".join(_strokes(_thinned(points, min(300, _POINTS_A_CHART // len(lines))), x, y))
        drawn.append(tag(f"path.line.{colours.get(run, 'earlier')}", tag("title", run.name), d=path))
    legend = (
        tag(f".run.{colour}", tag("i"), tag("span", run.name, title=run.name), f"{lines[run][-1][3]:.4g}")
        for run, colour in colours.items()
    )
    return tag(
        ".chart",
        tag("b", metric),
        tag("span.dim", " (log scale)" * is_log),
        tag("svg", drawn, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{metric} by step"),
        tag(".runs", legend),
    )


def _label(text: str, x: float, y: float, anchor: str) -> Html:
    return tag("text", text, x=f"{x:.1f}", y=f"{y:.1f}", text_anchor=anchor)


def _scale(
    low: float, high: float, start: float, end: float, bend: Callable[[float], float]
) -> Callable[[float], float]:
    origin, span = bend(low) / 2, bend(high) / 2 - bend(low) / 2  # Halves, as the whole may overflow.
    return lambda value: start + (end - start) * ((bend(value) / 2 - origin) / span if span else 0.5)


def _thinned(points: list[Point], most: int) -> list[Point]:
    """The lowest and the highest of each stretch, so that a spike stays in sight."""
    width = math.ceil(2 * len(points) / most)
    if width <= 2:
        return points
    stretches = (points[start : start + width] for start in range(0, len(points), width))
    kept = [pick(stretch, key=lambda point: point[3]) for stretch in stretches for pick in (min, max)]
    return sorted({point[0]: point for point in (points[0], *kept, points[-1])}.values())


def _strokes(points: list[Point], x: Callable[[float], float], y: Callable[[float], float]) -> Iterator[str]:
    """A value that is not finite leaves a gap, and each stretch ends in a dot."""
    for is_finite, stretch in groupby(points, key=lambda point: math.isfinite(point[3])):
        if is_finite:
            places = [f"{x(step):.1f} {y(value):.1f}" for _, step, _, value in stretch]
            yield "M" + "L".join(places) + "m-1.5 0a1.5 1.5 0 1 0 3 0a1.5 1.5 0 1 0-3 0"
