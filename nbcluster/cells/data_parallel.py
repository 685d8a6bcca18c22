"""In a rank: the models that `DistributedDataParallel` has kept in step, made ready to leave as one.

Lightning, Accelerate and a Hugging Face `Trainer` make that wrapper out of sight, and it may be gone when the
cell ends. So its making is noted as it happens.
"""

import weakref
from typing import Any

import xxhash

from nbcluster._imports import when_imported
from nbcluster.cells import foreign
from nbcluster.cells.inputs import quoted
from nbcluster.cells.messages import InStep, Outcome
from nbcluster.cells.pickler import Namespace
from nbcluster.values import checksums, tensors
from nbcluster.values.introspection import derives_from
from nbcluster.values.torch_modules import is_module

_PARALLEL = "torch.nn.parallel.distributed.DistributedDataParallel"
_WRAPPERS = {
    _PARALLEL: "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "lightning.fabric.wrappers._FabricModule": "_forward_module",
    "lightning_fabric.wrappers._FabricModule": "_forward_module",
}
"""The attribute in which each has what it wraps."""
_HELPERS = {
    "accelerate.optimizer.AcceleratedOptimizer": "optimizer",
    "accelerate.scheduler.AcceleratedScheduler": "scheduler",
    "lightning.fabric.wrappers._FabricOptimizer": "optimizer",
    "lightning_fabric.wrappers._FabricOptimizer": "optimizer",
}
"""Likewise. A copy of one of these would go by a stale copy of this process's state."""

_wrapped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By id, the parameters of the modules that have been wrapped."""


def watch() -> None:
    """Note each wrapper that this process makes from now on."""
    when_imported(
        "torch", lambda torch: torch.nn.modules.module.register_module_module_registration_hook(_note)
    )
    foreign.on_load.append(_forget_preparation)


def _forget_preparation(objects: list[Any]) -> None:
    """Accelerate does not wrap a model that any process has prepared, so each rank would train alone."""
    kinds = {id(kind): kind for kind in map(type, objects)}
    modules = {key for key, kind in kinds.items() if is_module(kind)}
    for obj in objects if modules else ():
        if id(type(obj)) in modules:
            vars(obj).pop("_is_accelerate_prepared", None)


def _note(parent: Any, name: str, module: Any) -> None:
    if name == "module" and derives_from(type(parent), _PARALLEL):
        _wrapped.update((id(each), each) for each in module.parameters())


def settle(namespace: Namespace, before: Namespace, outcome: Outcome) -> None:
    """For a rank that ends with its cell. `before` has the bindings as the cell began."""
    if not _wrapped:
        return
    found, unwrapped = outcome.in_step, []
    for name, value in namespace.copy().items():
        if (module := _unwrapped(value)) is not None:
            namespace[name] = module
            unwrapped.append(name)
        for kind, attribute in _HELPERS.items():
            if derives_from(type(value), kind):
                namespace[name] = getattr(value, attribute)
    if named := [name for name in unwrapped if not name.startswith("_")]:
        outcome.warnings.append(
            "A DistributedDataParallel cannot outlive its ranks, so the notebook has the module inside it as "
            f"{quoted(named)}. Wrap it again in the next --ranks cell."
        )
    inputs = set(map(id, before.values()))
    for name, value in namespace.copy().items():
        if is_module(type(value)):
            _take_off_autocast(value)
            if (name in unwrapped or id(value) in inputs) and (digest := _digest(value)):
                found.models[name] = digest
    _find_followers(namespace, found)


def _unwrapped(value: Any) -> Any:
    """The module inside a `DistributedDataParallel`, which other wrappers may surround. Otherwise None."""
    for kind, attribute in _WRAPPERS.items():
        if derives_from(type(value), kind):
            inner = getattr(value, attribute, None)
            return inner if kind == _PARALLEL else _unwrapped(inner)
    return None


def _take_off_autocast(model: Any) -> None:
    """For mixed precision, Accelerate gives a model a `forward` that refuses to be pickled."""
    for module in model.modules():
        if (original := vars(module).pop("_original_forward", None)) is not None:
            module.forward = original
            if getattr(original, "__func__", None) is type(module).forward:
                del module.forward


def _digest(model: Any) -> str:
    """Of its parameters. Empty unless some have been wrapped, and all can be read."""
    import torch

    parameters = list(model.parameters())
    if not any(id(each) in _wrapped for each in parameters):
        return ""
    if not all(tensors.is_plain(type(each)) for each in parameters):
        return ""
    try:
        flat = (each.detach().contiguous().view(-1).view(torch.uint8) for each in parameters)
        return xxhash.xxh3_128_hexdigest("".join(map(checksums.of_tensor, flat)).encode())
    except RuntimeError:  # One is sparse, or its GPU has failed or is full.
        return ""


def _find_followers(namespace: Namespace, found: InStep) -> None:
    owners = {id(each): name for name in found.models for each in namespace[name].parameters()}
    for name, value in namespace.copy().items():
        parameters = _parameters_of(value)
        if parameters and all(id(each) in owners for each in parameters):
            found.followers[name] = sorted({owners[id(each)] for each in parameters})
        elif derives_from(type(value), *foreign.LIGHTNING_TRAINERS):
            found.trainers.append(name)


def _parameters_of(value: Any) -> list[Any]:
    """Those of an optimizer or a scheduler, or the value itself if it is a tensor."""
    kind = type(value)
    if derives_from(kind, "torch.optim.lr_scheduler.LRScheduler"):
        return _parameters_of(getattr(value, "optimizer", None))
    if derives_from(kind, "torch.optim.optimizer.Optimizer"):
        return [each for group in getattr(value, "param_groups", ()) for each in group["params"]]
    return [value] if tensors.is_plain(kind) else []
