"""The cluster's recent work as a file in Chrome's trace event format, which Perfetto opens."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from nbcluster.protocol.views import Attempt, Trace


class _Slice(NamedTuple):
    """Times are in microseconds, on the head's clock."""

    start: int
    end: int
    attempt: Attempt


def write(trace: Trace, path: str) -> None:
    content = {"traceEvents": list(_events(trace)), "displayTimeUnit": "ms"}
    with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
        json.dump(content, file)


def _events(trace: Trace) -> Iterator[dict[str, Any]]:
    """A node is drawn as a process, and a worker as a thread. Real pids repeat between machines."""
    workers: defaultdict[tuple[str, int], list[Attempt]] = defaultdict(list)
    for attempt in trace.attempts:
        workers[attempt.node, attempt.pid].append(attempt)
    lanes = {worker: _lanes(workers[worker]) for worker in sorted(workers)}
    zero = min((lane[-1].start for each in lanes.values() for lane in each), default=0)
    ids = count(1)
    nodes = {node: next(ids) for node in dict.fromkeys(node for node, _ in lanes)}
    for node, number in nodes.items():
        yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": f"node {node}"}}
    for (node, pid), worker_lanes in lanes.items():
        for lane in worker_lanes:
            track = {"pid": nodes[node], "tid": next(ids)}
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": f"worker (pid {pid})"}}
            for each in reversed(lane):
                yield {
                    "ph": "X",
                    **track,
                    "ts": each.start - zero,
                    "dur": each.end - each.start,
                    **_about(each),
                }


def _lanes(attempts: list[Attempt]) -> list[list[_Slice]]:
    """One worker's work, latest first, in lanes without the overlaps that Perfetto would refuse.

    The head hears of short tasks in batches, so each must have ended by the time that the next began. Only
    the calls of an actor with `concurrency` really overlap, and those take more lanes.
    """
    lanes: list[list[_Slice]] = [[]]
    for attempt in reversed(attempts):
        end = round(attempt.end * 1e6)
        lane = lanes[0]
        if attempt.overlaps:
            lane = next((each for each in lanes if not each or each[-1].start >= end), [])
            if not lane and lanes[0]:
                lanes.append(lane)
        elif lane:
            end = min(end, lane[-1].start)
        lane.append(_Slice(end - max(1, round(attempt.seconds * 1e6)), end, attempt))
    return lanes


def _about(drawn: _Slice) -> dict[str, Any]:
    attempt = drawn.attempt
    facts = {
        "id": attempt.id,
        "state": attempt.state,
        "origin": attempt.origin,
        "attempt": attempt.number,
        "gpu_ids": attempt.gpu_ids,
        "waited_ms": round(max(0.0, drawn.start / 1e3 - attempt.submitted * 1e3), 3),
    }
    return {"name": attempt.name, "cat": attempt.kind, "args": facts}
