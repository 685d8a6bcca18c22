"""The tables of transitions are whole, are the only way to change a state, and match the documentation."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbcluster
from nbcluster.protocol.states import ActorState, GroupState, IllegalTransition, Status
from nbcluster.scheduler.state import transitions
from nbcluster.scheduler.state.transitions import ENDED, TABLES, TASK_TRANSITIONS, TaskState, transition

PACKAGE = Path(nbcluster.__file__).parent


def uses_of_state(path):
    """Each `something.state` in a file."""
    nodes = ast.walk(ast.parse(path.read_text()))
    return [node for node in nodes if isinstance(node, ast.Attribute) and node.attr == "state"]


@pytest.mark.parametrize("states", TABLES, ids=lambda states: states.__name__)
def test_a_transition_is_made_if_its_table_has_it_and_refused_if_not(states):
    for old in states:
        for new in states:
            record = SimpleNamespace(state=old)
            if new in TABLES[states][old]:
                transition(record, new)
                assert record.state is new
            else:
                with pytest.raises(IllegalTransition, match=f"{old.name} cannot change to .*{new.name}"):
                    transition(record, new)
                assert record.state is old


def test_the_ended_states_are_those_that_nothing_follows():
    assert {state for state, following in TASK_TRANSITIONS.items() if not following} == ENDED


def test_why_has_a_status_for_every_state_that_it_passes_on():
    assert {state.value for state in (*ActorState, *GroupState, *ENDED)} <= {
        status.value for status in Status
    }


def test_only_transition_assigns_a_state():
    assigners = {
        path
        for path in (PACKAGE / "scheduler").rglob("*.py")
        for use in uses_of_state(path)
        # `self.state` is the whole SchedulerState, not the state of a record.
        if isinstance(use.ctx, ast.Store) and ast.unparse(use) != "self.state"
    }
    assert assigners == {Path(transitions.__file__)}


def test_the_head_does_not_reach_into_the_schedulers_state():
    uses = [ast.unparse(use) for path in (PACKAGE / "head").rglob("*.py") for use in uses_of_state(path)]
    assert uses and set(uses) <= {"self.state", "core.state"}  # These are the head's own.


def test_the_documented_states_of_a_task_are_those_of_the_table():
    page = (Path(__file__).parents[3] / "docs" / "architecture.md").read_text()
    section = page.partition("## The states of a task")[2].partition("\n## ")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| `")]

    def states_in(cell):
        return [TaskState[name] for name in re.findall(r"`([A-Z_]+)`", cell)]

    assert {states_in(row[0])[0]: set(states_in(row[-1])) for row in rows} == TASK_TRANSITIONS
