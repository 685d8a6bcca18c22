"""A trial, its study and its storage as a worker has them: each passes its calls on to the real one."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import optuna
from optuna.storages import BaseStorage

from nbcluster.api import reports, session
from nbcluster.client.reporting import reporter
from nbcluster.client.services import Service


class Description(NamedTuple):
    trial_id: int
    number: int
    study_name: str
    study_id: int
    directions: list[Any]


def describe(trial: Any) -> Description:
    study = trial.study
    return Description(trial._trial_id, trial.number, study.study_name, study._study_id, study.directions)


def answer(trial: Any, whose: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = getattr({"trial": trial, "study": trial.study, "storage": trial.storage}[whose], name)
    return copy.deepcopy(found(*args, **kwargs) if inspect.ismethod(found) else found)


def _passing_on(whose: str, name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: self._service(whose, name, args, kwargs)


def _public_members(cls: type, whose: str) -> dict[str, Any]:
    return {
        name: property(_passing_on(whose, name)) if isinstance(member, property) else _passing_on(whose, name)
        for name, member in inspect.getmembers(cls)
        if not name.startswith("_")
    }


_PassingStorage: Any = type("_PassingStorage", (BaseStorage,), _public_members(BaseStorage, "storage"))
_PassingTrial: Any = type("_PassingTrial", (optuna.Trial,), _public_members(optuna.Trial, "trial"))


class Storage(_PassingStorage):  # type: ignore[misc]
    def __init__(self, service: Service) -> None:
        self._service = service


class Study(optuna.Study):  # type: ignore[misc]
    """Optuna's own, on the user's storage. Its sampler and its pruner are copies."""

    def __init__(self, service: Service, about: Description) -> None:
        """Optuna's constructor would ask the storage for what is known already."""
        self._service = service
        self.__setstate__(
            {
                "study_name": about.study_name,
                "_study_id": about.study_id,
                "_directions": about.directions,
                "_storage": Storage(service),
                "_stop_flag": False,
            }
        )

    stop = _passing_on("study", "stop")
    sampler = property(_passing_on("study", "sampler"))
    pruner = property(_passing_on("study", "pruner"))


class Trial(_PassingTrial):  # type: ignore[misc]
    def __init__(self, service: Service, about: Description) -> None:
        self._service, self._trial_id, self._number = service, about.trial_id, about.number
        self.study = Study(service, about)
        self.storage = self.study._storage

    @property
    def number(self) -> int:
        return self._number

    def report(self, value: float, step: int) -> None:
        """As a plain number, which spares the caller a tensor and its library."""
        value = value.item() if hasattr(value, "item") else value
        super().report(value, step)
        reports.report(step=int(step), value=float(value))


def run(objective: Callable[[Any], Any], service: Service, about: Description) -> Any:
    """A pruned trial has not failed, so that exception is a result."""
    reporter.name(session.client().frontend.reporter(), f"trial {about.number}")
    try:
        return objective(Trial(service, about))
    except optuna.TrialPruned as pruned:
        return pruned
