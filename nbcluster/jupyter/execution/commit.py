"""Putting a cell's loaded results in place. The caller makes this one step, with no interrupt inside."""

from dataclasses import dataclass, field
from typing import Any

from nbcluster.jupyter.execution import gathering, one_model
from nbcluster.jupyter.execution.arrival import Arrival, workspace_event_without_results
from nbcluster.jupyter.execution.layouts import Key
from nbcluster.jupyter.execution.planning import Plan
from nbcluster.jupyter.variables import events as e
from nbcluster.jupyter.variables.namespace import Variables
from nbcluster.jupyter.variables.versions import Cell, Version


@dataclass
class Committed:
    updates: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def commit(
    variables: Variables, cell: Cell, plans: dict[Key, Plan], arrivals: dict[Key, Arrival], failed: bool
) -> Committed:
    """`arrivals` lacks the copies that gave no outcome."""
    done, runs_once = Committed(), None in plans
    before = {} if runs_once else variables.view(cell)
    own, one = gathering.separate(before, plans), _one_model(plans, arrivals, before)
    if not runs_once:
        done.warnings = gathering.disagreements(arrivals.values(), own, one.names, variables.namespace)
        done.warnings += one.warnings
    drifted = {key: arrival.edited_meanwhile() for key, arrival in arrivals.items()}
    rebound: dict[Key, dict[str, Any]] = {key: {} for key in arrivals}
    successors: dict[Version, Any] = {}
    for number, (key, arrival) in enumerate(arrivals.items()):
        # Of an input that all copies had, the notebook takes the first one's changes.
        for changed in arrival.changes:
            if number == 0 or not own.isdisjoint(arrival.plan.inputs[changed].bundle.values):
                rebound[key] |= arrival.write_back(changed)
            else:
                drifted[key].add(changed)
        taken = own | one.names if number == 0 else own - one.names
        theirs = {version for name, version in arrival.plan.versions.items() if runs_once or name in taken}
        successors |= {old: new for old, new in arrival.successors().items() if old in theirs}
        done.warnings += arrival.warnings
    if runs_once:
        done.updates = rebound[None] | arrivals[None].assigned if arrivals else {}
    else:
        _gather(done, arrivals, rebound, before, own)
        if arrivals:
            done.updates |= one.updates(next(iter(arrivals.values())).assigned, plans)
    try:
        for key, plan in plans.items():
            _note_copies(variables, plan, arrivals.get(key), drifted.get(key, set()), rebound.get(key, {}))
    finally:
        variables.handle(e.CellEnded(cell, done.updates, successors, failed))
    return done


def _one_model(
    plans: dict[Key, Plan], arrivals: dict[Key, Arrival], before: dict[str, Any]
) -> one_model.OneModel:
    if 0 not in plans or len(arrivals) < len(plans):
        return one_model.OneModel()
    outcomes = [each.outcome for each in arrivals.values()]
    return one_model.find(outcomes, gathering.entrywise(before, plans), plans[0].request.result_name)


def _gather(
    done: Committed,
    arrivals: dict[Key, Arrival],
    rebound: dict[Key, dict[str, Any]],
    before: dict[str, Any],
    own: set[str],
) -> None:
    assigned = {}
    for key, arrival in arrivals.items():
        assigned[key] = {
            name: value for name, value in rebound[key].items() if name in own
        } | arrival.assigned
        done.updates |= {name: value for name, value in rebound[key].items() if name not in own}
    gathered, warnings = gathering.gather(assigned, before | done.updates)
    done.updates |= gathered
    done.warnings += warnings


def _note_copies(
    variables: Variables, plan: Plan, arrival: Arrival | None, drifted: set[str], rebound: dict[str, Any]
) -> None:
    if plan.process and arrival:
        variables.handle(arrival.workspace_event(drifted, rebound))
    elif plan.process:
        variables.handle(workspace_event_without_results(plan))
    if arrival:
        copies = (plan.inputs[key].copy for key in arrival.changes)
        if outdated := [copy for copy in copies if copy and copy.payload]:
            variables.handle(e.CopiesOutdated(outdated))
