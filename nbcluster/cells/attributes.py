"""The names that completion offers for a value which stays in the cluster.

`dir` is not used, as it can run any code. scikit-learn's computes every property.
"""

from itertools import chain, islice
from typing import Any

from nbcluster.cells.objects.kinds import Kind, is_notebook_class, kind_of_type
from nbcluster.values.introspection import (
    attributes,
    bases_in_order,
    cached_by_class,
    derives_from,
    full_name,
    own_attributes,
)

_MOST_OF_ITS_OWN = 1_000
_TABLES_OF_A_TORCH_MODULE = ("_modules", "_parameters", "_buffers")


@cached_by_class
def may_need_a_package(cls: type) -> bool:
    """Whether the notebook might fail to load an instance, which would then stay in the cluster."""
    is_common = full_name(cls).startswith(("builtins.", "numpy.")) or kind_of_type(cls) is Kind.CONSTANT
    return not (is_common or is_notebook_class(cls))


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
