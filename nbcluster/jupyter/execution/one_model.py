"""Which results of a `--ranks` cell are one model, of which the notebook needs only the first rank's copy.

It is one model if `DistributedDataParallel` wrapped it, and its parameters are the same in every rank.
Whatever holds it must then be the first rank's too. Otherwise, in the next cell, the other ranks'
optimizers would step copies that are no longer the model.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from nbcluster.cells.inputs import quoted
from nbcluster.cells.messages import Outcome, is_variable
from nbcluster.cells.stand_ins import Gathered
from nbcluster.jupyter.execution.layouts import Key


@dataclass
class OneModel:
    single: set[str] = field(default_factory=set)
    """The names that get the first rank's value: the models, and the inputs that hold them."""
    repeated: set[str] = field(default_factory=set)
    """The names that are a `Gathered`, with the first rank's value for every rank."""
    warnings: list[str] = field(default_factory=list)

    @property
    def names(self) -> set[str]:
        return self.single | self.repeated

    def updates(self, first: dict[str, Any], keys: Collection[Key]) -> dict[str, Any]:
        """`first` has what the first rank assigned."""
        found = {name: first[name] for name in self.single & first.keys()}
        return found | {
            name: Gathered(dict.fromkeys(keys, first[name])) for name in self.repeated & first.keys()
        }


def find(outcomes: list[Outcome], gathered: set[str], last_value: str) -> OneModel:
    """`outcomes` has every rank's, in order. `gathered` has the names that were a `Gathered` already."""
    first = outcomes[0].in_step
    models = {
        name
        for name, digest in first.models.items()
        if all(each.in_step.models.get(name) == digest for each in outcomes)
        if name not in gathered
    }
    if not models:
        return OneModel()
    results = [result for each in outcomes for result in each.results]
    inputs = {name for result in results for name in result.in_place} - gathered
    groups = [set(filter(is_variable, result.about)) for result in results]
    alike = {name for name, followed in first.followers.items() if models.issuperset(followed)}
    harmless = {*models, *alike, *inputs, *first.trainers, last_value}
    found = OneModel(single=set(models))
    for group in groups:
        if (held := group & models) and (holders := group - harmless):
            found.single -= held
            if named := sorted(held - {last_value}):
                found.warnings.append(
                    f"{quoted(named)} is a Gathered, as it shares objects with {quoted(sorted(holders))}, of "
                    f"which each rank has its own. `{named[0]}[0]` is the trained model."
                )
    followers = {name for name in alike if found.single.issuperset(first.followers[name])}
    moved = {name for group in groups if group & found.single for name in group & inputs}
    if others := sorted(moved - found.single - followers):
        found.warnings.append(f"The notebook has rank 0's {quoted(others)}, along with its model.")
    found.single |= moved | (followers & inputs)
    found.repeated = followers - found.single
    return found
