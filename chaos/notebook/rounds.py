"""What the storm asks of its notebook: to act during a round, and to account for it afterwards."""

import random
import time
from pathlib import Path

import nbcluster as nbc
from chaos.notebook.ledger import PATIENCE, audit_refs, backlog
from chaos.notebook.streams import actor_stream, audit_streams, dropped_stream, task_stream
from chaos.notebook.work import (
    actor_calls,
    actors,
    burst,
    chain,
    executed,
    file_task,
    group_round,
    large_chain,
    large_values,
    mapped,
    mapped_lazily,
    nested,
    slow_tasks,
    tasks_that_run_once,
)

ACTS = (
    *(burst, slow_tasks, tasks_that_run_once, chain, large_values, large_chain, large_chain, nested),
    *(actor_calls, actor_calls, group_round, mapped, mapped_lazily, executed, file_task),
    *(task_stream, task_stream, actor_stream, dropped_stream),
)
MOST_UNFINISHED = 400


def act(seed):
    dice = random.Random(seed)
    while backlog() > MOST_UNFINISHED:
        time.sleep(0.05)
    dice.choice(ACTS)(dice)


def audit(was_given_up=False):
    audit_streams(was_given_up)
    audit_refs(was_given_up)
    actors.clear()
    for path in Path().glob("*.in"):
        path.unlink()
        path.with_suffix(".out").unlink(missing_ok=True)


def claim_everything():
    """Whatever only garbage or the last traceback holds must make way for this."""
    whole = [{"cpus": it.cpus, "gpus": len(it.gpus), **it.resources} for it in nbc.nodes() if it.alive]
    group = nbc.placement_group(whole, strategy="strict_spread")
    group.wait(PATIENCE)
    group.remove()


def leftovers():
    resources = nbc.resources()
    work = [row for row in nbc.tasks() if row.state in ("waiting", "running")]
    work += [row for row in nbc.actors() if row.state != "dead"]
    work += [row for row in nbc.groups() if row.state != "removed"]
    work += [row for row in nbc.workers() if row.state == "busy"]
    return [*map(str, work), *[str(resources)] * (resources.free != resources.total)]
