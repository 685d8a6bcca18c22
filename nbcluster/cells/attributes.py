"""The names that completion offers for a value which stays in the cluster.

`dir` is not used, as it can run any code. scikit-learn's computes every property.
"""

from collections.abc import Collection
from itertools import chain, islice
from typing import Any

from nbcluster.cells.messages import Result
from nbcluster.cells.objects.kinds import Kind, kind_of_type
from nbcluster.values.introspection import (
    attributes,
    bases_in_order,
    derives_from,
    module_name,
    own_attributes,
)

_MOST_OF_ITS_OWN = 1_000
_TABLES_OF_A_TORCH_MODULE = ("_modules", "_parameters", "_buffers")


def add_to(results: list[Result], values: dict[str, Any], notebooks_modules: Collection[str]) -> None:
    """A result also stays if the notebook fails to load it, which it may for want of a package."""
    for result in results:
        for name in result.about.keys() & values.keys():
            if result.stays or module_name(type(values[name])) not in notebooks_modules:
                result.attributes[name] = public_names(values[name])


def public_names(value: Any) -> list[str]:
    cls = type(value)
    of_classes = chain.from_iterable(map(own_attributes, bases_in_order(cls)))
    names = chain(of_classes, islice(_own_names(value), _MOST_OF_ITS_OWN))
    return sorted({name for name in names if type(name) is str and name[:1] != "_" and name.isidentifier()})


def _own_names(value: Any) -> list[Any]:
    try:
        own = attributes(value)
        names = list(own)
        if derives_from(type(value), "torch.nn.modules.module.Module"):
            names += chain.from_iterable(own[table] for table in _TABLES_OF_A_TORCH_MODULE)
        elif kind_of_type(type(value)) is Kind.TABLE and value.ndim == 2:
            names += list(value.columns[:_MOST_OF_ITS_OWN])
    except Exception:  # Such as a proxy whose object has gone. No cell may fail for completion's sake.
        return []
    return names
