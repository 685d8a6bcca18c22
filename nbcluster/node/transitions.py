"""Checking a change of state against the table of changes that are allowed."""

from collections.abc import Mapping, Set
from enum import Enum
from typing import TypeVar

State = TypeVar("State", bound=Enum)


class IllegalTransition(AssertionError):
    """A fault in nbcluster itself. Nothing that a user or a peer does should cause it."""


def checked_transition(table: Mapping[State, Set[State]], old: State, new: State) -> State:
    """Return `new`, if the table lets `old` change to it."""
    if new not in table[old]:
        raise IllegalTransition(f"{old} cannot change to {new}")
    return new
