"""Inputs that chose their device when they were made, and would go by that choice in a worker.

A `Trainer` that was built in a notebook with no GPU would train on the worker's CPU, if it ran at all.
"""

import ast
import contextlib
import gc
import re
import sys
import textwrap
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nbcluster.cells import foreign
from nbcluster.cells.messages import is_variable
from nbcluster.cells.objects.kinds import is_code
from nbcluster.errors import SerializationError
from nbcluster.jupyter.execution.collecting import Collector
from nbcluster.jupyter.execution.packing import Bundle
from nbcluster.jupyter.frontend import NotebookFrontend
from nbcluster.values.introspection import class_name, derives_from
from nbcluster.values.torch_modules import is_module

_SCALER = "torch.amp.grad_scaler.GradScaler"
_DEEPEST = 4
_told: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Use:
    """What a cell is granted, and the names and attributes in its code."""

    has_gpu: bool
    is_rank: bool
    words: set[str]

    def mentions(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, word) for word in self.words)

    def differs_from(self, device: Any, is_for_ranks: bool) -> bool:
        return device.type == ("cpu" if self.has_gpu else "cuda") or self.is_rank != is_for_ranks


class _Finding(NamedTuple):
    is_misplaced: bool
    """It chose another device than the cell's, or another number of processes."""
    is_refused: bool


def _of_trainer(trainer: Any, use: _Use) -> _Finding:
    """It cannot train in any other process, as part of its `Accelerator` is that process's state."""
    is_misplaced = _of_arguments(trainer.args, use).is_misplaced
    computes = use.mentions("evaluate|predict")
    only_looks = not use.mentions("train") and (computes or use.mentions("args|save_model|state"))
    return _Finding(is_misplaced, not only_looks or (computes and is_misplaced))


def _of_arguments(arguments: Any, use: _Use) -> _Finding:
    use = replace(use, has_gpu=use.has_gpu and not arguments.use_cpu)
    processes = getattr(arguments.distributed_state, "num_processes", 1)
    is_misplaced = use.differs_from(arguments.device, processes > 1)
    return _Finding(is_misplaced, is_misplaced and use.mentions(".*Trainer"))


def _of_accelerator(accelerator: Any, use: _Use) -> _Finding:
    state = vars(accelerator.state)  # It is emptied whenever new `TrainingArguments` are made.
    is_misplaced = "device" in state and use.differs_from(state["device"], state["num_processes"] > 1)
    return _Finding(is_misplaced, use.mentions("prepare(_model|_optimizer)?"))


def _of_lightning(trainer: Any, use: _Use) -> _Finding:
    strategy = trainer.strategy
    if devices := getattr(strategy, "parallel_devices", None):
        joins_ranks = class_name(type(strategy.cluster_environment)) == "TorchElasticEnvironment"
        is_misplaced = use.differs_from(devices[0], joins_ranks)
    else:  # With one device it trains alone, in a rank too.
        is_misplaced = use.differs_from(strategy.root_device, use.is_rank)
    return _Finding(is_misplaced, is_misplaced and use.mentions("fit|validate|test|predict|setup.*|launch"))


_RULES: dict[str, Callable[[Any, _Use], _Finding]] = {
    foreign.TRAINER: _of_trainer,
    foreign.ARGUMENTS: _of_arguments,
    foreign.ACCELERATOR: _of_accelerator,
    foreign.FABRIC: _of_lightning,
    **dict.fromkeys(foreign.LIGHTNING_TRAINERS, _of_lightning),
}


def check(collector: Collector, has_gpu: bool, is_rank: bool, frontend: NotebookFrontend) -> None:
    """Refuse a cell that would train in the wrong place. Tell, once, of one that only may."""
    if "torch" not in sys.modules:
        return
    use = _Use(has_gpu, is_rank, collector.mentions.words | collector.required)
    for name, subject, obj in _candidates(collector):
        finding = _examine(obj, use)
        # One that a remote cell made may be going back to the very process that made it.
        if finding.is_refused and not foreign.is_foreign(obj):
            raise SerializationError(
                f"{subject} was set up for the notebook's process and device, and cannot run on this cell's. "
                f"Nothing has run. {_advice(name, obj, frontend.shell.user_ns)}"
            )
        if finding.is_misplaced and id(obj) not in _told:
            _told[id(obj)] = obj
            frontend.notice(_warning(subject, obj))


def _candidates(collector: Collector) -> Iterator[tuple[str, str, Any]]:
    """Each with the variable that has it, and words for it. A workspace's own are where they belong."""
    for bundle in filter(_has_any, collector.packer.bundles):
        for name in sorted(filter(is_variable, bundle.values.keys() & collector.required)):
            for obj in _held_by(bundle.values[name]):
                if not (bundle.updates and foreign.is_foreign(obj)):
                    is_whole = obj is bundle.values[name]
                    yield name, f"`{name}`" if is_whole else f"The {class_name(type(obj))} in `{name}`", obj


def _examine(obj: Any, use: _Use) -> _Finding:
    if derives_from(type(obj), _SCALER):
        return _Finding(use.has_gpu and _may_have_disabled_itself(obj), is_refused=False)
    return next(rule(obj, use) for kind, rule in _RULES.items() if derives_from(type(obj), kind))


def _has_any(bundle: Bundle) -> bool:
    kinds = {id(kind): kind for rows in bundle.graph.rows for kind in map(type, rows.objects[:1])}
    return any(derives_from(kind, _SCALER, *_RULES) for kind in kinds.values())


def _held_by(value: Any) -> Iterator[Any]:
    """It stops at a model, which keeps the last trainer that it had, and at what has a rule of its own."""
    level = [value]
    for _ in range(_DEEPEST):
        by_type: dict[int, list[Any]] = {}
        for obj in {id(each): each for each in level}.values():
            by_type.setdefault(id(type(obj)), []).append(obj)
        level = []
        for objects in by_type.values():
            if derives_from(kind := type(objects[0]), _SCALER, *_RULES):
                yield from objects
            elif not (is_module(kind) or is_code(objects[0])):
                level += gc.get_referents(*objects)


def _may_have_disabled_itself(scaler: Any) -> bool:
    """It keeps no trace of whether it was asked to be enabled."""
    is_for_cuda = getattr(scaler, "_device", "cuda") == "cuda"
    return is_for_cuda and not scaler.is_enabled() and not sys.modules["torch"].cuda.device_count()


def _warning(subject: str, obj: Any) -> str:
    if derives_from(type(obj), _SCALER):
        return (
            f"{subject} is disabled, so it will not scale this cell's gradients. torch disables a GradScaler "
            "for good if it is made where there is no GPU, as in this notebook. Make it in a cell with a GPU."
        )
    return (
        f"{subject} chose its devices where it was made, and they are not this cell's. "
        "To train with it here, make it in this cell."
    )


def _advice(name: str, obj: Any, namespace: dict[str, Any]) -> str:
    parts = {id(obj), id(vars(obj).get("args", obj))}
    names = {name, *(key for key, value in namespace.copy().items() if id(value) in parts)}
    if lines := _lines_that_assign(names, namespace.get("In", [])):
        return f"Move this into the cell:\n\n{textwrap.indent(lines, '    ')}"
    return "Make it in the cell."


def _lines_that_assign(names: Iterable[str], cells: list[str]) -> str:
    """The last statement at a cell's top level that did so, for each name, in the order in which they ran."""
    missing, found = set(names), []
    for code in reversed(cells):
        with contextlib.suppress(SyntaxError, ValueError):
            for statement in reversed(ast.parse(code).body if any(name in code for name in missing) else []):
                if assigned := missing & _assigned_by(statement):
                    missing -= assigned
                    found.append(ast.get_source_segment(code, statement) or "")
    return "\n".join(reversed(found))


def _assigned_by(statement: ast.stmt) -> set[str]:
    nodes = ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else ()
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
