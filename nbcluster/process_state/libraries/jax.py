"""`jax.config`, and the pytrees that the notebook has registered. Nothing here starts a backend."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from operator import attrgetter
from typing import Any

from nbcluster._imports import when_imported
from nbcluster.process_state.entry import REMOVED, Entry
from nbcluster.process_state.libraries.registrations import Registration, Registrations

_OPTIONS = """
    enable_x64 explicit_x64_dtypes default_matmul_precision numpy_dtype_promotion numpy_rank_promotion
    default_prng_impl threefry_partitionable legacy_prng_key enable_custom_prng random_seed_offset
    high_dynamic_range_gumbel softmax_custom_jvp disable_jit disable_most_optimizations optimization_level
    debug_nans debug_infs debug_key_reuse enable_checks check_tracer_leaks traceback_filtering
    log_compiles explain_cache_misses use_shardy_partitioner
    transfer_guard_host_to_device transfer_guard_device_to_device transfer_guard_device_to_host
"""
"""Those that decide results or checks. Most others describe the machine, or the version of JAX."""
_value = attrgetter("value")
_keyed: dict[type, Any] = {}


@cache
def _holders() -> dict[str, Any]:
    """Private, since `config.values` reads every option."""
    holders = sys.modules["jax"].config._value_holders
    return {name: holders[name] for each in _OPTIONS.split() if (name := f"jax_{each}") in holders}


def _set(name: str, value: Any) -> None:
    if value is not REMOVED and name in _holders():
        sys.modules["jax"].config.update(name, value)


def _table() -> dict[type, Any]:
    """JAX has no public list of its pytrees."""
    table: dict[type, Any] = sys.modules["jax._src.tree_util"]._registry
    return table


class _Listener:
    """It joins JAX's compiled registries, which do not give back a function that flattens with keys."""

    def register_node(self, cls: type, flatten: Any, unflatten: Any, keyed: Any = None) -> None:
        _keyed[cls] = keyed

    def register_dataclass_node(self, *_: object) -> None:
        """Its fields can be found later."""


def _listen(_: object) -> None:
    names = getattr(sys.modules.get("jax._src.tree_util"), "__dict__", {})
    if "_all_registries" in names:
        names["_all_registries"] = (*names["_all_registries"], _Listener())


def _closure(function: Any, maker: str) -> Mapping[str, Any]:
    """Empty unless that function of JAX's made it."""
    is_made = getattr(function, "__qualname__", "").startswith(f"{maker}.<locals>")
    return inspect.getclosurevars(function).nonlocals if is_made else {}


def _keyed_flattener(cls: type, flatten: Any) -> Any:
    """For a class that was registered before anything listened, it looks where the function usually is."""
    if cls in _keyed:
        return _keyed[cls]
    wrapped = _closure(flatten, "register_pytree_with_keys").get("flatten_with_keys")
    return wrapped or getattr(cls, "tree_flatten_with_keys", None)


def _nodes() -> Iterator[Registration]:
    for cls, (flatten, unflatten) in list(_table().items()):
        if fields := _closure(flatten, "register_dataclass"):
            yield Registration(cls, {name: fields[name] for name in ("data_fields", "meta_fields")})
        else:
            keyed = _keyed_flattener(cls, flatten)
            yield Registration(cls, {"flatten": flatten, "unflatten": unflatten, "keyed": keyed})


def _register(new: Registration) -> None:
    tree_util, cls, given = sys.modules["jax"].tree_util, new.cls, new.arguments
    if cls in _table():
        return
    if "data_fields" in given:
        fields = {each.name for each in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
        dropped = fields - {*given["data_fields"], *given["meta_fields"]}
        tree_util.register_dataclass(cls, **given, drop_fields=list(dropped))
    elif given["keyed"]:
        tree_util.register_pytree_with_keys(cls, given["keyed"], given["unflatten"], given["flatten"])
    else:
        tree_util.register_pytree_node(cls, given["flatten"], given["unflatten"])


when_imported("jax", _listen)
ENTRIES = [
    Entry(
        "JAX's options",
        "jax",
        lambda: {name: holder.value for name, holder in _holders().items()},
        _set,
        lambda: list(map(_value, _holders().values())),
    ),
    Registrations(_nodes, _register, None, lambda: len(_table())).entry("JAX's pytrees", "jax"),
]
